"""Exact chances of success on a cropped lake, from its transition table. For evaluation only."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np


def success_probability(model: Any, env: gym.Env) -> float:
    """The chance that `model`'s greedy policy reaches the goal within `env`'s time limit.

    :param model: Anything with SB3's `predict`.
    :param env: One of our lake ids, or `CropAroundAgent` around a lake from `gym.make`.
    """
    lake, view = env.get_wrapper_attr("lake"), env.get_wrapper_attr("view")
    last_actions = [*range(lake.action_space.n), None]
    greedy = [
        model.predict(np.stack([view(cell, last) for last in last_actions]), deterministic=True)[0] for cell in lake.P
    ]
    return _chance_from_start(env, lambda chances: np.take_along_axis(chances, np.array(greedy), axis=1))


def best_success_probability(env: gym.Env) -> float:
    """The chance that no policy can beat, even one that knows how many steps remain."""
    return _chance_from_start(env, lambda chances: chances.max(axis=1, keepdims=True))


def _chance_from_start(env: gym.Env, act: Callable[[np.ndarray], np.ndarray]) -> float:
    """Work backwards from the time limit.

    :param act: Maps the chance after each (cell, action) to the chance at each (cell, last action or None).
    """
    if env.spec is None or env.spec.max_episode_steps is None:
        raise ValueError(f"{env} has no time limit: make the lake with gym.make.")
    lake = env.get_wrapper_attr("lake")
    moves = [
        (cell, action, *outcome[:2]) for cell in lake.P for action in lake.P[cell] for outcome in lake.P[cell][action]
    ]
    cell, action, probability, destination = map(np.array, zip(*moves, strict=True))

    # Holes and the goal lead only to themselves, so the chance is that of being on the goal at the end.
    chance = np.repeat(lake.desc.reshape(-1, 1) == b"G", lake.action_space.n + 1, axis=1).astype(float)
    for _ in range(env.spec.max_episode_steps):
        after_action = np.zeros((len(lake.P), lake.action_space.n))
        np.add.at(after_action, (cell, action), probability * chance[destination, action])
        chance[:] = act(after_action)
    return float(lake.initial_state_distrib @ chance[:, -1])
