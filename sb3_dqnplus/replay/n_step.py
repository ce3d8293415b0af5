"""N-step returns, computed when sampling, so that every stored slot is valid and nothing is ever pending."""

from functools import lru_cache

import numpy as np


def windows(
    slots: np.ndarray, links: np.ndarray, dones: np.ndarray, n_steps: int, cuts: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Follow each of (B,) `slots` for up to `n_steps` steps, until its episode ends or nothing continues it.

    :param links: For every slot, how far away the step that continues it is stored, or 0 if there is none.
    :param dones: For every slot, whether an episode ended there, for any reason.
    :param cuts: For every slot, whether a return that starts earlier must stop short of it.
    :return: (B, n) the slots that follow each one, itself included, and (B,) the last column that counts.
    """
    following = np.empty((min(n_steps, len(links)), len(slots)), np.int64)
    following[0] = slots
    for step in range(1, len(following)):
        slots = np.add(slots, links.take(slots), out=following[step])
    stops = dones.take(following)
    stops[:-1] |= following[:-1] == following[1:]
    if cuts is not None:
        stops[:-1] |= cuts.take(following[1:])
    stops[-1] = True
    return following.T, stops.argmax(axis=0)


@lru_cache(16)
def _powers(gamma: float, count: int) -> tuple[np.ndarray, np.ndarray]:
    powers = gamma ** np.arange(count + 1)
    return powers[:-1], powers[1:]


def discounted_sums(rewards: np.ndarray, last: np.ndarray, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """Return (B,) sums of (B, n) `rewards` up to column `last`, and (B,) the discount on what comes after."""
    discounts, next_discounts = _powers(gamma, rewards.shape[1])
    return np.add.accumulate(rewards * discounts, 1)[np.arange(len(last)), last], next_discounts.take(last)
