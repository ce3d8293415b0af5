"""Logged episodes. They have a buffer of their own, which grows, and which the online steps' buffer holds."""

from collections.abc import Iterable

import numpy as np

from sb3_dqnplus.data import Steps
from sb3_dqnplus.replay.best_episodes import extremes
from sb3_dqnplus.replay.buffer import ReplayBufferPlus

STREAM = "logged"
MOST_FORESEEN = 32  # Episodes for each that has been read.


def add(owner: ReplayBufferPlus, episodes: Iterable[Steps], are_demonstrations: bool, n_episodes: int) -> int:
    """Add all of `episodes`, or if one raises an error, none. Return how many transitions they have.

    :param n_episodes: How many there are, or 0 if that is not known.
    """
    buffer = owner.logged or ReplayBufferPlus(1, owner.observation_space, owner.action_space, owner.device, seed=0)
    buffer.config, buffer.handle_timeout_termination = owner.config, owner.handle_timeout_termination
    n_before, scores = buffer.n_added, list[float]()
    with buffer.all_or_nothing():
        for steps in episodes:
            if buffer.capacity <= (n_needed := buffer.n_added + len(steps.rewards)):
                buffer.grow(2 * (n_needed + _n_steps_to_come(n_needed - n_before, len(scores) + 1, n_episodes)))
            buffer.add_steps(steps, [STREAM] * len(steps.rewards))
            scores.append(float(np.sum(steps.rewards)))
    if n_new := buffer.n_added - n_before:
        owner.logged = buffer
        buffer.demonstrations = np.append(buffer.demonstrations, np.full(n_new, are_demonstrations))
        if are_demonstrations:
            buffer.demonstrated_scores = extremes([*buffer.demonstrated_scores, *scores])
    return n_new


def _n_steps_to_come(n_steps: int, n_read: int, n_episodes: int) -> int:
    """Growing copies the buffer, so once the first `n_read` episodes show how long they are, it makes room for all."""
    is_foreseeable = n_read <= n_episodes <= MOST_FORESEEN * n_read
    return n_steps * (n_episodes - n_read) // n_read if is_foreseeable else 0
