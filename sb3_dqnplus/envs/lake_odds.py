"""Exact values and probabilities of success on a cropped lake, from its transition table. For evaluation only."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

MOST_SWEEPS = 100_000


def success_probability(model: Any, env: gym.Env) -> float:
    """The probability that `model`'s greedy policy reaches the goal within `env`'s time limit.

    :param model: Anything with SB3's `predict`.
    :param env: One of our lake ids, or a lake from `gym.make`, with or without `CropAroundAgent`.
    """
    lake, view = _lake(env), env.get_wrapper_attr("view") if env.has_wrapper_attr("view") else lambda cell, _: cell
    last_actions = [*range(lake.action_space.n), None]
    greedy = [
        model.predict(np.stack([view(cell, last) for last in last_actions]), deterministic=True)[0] for cell in lake.P
    ]
    return _success_from_start(env, lambda successes: np.take_along_axis(successes, np.array(greedy), axis=1))


def best_success_probability(env: gym.Env) -> float:
    """The probability that no policy can beat, even one that knows how many steps remain."""
    return _success_from_start(env, lambda successes: successes.max(axis=1, keepdims=True))


def optimal_q_values(env: gym.Env, gamma: float) -> np.ndarray:
    """The (cells, actions) values of the best policy, with no time limit."""
    lake = _lake(env)
    cell, action, probability, destination, reward, ends = _moves(lake)
    q_values = np.zeros((len(lake.P), lake.action_space.n))
    for _ in range(MOST_SWEEPS):
        before, q_values = q_values, np.zeros_like(q_values)
        np.add.at(q_values, (cell, action), probability * (reward + gamma * ~ends * before.max(axis=1)[destination]))
        if np.abs(q_values - before).max() < 1e-13:
            break
    return q_values


def _lake(env: gym.Env) -> Any:
    return env.get_wrapper_attr("lake") if env.has_wrapper_attr("lake") else env.unwrapped


def _moves(lake: Any) -> list[np.ndarray]:
    """The transition table as columns: cell, action, probability, destination, reward and whether it ends."""
    moves = [(cell, action, *outcome) for cell in lake.P for action in lake.P[cell] for outcome in lake.P[cell][action]]
    return list(map(np.array, zip(*moves, strict=True)))


def _success_from_start(env: gym.Env, act: Callable[[np.ndarray], np.ndarray]) -> float:
    """Work backwards from the time limit.

    :param act: Maps the probability after each (cell, action) to the probability at each (cell, last action or None).
    """
    if env.spec is None or env.spec.max_episode_steps is None:
        raise ValueError(f"{env} has no time limit: make the lake with gym.make.")
    lake = _lake(env)
    cell, action, probability, destination, *_ = _moves(lake)

    # Holes and the goal lead only to themselves, so the probability is that of being on the goal at the end.
    success = np.repeat(lake.desc.reshape(-1, 1) == b"G", lake.action_space.n + 1, axis=1).astype(float)
    for _ in range(env.spec.max_episode_steps):
        after_action = np.zeros((len(lake.P), lake.action_space.n))
        np.add.at(after_action, (cell, action), probability * success[destination, action])
        success[:] = act(after_action)
    return float(lake.initial_state_distrib @ success[:, -1])
