"""Stands in for an env, where there are only logs."""

from typing import Any, NoReturn, override

import gymnasium as gym
from gymnasium import spaces


class NoEnv(gym.Env):
    """It has spaces and can be reset, which is all that setting up a run asks of it."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    @override
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    @override
    def step(self, action: Any) -> NoReturn:
        raise ValueError("A model that was built from spaces has no env to act in.")
