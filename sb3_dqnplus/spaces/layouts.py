"""Turns any observation into a plain one, which SB3 can store and encode: an array, or one Dict of them.

A part that has to change gets a new key. So a plain observation is never mistaken for the env's own, or the reverse.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

# The attribute in which a plain space holds the env's own, so that it is saved with any model.
ENV_SPACE = "env_space"


class Leaf(NamedTuple):
    """A `space` that holds no other, and the keys and indices that lead to it."""

    path: tuple[Any, ...]
    space: Any
    plain_space: Any

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path))

    @property
    def key(self) -> str:
        """In the plain observation."""
        return self.name if self.path and self.plain_space is self.space else f"{self.name}/plain".removeprefix("/")

    def to_plain(self, values: Any) -> Any:
        """For an array or a tensor, with or without a batch axis."""
        if self.plain_space is self.space:
            return values
        batch_shape = values.shape[: values.ndim - len(self.space.shape)]
        if not isinstance(self.space, spaces.Box):
            values = values - (
                self.space.start if isinstance(values, np.ndarray) else values.new_tensor(self.space.start)
            )
        return values.reshape((*batch_shape, *self.plain_space.shape))


def _leaves(space: spaces.Space, path: tuple[Any, ...] = ()) -> Iterator[Leaf]:
    match space:
        case spaces.Dict() | spaces.Tuple():
            for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
                yield from _leaves(part, (*path, key))
        case spaces.Discrete() if space.start:
            yield Leaf(path, space, spaces.Discrete(space.n))
        case spaces.MultiDiscrete() if space.start.any() or space.nvec.ndim != 1:
            yield Leaf(path, space, spaces.MultiDiscrete(space.nvec.ravel()))
        case spaces.Box(shape=()):
            yield Leaf(path, space, spaces.Box(space.low[None], space.high[None], dtype=space.dtype.type))
        case spaces.Box() | spaces.Discrete() | spaces.MultiDiscrete() | spaces.MultiBinary():
            yield Leaf(path, space, space)
        case _:
            where = f"The part {'/'.join(map(str, path))!r} of the observation" if path else "The observation"
            raise ValueError(
                f"{where} is a {type(space).__name__}, which is no array of a fixed size. Turn it into one with "
                "gymnasium's `TransformObservation` wrapper, or leave it out with `FilterObservation`."
            )


def _is_nested(space: spaces.Space) -> bool:
    """Whether it has more structure than one Dict."""
    parts = space.values() if isinstance(space, spaces.Dict) else ()
    return isinstance(space, spaces.Tuple) or any(isinstance(part, spaces.Dict | spaces.Tuple) for part in parts)


class Layout:
    """How the observations of `env_space` become those of `plain_space`."""

    def __init__(self, env_space: spaces.Space) -> None:
        leaves = list(_leaves(env_space))
        self.is_needed = _is_nested(env_space) or any(leaf.plain_space is not leaf.space for leaf in leaves)
        self.leaves = {leaf.key: leaf for leaf in leaves}
        if self.is_needed and len(self.leaves) < len(leaves):
            raise ValueError(f"Two parts of {env_space} have one name when their keys are joined by '/'. Rename one.")
        self.plain_space = spaces.Dict([(key, leaf.plain_space) for key, leaf in self.leaves.items()])
        setattr(self.plain_space, ENV_SPACE, env_space)

    def to_plain(self, observation: Any) -> dict[str, np.ndarray]:
        """One observation or a batch. A plain one stays as it is."""
        if isinstance(observation, dict) and observation.keys() == self.leaves.keys():
            return observation
        space = getattr(self.plain_space, ENV_SPACE)
        try:
            parts = zip(self.leaves.items(), _values(space, observation), strict=True)
            return {key: leaf.to_plain(values) for (key, leaf), values in parts}
        except (LookupError, TypeError, ValueError) as error:
            advice = " In a batch, it is each part that has a row for every env." * _is_nested(space)
            raise ValueError(f"The observation {observation!r} does not fit {space}.{advice}") from error


def _values(space: Any, observation: Any, may_be_batch: bool = True) -> Iterator[np.ndarray]:
    """Those of each leaf, in order."""
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            yield from _values(part, observation[key], may_be_batch)
    elif isinstance(space, spaces.Tuple):
        # A list or an array could as well be a row for each env, so it is taken only for one observation.
        for part, values in zip(space, observation, strict=True):
            yield from _values(part, values, may_be_batch and isinstance(observation, tuple))
    else:
        values = np.asarray(observation, space.dtype)
        if not 0 <= values.ndim - len(space.shape) <= may_be_batch:
            raise ValueError
        if isinstance(space, spaces.Discrete) and (values.min() < space.start or values.max() - space.start >= space.n):
            raise ValueError
        yield values


def layout_of(plain_space: spaces.Space) -> Layout | None:
    """The one that a space came from, if any."""
    return Layout(getattr(plain_space, ENV_SPACE)) if hasattr(plain_space, ENV_SPACE) else None


def require_same_origin(first: spaces.Space, second: spaces.Space) -> None:
    """Equal plain spaces may stand for different ones."""
    origins = [getattr(space, ENV_SPACE) for space in (first, second) if hasattr(space, ENV_SPACE)]
    if len(origins) == 2 and origins[0] != origins[1]:
        raise ValueError(f"Observation spaces do not match: {origins[0]} != {origins[1]}")
