"""Named columns: all that the actor, the replay and the learner know of each other.

A column leads with its batch axis. Actions are the env's own, with a last axis for their parts.
"""

from operator import attrgetter
from typing import Any, NamedTuple, Self, override

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_dqnplus.spaces.observations import Observations, join

type Columns = dict[tuple[str, str | None], th.Tensor]


class Steps(NamedTuple):
    """Transitions on their way into replay, as NumPy arrays with a row for each.

    `dones` marks every ending, and `timeouts` those that were only a time limit. `next_observations` and `next_masks`
    are where the step ended, before any reset.
    """

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Observations
    dones: np.ndarray
    timeouts: Any = False
    masks: np.ndarray | None = None
    next_masks: np.ndarray | None = None


class _BatchFields(NamedTuple):
    observations: PyTorchObs
    actions: th.Tensor
    next_observations: PyTorchObs
    dones: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor
    weights: th.Tensor
    indices: np.ndarray


class Batch(_BatchFields):
    """B sampled transitions. As a tuple it is SB3's sample fields, then `weights` (B, 1) and `indices` (B,).

    `rewards` are n-step returns; `next_observations`, `dones` and `discounts` describe where each return stops.
    """

    # The (B, actions) legal actions where each return starts and stops, if the env has masks.
    masks: th.Tensor | None = None
    next_masks: th.Tensor | None = None
    # For a recurrent network, the transitions come from S sequences. `histories` has all their observations: the first
    # of each, then the second, and so on. They start from (S, size) `states`, whose size is 0 if all are zeros.
    histories: PyTorchObs | None = None
    states: th.Tensor | None = None
    history_actions: th.Tensor | None = None  # Those that led to each row of `histories` after the first S.
    first_rewards: th.Tensor | None = None  # (B, 1), of each return.
    # (B,) the rows of `histories` at which each return starts and stops.
    rows: th.Tensor | None = None
    next_rows: th.Tensor | None = None
    # (B, 1) weights of the losses that hold the network to logged actions, if the batch has any.
    imitation: th.Tensor | None = None
    conservatism: th.Tensor | None = None
    # How many transitions the buffer had been given, which tells it later what has been overwritten since.
    sampled_at: int | None = None

    @override
    def _replace(self, **columns: Any) -> Self:
        batch = super()._replace(**{name: columns.pop(name) for name in columns.keys() & self._fields})
        vars(batch).update(vars(self), **columns)
        return batch

    def columns(self) -> Columns:
        """Every tensor, by its column's name and, within a Dict observation, its key."""
        columns: Columns = {}
        for name, whole in zip(_TENSOR_NAMES, _tensors_of(self), strict=True):
            if isinstance(whole, dict):
                columns |= {(name, key): part for key, part in whole.items()}
            elif whole is not None:
                columns[name, None] = whole
        return columns

    def with_columns(self, columns: Columns) -> Self:
        """The inverse of `columns`."""
        wholes: dict[str, dict] = {}
        for (name, key), part in columns.items():
            wholes.setdefault(name, {})[key] = part
        return self._replace(**{name: join(parts) for name, parts in wholes.items()})


_TENSOR_NAMES = [*Batch._fields[:-1], "masks", "next_masks", "histories", "states", "rows", "next_rows"]
_TENSOR_NAMES += ["history_actions", "first_rewards", "imitation", "conservatism"]
_tensors_of = attrgetter(*_TENSOR_NAMES)
