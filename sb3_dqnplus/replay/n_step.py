"""N-step returns, computed when sampling, so that every stored slot is valid and nothing is ever pending."""

import numpy as np


def windows(slots: np.ndarray, dones: np.ndarray, newest_row: int, n_steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Follow each slot for up to `n_steps` steps, stopping at the end of its episode or at the newest row.

    :param slots: (B,) indices into the flattened `dones`.
    :param dones: (rows, envs) whether an episode ended there, for any reason.
    :return: (B, n) the slots that follow each one, itself included, and (B,) the last column that counts.
    """
    n_rows, n_envs = dones.shape
    following = (slots[:, None] + np.arange(0, min(n_steps, n_rows) * n_envs, n_envs)) % dones.size
    stops = dones.take(following) | (following // n_envs == newest_row)
    stops[:, -1] = True
    return following, stops.argmax(axis=1)


def discounted_sums(rewards: np.ndarray, last: np.ndarray, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """Return (B,) sums of (B, n) `rewards` up to column `last`, and (B,) the discount on what comes after."""
    powers = gamma ** np.arange(rewards.shape[1] + 1)
    return (rewards * powers[:-1]).cumsum(axis=1)[np.arange(len(last)), last], powers[last + 1]
