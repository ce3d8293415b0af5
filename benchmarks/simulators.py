"""Stand-ins for engineers' simulators."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SECONDS_A_STEP, SECONDS_A_RESET = 0.02, 0.5


class Slow(gym.Wrapper):
    """Waits, as for a simulator that runs elsewhere, and so needs no core."""

    def reset(self, **kwargs: Any) -> Any:
        time.sleep(SECONDS_A_RESET)
        return super().reset(**kwargs)

    def step(self, action: Any) -> Any:
        time.sleep(SECONDS_A_STEP)
        return super().step(action)


def slow_cartpole() -> gym.Env:
    return Slow(gym.make("CartPole-v1"))


class Ledger(gym.Env):
    """Observes its episode's random number, its step count and the last action, so each step can be audited."""

    observation_space, action_space = spaces.Box(0, 2**24, (3,)), spaces.Discrete(2)

    def __init__(self, length: int = 25) -> None:
        self.length = length

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.number, self.count = self.np_random.integers(2**24), 0
        return np.float32([self.number, 0, 0]), {}

    def step(self, action: Any) -> Any:
        self.count += 1
        return np.float32([self.number, self.count, action]), self.count, self.count == self.length, False, {}


def n_false_transitions(buffer: Any, length: int = 25) -> int:
    """Of a `Ledger`'s steps and of their five-step returns, those that never happened or are stored twice."""
    slots = np.arange(buffer.n_stored)
    one, five = (buffer.transitions(slots, n_steps=n_steps) for n_steps in (1, 5))
    is_true = (one.next_observations[:, 2] == one.actions[:, 0]).numpy()
    for batch in (one, five):
        (number, start, _), (last_number, end, _) = batch.observations.numpy().T, batch.next_observations.numpy().T
        due = sum(buffer.gamma**delay * (start + delay + 1) * (start + delay < end) for delay in range(5))
        is_true &= (number == last_number) & (end > start) & np.isclose(batch.rewards[:, 0], due)
        is_true &= (end == length) == batch.dones[:, 0].bool().numpy()
    return int((~is_true).sum()) + len(slots) - len(np.unique(one.observations[:, :2], axis=0))
