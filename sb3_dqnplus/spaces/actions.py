"""The one place that knows how an env's actions map to a network's choices, which count from 0."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces


class ActionCodec:
    def __init__(self, space: spaces.Space) -> None:
        if not isinstance(space, spaces.Discrete):
            raise ValueError(f"`env` must have a Discrete action space, not {space}.")
        self.n_choices, self._first = int(space.n), int(space.start)

    @property
    def is_identity(self) -> bool:
        return self._first == 0

    def to_actions(self, choices: Any) -> Any:
        """For arrays and tensors alike."""
        return choices + self._first if self._first else choices

    def to_choices(self, actions: Any) -> Any:
        return actions - self._first if self._first else actions

    def checked_masks(self, masks: Any, batch_shape: tuple[int, ...], source: str) -> np.ndarray:
        """`masks` as booleans of shape (*batch_shape, choices)."""
        masks, shape = np.array(masks, bool), (*batch_shape, self.n_choices)
        if masks.size != math.prod(shape) or masks.shape[-1:] not in (shape[-1:], (masks.size,)):
            raise ValueError(f"The action masks of {source} must have shape {shape}, not {masks.shape}.")
        masks = masks.reshape(shape)
        if not (has_legal := masks.any(axis=-1)).all():
            which = f" {has_legal.argmin()}" if has_legal.ndim else ""
            raise ValueError(f"No action is legal for {source}{which}. A state without one must terminate its episode.")
        return masks

    def are_legal(self, choices: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """For each of (B,) `choices`, whether it exists and its row of `masks` allows it."""
        exists = (choices >= 0) & (choices < self.n_choices)
        return exists if masks is None else exists & masks[np.arange(len(masks)), choices * exists]
