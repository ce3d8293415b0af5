"""Reads an episode as people hold it, and checks it. T is its number of steps."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_dqnplus.data import Steps
from sb3_dqnplus.spaces.actions import EnvActions
from sb3_dqnplus.spaces.layouts import ENV_SPACE, layout_of
from sb3_dqnplus.spaces.observations import join, split, split_space


class EpisodeReader:
    """For a model with these spaces. An episode is a mapping, or has attributes as Minari's do.

    :param masks_in: Gives the masks that plain observations hold, or None.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, masks_in: Any) -> None:
        self._masks_in = masks_in
        self._space, self._layout = observation_space, layout_of(observation_space)
        self._actions = EnvActions(action_space)

    def read(self, episode: Any, number: int) -> Steps:
        def field(name: str) -> Any:
            value = episode.get(name) if isinstance(episode, Mapping) else getattr(episode, name, None)
            if value is None and name != "action_masks":
                raise ValueError(f"it is missing from this {type(episode).__name__}")
            return value

        with _naming(number, "rewards"):
            rewards = _numbers(field("rewards"), None, ()).astype(np.float32)
            if not (count := len(rewards)):
                raise ValueError("there are none")
            _require(np.isfinite(rewards), "is too large")
        with _naming(number, "observations"):
            observations = self._observations(field("observations"), count + 1)
        with _naming(number, "action_masks"):
            masks = self._masks(field("action_masks"), count)
        with _naming(number, "actions"):
            actions = _numbers(field("actions"), count, (self._actions.parts.count,))
            _require(self._actions.allows(actions), f"is not in {self._actions.space}")
            for legal in (masks, self._masks_in(join(observations))):
                _require(legal is None or self._actions.allows(actions, legal[:-1]), "is illegal by its masks")
        flags = {}
        for name in ("terminations", "truncations"):
            with _naming(number, name):
                flags[name] = _numbers(field(name), count, ())
                _require((flags[name] == 0) | (flags[name] == 1), "is neither 0 nor 1")
                _require(flags[name][:-1] == 0, "is set before the last step. Split the episode there")

        before, after = (join({key: part[at] for key, part in observations.items()}) for at in (np.s_[:-1], np.s_[1:]))
        dones = np.arange(count) == count - 1  # A log that just stops is taken as cut off.
        sides = (None, None) if masks is None else (masks[:-1], masks[1:])
        return Steps(before, actions.astype(np.int64), rewards, after, dones, flags["terminations"] == 0, *sides)

    def _observations(self, given: Any, count: int) -> dict[Any, np.ndarray]:
        batch = _batch(getattr(self._space, ENV_SPACE, self._space), given, count)
        parts, shapes = split(self._layout.to_plain(batch) if self._layout else batch), split_space(self._space)
        return {key: _channels_as_in(shapes[key], part) for key, part in parts.items()}

    def _masks(self, given: Any, count: int) -> np.ndarray | None:
        if given is None:
            return None
        masks = _numbers(given, None, (self._actions.n_flags,)) != 0
        if len(masks) not in (count, count + 1):
            raise ValueError(f"there must be {count} or {count + 1}, not {len(masks)}")
        return masks if len(masks) > count else np.vstack([masks, np.ones_like(masks[0])])


@contextmanager
def _naming(number: int, name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError) as error:
        cause = f"it has no part {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"Episode {number}, `{name}`: {cause}. No episode was added.") from None


def _require(holds: Any, otherwise: str) -> None:
    if not np.all(holds):
        raise ValueError(f"the one at step {np.argwhere(~holds)[0, 0]} {otherwise}")


def _array(given: Any) -> np.ndarray:
    """A pandas column of arrays or lists comes as an array of objects."""
    values = np.asarray(given)
    return np.array(values.tolist()) if values.dtype == object else values


def _numbers(given: Any, count: int | None, shape: tuple[int, ...]) -> np.ndarray:
    """Finite, and of shape (count, *shape), though they may come flattened or as a column."""
    values = _array(given)
    values = values if values.dtype.kind in "iuf" else values.astype(np.float64)
    if not values.ndim or count not in (None, len(values)):
        wanted = f"{count} to go with the rewards" if count else "one for each step"
        raise ValueError(f"there must be {wanted}, not {len(values) if values.ndim else 'one'}")
    if np.prod(values.shape[1:]) != np.prod(shape) or (
        np.squeeze(values[:1]).ndim > 1 < len(shape) and values.shape[1:] != shape
    ):
        raise ValueError(f"each must have shape {shape}, not {values.shape[1:]}")
    if values.dtype.kind == "f":
        _require(np.isfinite(values), "is NaN or infinite")
    return values.reshape(len(values), *shape)


def _channels_as_in(space: Any, values: np.ndarray) -> np.ndarray:
    """SB3 moves an image's channels to the front, and a log has them where the env does."""
    is_moved = is_image_space(space) and values.shape[1:] != space.shape == (values.shape[-1], *values.shape[1:-1])
    return np.moveaxis(values, -1, 1) if is_moved else values


def _batch(space: Any, given: Any, count: int) -> Any:
    """`count` observations as a vector env would give them, from that form or from a list of them."""
    if isinstance(space, spaces.Dict):
        is_by_part = isinstance(given, Mapping) or hasattr(given, "columns")
        columns = given if is_by_part else {key: [row[key] for row in given] for key in space}
        return {key: _batch(part, columns[key], count) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        is_by_part = isinstance(given, tuple) and (len(given) != count or isinstance(given[0], np.ndarray))
        columns = given if is_by_part else [*zip(*getattr(given, "values", given), strict=True)]
        if len(columns) != len(space):
            raise ValueError(f"each must have {len(space)} parts, not {len(columns)}")
        return tuple(_batch(part, column, count) for part, column in zip(space, columns, strict=True))
    values = _numbers(_channels_as_in(space, _array(given)), count, space.shape)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        _require(EnvActions(space).allows(values), f"is not in {space}")
    with np.errstate(all="ignore"):
        cast = values.astype(space.dtype, copy=False)
    if cast is not values:
        _require(
            np.isfinite(cast) if cast.dtype.kind == "f" else cast == values, f"does not fit the type {space.dtype}"
        )
    return cast
