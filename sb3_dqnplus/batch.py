"""The sampled batch: all that replay and learning know of each other."""

from typing import Any, NamedTuple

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


class MaskedBatch(Batch):
    """The same tuple, which also has the (B, actions) legal actions where each return starts and stops."""

    masks: th.Tensor
    next_masks: th.Tensor

    def _replace(self, **fields: Any) -> "MaskedBatch":
        batch = super()._replace(**fields)
        vars(batch).update(vars(self))
        return batch
