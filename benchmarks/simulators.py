"""Stand-ins for engineers' simulators."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SECONDS_A_STEP, SECONDS_A_RESET = 0.02, 0.5


class Slow(gym.Env):
    """It only waits, as for a simulator that runs elsewhere. Episodes have one length, whatever the agent does."""

    observation_space, action_space = spaces.Box(-1, 1, (8,)), spaces.Discrete(4)

    def __init__(self, length: int) -> None:
        self.length, self.count = length, None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        time.sleep(SECONDS_A_RESET)
        self.count = self.np_random.integers(self.length) if self.count is None else 0  # So that envs are out of step.
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> Any:
        time.sleep(SECONDS_A_STEP)
        self.count += 1
        return self.observation_space.sample(), float(action), self.count == self.length, False, {}


class Ledger(gym.Env):
    """Observes its step count, the last action and its episode's random name, so each step can be audited."""

    observation_space, action_space = spaces.Box(0, 2**24, (4,)), spaces.Discrete(2)

    def __init__(self, length: int = 25) -> None:
        self.length = length

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.name, self.count = self.np_random.integers(2**24, size=2), 0  # One number would soon come up twice.
        return np.float32([0, 0, *self.name]), {}

    def step(self, action: Any) -> Any:
        self.count += 1
        return np.float32([self.count, action, *self.name]), self.count, self.count == self.length, False, {}


def n_false_transitions(buffer: Any, length: int = 25) -> int:
    """Of a `Ledger`'s steps and of their five-step returns, those that never happened or are stored twice."""
    slots = np.arange(buffer.n_stored)
    one, five = (buffer.transitions(slots, n_steps=n_steps) for n_steps in (1, 5))
    is_true = (one.next_observations[:, 1] == one.actions[:, 0]).numpy()
    for batch in (one, five):
        obs, next_obs = batch.observations.numpy(), batch.next_observations.numpy()
        start, end = obs[:, 0], next_obs[:, 0]
        due = sum(buffer.gamma**delay * (start + delay + 1) * (start + delay < end) for delay in range(5))
        is_true &= (obs == next_obs)[:, 2:].all(axis=1) & (end > start) & np.isclose(batch.rewards[:, 0], due)
        is_true &= (end == length) == batch.dones[:, 0].bool().numpy()
    return int((~is_true).sum()) + len(slots) - len(np.unique(one.observations[:, [0, 2, 3]], axis=0))
