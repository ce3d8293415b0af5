"""Treats Dict and plain observations alike: a plain one is a single part, whose key is None."""

from typing import Any

import numpy as np
from gymnasium import spaces

type Observations = np.ndarray | dict[str, np.ndarray]


def split(whole: Any) -> dict[Any, Any]:
    """The parts of an observation."""
    return whole if isinstance(whole, dict) else {None: whole}


def split_space(space: spaces.Space) -> dict[Any, Any]:
    return split(space.spaces if isinstance(space, spaces.Dict) else space)


def join(parts: dict[Any, Any]) -> Any:
    """The observation that has these parts."""
    return parts.get(None, parts)


def image_keys(space: spaces.Space) -> list[Any]:
    """The keys of the parts that have channels, a height and a width."""
    return [key for key, part in split_space(space).items() if len(part.shape) == 3]


def is_channels_last(space: spaces.Box) -> bool:
    """SB3 moves the channels of uint8 images to the front, and leaves those of other images where they are."""
    first, middle, last = space.shape
    is_sb3s = space.dtype == np.uint8 and (space.high == 255).all()
    return not is_sb3s and middle != last and (first == middle or last < first)
