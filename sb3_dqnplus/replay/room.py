"""Keeps a buffer within memory: the default size gives way, and a size that was asked for is refused."""

import math
from itertools import starmap
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape

from sb3_dqnplus import machine
from sb3_dqnplus.replay import stores
from sb3_dqnplus.replay.buffer import ReplayBufferPlus
from sb3_dqnplus.spaces.actions import EnvActions, stored_dtype
from sb3_dqnplus.spaces.observations import split_space

BYTES_OF_OUTCOME = 11  # Of a transition's reward, endings, cut and link.
DEFAULT_SHARE_OF_MEMORY = 0.25
# How well images compress shows only in use. It is measured when the count doubles, and at least this often.
MOST_STEPS_BETWEEN_CHECKS = 2**14
FEWEST_STEPS, FEWEST_STEPS_PER_ENV = 512, 64


def _bytes_beside_observations(action_space: Any) -> int:
    return BYTES_OF_OUTCOME + math.prod(action_space.shape) * np.dtype(stored_dtype(action_space)).itemsize


def least_bytes(space: spaces.Space, action_space: spaces.Space, has_masks: bool, is_compressed: bool) -> int:
    """Of a transition, however well its images compress."""
    layouts: Any = [(get_obs_shape(part), part.dtype) for part in split_space(space).values()]
    observations = sum(starmap(stores.least_bytes if is_compressed else stores.plain_bytes, layouts))
    masks = has_masks * stores.plain_bytes((EnvActions(action_space).n_flags,), bool)
    return _bytes_beside_observations(action_space) + observations + masks


def fitting_size(size: int, bytes_each: float, is_default: bool) -> int:
    """`size` if that many transitions fit. If not, a default is halved until they do, and any other is an error."""
    memory = machine.usable_memory()
    if is_default:
        excess = size * bytes_each / (DEFAULT_SHARE_OF_MEMORY * memory)
        return max(size >> max(math.ceil(math.log2(excess)), 0), 1)
    if size * bytes_each > memory:
        raise ValueError(
            f"`buffer_size` must be at most {int(memory // bytes_each):,}, not {size:,}: a transition takes "
            f"{bytes_each:,.0f} bytes, and this process may use {memory / 1e9:.1f} GB. Leave `buffer_size` out for "
            "one that fits. Only uint8 images are compressed, and noisy ones hardly at all."
        )
    return size


def keep_fitting(buffer: ReplayBufferPlus, n_new: int) -> None:
    """Call it after adding `n_new` transitions. A buffer that has not yet filled can shrink without losing any."""
    now, before = buffer.n_added, buffer.n_added - n_new
    is_due = now.bit_length() > before.bit_length() or now % MOST_STEPS_BETWEEN_CHECKS < n_new
    if is_due and max(FEWEST_STEPS, FEWEST_STEPS_PER_ENV * buffer.n_envs) <= now < buffer.capacity:
        bytes_each = _bytes_beside_observations(buffer.action_space) + buffer.bytes_per_observation_pair()
        if (size := fitting_size(buffer.capacity, bytes_each, buffer.may_shrink)) < buffer.capacity:
            buffer.shrink(size)
