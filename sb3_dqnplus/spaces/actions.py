"""The one place that knows how an env's actions map to a network's choices.

An action has P parts, and a `Discrete` one has one. A network has A outputs in D branches, and a choice is the number
of an output. Either one branch holds every joint action, or each part has a branch of its own. An env's masks are as
MaskablePPO's: M flags, which are those of each part's values in turn.
"""

import math
from copy import copy
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_dqnplus.spaces.branches import Branches

MOST_JOINT_ACTIONS = 2**16


def _sizes_and_starts(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    match space:
        case spaces.Discrete():
            return np.array([space.n]), np.array([space.start])
        case spaces.MultiDiscrete():
            return space.nvec.ravel(), space.start.ravel()
        case spaces.MultiBinary():
            return np.full(math.prod(space.shape), 2), np.zeros(math.prod(space.shape), int)
    if isinstance(space, spaces.Box):
        advice = "Cut it into levels with gymnasium's `DiscretizeAction` wrapper, or use SB3's SAC."
    else:
        advice = "Present its parts as one MultiDiscrete, with gymnasium's `TransformAction` wrapper."
    raise ValueError(f"`env` must have a Discrete, MultiDiscrete or MultiBinary action space, not {space}. {advice}")


def n_joint_actions(space: spaces.Space) -> int:
    return math.prod(_sizes_and_starts(space)[0].tolist())


def stored_dtype(space: spaces.Space) -> Any:
    """Actions of several parts are kept in the smallest type that holds them."""
    if not isinstance(space, spaces.MultiDiscrete) or space.nvec.size == 1:
        return space.dtype
    return np.min_scalar_type(-1 - int(max(np.abs(space.start).max(), (space.start + (space.nvec - 1)).max())))


class EnvActions:
    """An env's own side: the parts of its actions, and its masks."""

    def __init__(self, space: spaces.Space) -> None:
        sizes, starts = _sizes_and_starts(space)
        self.space = space
        self.parts, self.starts = Branches(sizes.tolist()), starts.astype(np.int64)
        self.shape: tuple[int, ...] = space.shape or ()
        self.n_flags = self.parts.n_columns

    def allows(self, actions: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        """For each of B `actions`, whether it is in the space, and (B, M) `masks` allow it."""
        values = actions.reshape(-1, self.parts.count) - self.starts
        exists = (values >= 0) & (values < self.parts.sizes) & (values % 1 == 0)
        if masks is not None:
            flags = np.where(exists, values + self.parts.first_columns, 0).astype(int)
            exists &= np.take_along_axis(masks, flags, axis=1)
        return exists.all(axis=1)

    def checked(self, actions: Any, count: int) -> np.ndarray:
        """`count` actions, in whatever shape and type they are held, as (count, P) integers."""
        actions = np.asarray(actions)
        if actions.size != count * self.parts.count:
            raise ValueError(f"`actions` must have shape {(count, *self.shape)}, not {actions.shape}.")
        actions = actions.reshape(count, self.parts.count)
        if not (exists := self.allows(actions)).all():
            raise ValueError(f"`actions` holds {actions[exists.argmin()].squeeze()}, which is not in {self.space}.")
        return actions.astype(np.int64)

    def checked_masks(self, masks: Any, batch_shape: tuple[int, ...], source: str) -> np.ndarray:
        """`masks` as booleans of shape (*batch_shape, M). They may come with an axis for the parts, or part by part."""
        shape = (*batch_shape, self.n_flags)
        try:
            masks = np.array(masks, bool)
        except ValueError:  # The parts differ in size.
            if (lengths := [*map(len, rows := _rows(masks))]) != self.parts.sizes.tolist() * math.prod(batch_shape):
                raise ValueError(
                    f"The action masks of {source} must have parts of {self.parts.sizes}, not {lengths}."
                ) from None
            masks = np.concatenate(rows)
        is_by_part = self.shape and masks.shape[-2:] == (self.shape[-1], self.n_flags // self.parts.count)
        if masks.size != math.prod(shape) or not (masks.shape[-1:] in (shape[-1:], (masks.size,)) or is_by_part):
            raise ValueError(f"The action masks of {source} must have shape {shape}, not {masks.shape}.")
        if not (has_legal := self.parts.any(masks.reshape(-1, self.n_flags))).all():
            row, part = divmod(int(has_legal.argmin()), self.parts.count)
            which = f" {row}" * bool(batch_shape) + f", in part {part} of its action" * bool(self.shape)
            raise ValueError(f"No action is legal for {source}{which}. A state without one must terminate its episode.")
        return masks.reshape(shape)


def _rows(nested: Any) -> list[np.ndarray]:
    is_row = isinstance(nested, np.ndarray) or np.isscalar(nested[0])
    return [np.array(nested, bool).ravel()] if is_row else [row for each in nested for row in _rows(each)]


class ActionCodec(EnvActions):
    """Works on NumPy arrays. Its copy `on` a device works on that device's tensors.

    :param branching: Give each part a branch, rather than each joint action an output.
    """

    def __init__(self, space: spaces.Space, branching: bool = False) -> None:
        super().__init__(space)
        sizes = self.parts.sizes.tolist()
        self._is_joint = len(sizes) > 1 and not branching
        if self._is_joint and math.prod(sizes) > MOST_JOINT_ACTIONS:
            raise ValueError(f"{space} has more than {MOST_JOINT_ACTIONS:,} joint actions: pass `branching=True`.")
        self.branches = Branches([math.prod(sizes)]) if self._is_joint else self.parts
        self.n_choices, self.n_branches = self.branches.n_columns, self.branches.count
        self.is_identity = isinstance(space, spaces.Discrete) and bool(space.start == 0)
        self._constants: dict[str, Any] = {
            "first_columns": self.branches.first_columns,
            "shifts": self.parts.first_columns - self.starts,  # From a part's value to its flag.
        }
        if self._is_joint:
            values = np.indices(sizes).reshape(len(sizes), -1).T
            self._constants |= {
                "flags": values + self.parts.first_columns,
                "starts": self.starts,
                "strides": math.prod(sizes) // np.cumprod(sizes),
            }

    def on(self, device: th.device) -> Self:
        moved = copy(self)
        moved._constants = {name: th.tensor(values, device=device) for name, values in self._constants.items()}
        return moved

    def to_choices(self, actions: Any) -> Any:
        """(B, D), for B actions."""
        actions = actions.reshape(-1, self.parts.count)
        if self._is_joint:
            return ((actions - self._constants["starts"]) * self._constants["strides"]).sum(1)[:, None]
        return actions if self.is_identity else actions + self._constants["shifts"]

    def to_actions(self, choices: Any) -> Any:
        """(B, *the space's shape), for the choices of B rows."""
        if not self.is_identity:
            flags = self._constants["flags"][choices] if self._is_joint else choices.reshape(-1, self.n_branches)
            choices = flags - self._constants["shifts"]
            choices = choices.astype(self.space.dtype) if self.shape and isinstance(choices, np.ndarray) else choices
        return choices.reshape(-1, *self.shape)

    def to_choice_masks(self, masks: Any) -> Any:
        """(B, A), for an env's (B, M) `masks`, or None."""
        return masks[:, self._constants["flags"]].all(2) if self._is_joint and masks is not None else masks

    def best(self, values: Any) -> Any:
        """The (B, D) choices with the largest of (B, A) `values`."""
        if self.n_branches == 1:
            return values.argmax(1)[:, None]
        return self.branches.argmax(values) + self._constants["first_columns"]

    def are_legal(self, choices: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """For each of (B, D) `choices`, whether it lies in its branch, and (B, A) `masks` allow it."""
        places = choices - self.branches.first_columns
        exists = (places >= 0) & (places < self.branches.sizes)
        return exists if masks is None else exists & np.take_along_axis(masks, choices * exists, axis=1)


def codec_of(policy: Any) -> ActionCodec:
    """A policy that is not ours has no `design`, and no branches."""
    return ActionCodec(policy.action_space, getattr(getattr(policy, "design", None), "branching", False))
