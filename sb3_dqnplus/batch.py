"""The sampled batch: all that replay and learning know of each other."""

from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs


class Batch(NamedTuple):
    """SB3's sample fields, then `weights` (B, 1) and `indices` (B,).

    `rewards` are n-step returns; `next_observations`, `dones` and `discounts` describe where each return stops.
    """

    observations: PyTorchObs
    actions: th.Tensor
    next_observations: PyTorchObs
    dones: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor
    weights: th.Tensor
    indices: np.ndarray
