"""Logged episodes. They have a buffer of their own, which grows, and which the online steps' buffer holds."""

from collections.abc import Iterable

import numpy as np

from sb3_dqnplus.data import Steps
from sb3_dqnplus.replay.buffer import ReplayBufferPlus

STREAM = "logged"


def add(owner: ReplayBufferPlus, episodes: Iterable[Steps], are_demonstrations: bool) -> int:
    """Add all of `episodes`, or if one raises an error, none. Return how many transitions they have."""
    buffer = owner.logged or ReplayBufferPlus(1, owner.observation_space, owner.action_space, owner.device, seed=0)
    buffer.config, buffer.handle_timeout_termination = owner.config, owner.handle_timeout_termination
    n_before = buffer.n_added
    with buffer.all_or_nothing():
        for steps in episodes:
            if buffer.capacity <= (n_needed := buffer.n_added + len(steps.rewards)):
                buffer.grow(2 * n_needed)
            buffer.add_steps(steps, [STREAM] * len(steps.rewards))
    if n_new := buffer.n_added - n_before:
        owner.logged = buffer
        buffer.demonstrations = np.append(buffer.demonstrations, np.full(n_new, are_demonstrations))
    return n_new
