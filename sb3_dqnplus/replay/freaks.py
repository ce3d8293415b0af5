"""Tells a freak reward from a rare one: a rare one comes again."""

import math

import numpy as np

N_TO_BE_BELIEVED = 3
LARGEST_SURPRISE = 100

type Largest = tuple[float, ...]
NONE_YET: Largest = (0.0,) * N_TO_BE_BELIEVED


def largest_with(largest: Largest, rewards: np.ndarray) -> Largest:
    """The greatest sizes so far, in ascending order."""
    return tuple(sorted([*largest, *map(abs, rewards.tolist())])[-N_TO_BE_BELIEVED:])


def clipped(rewards: np.ndarray, largest: Largest) -> np.ndarray:
    """Hold `rewards` to a multiple of the largest size that has been reached often enough."""
    limit = LARGEST_SURPRISE * largest[0] or math.inf
    return rewards if limit >= largest[-1] else rewards.clip(-limit, limit)
