"""Random shifts of images (Kostrikov et al., 2020)."""

from typing import Any

import torch as th
from gymnasium import spaces
from torch.nn import functional as F

from sb3_dqnplus.spaces.observations import image_keys, is_channels_last, join, split, split_space


def shifted(images: th.Tensor, most: int) -> th.Tensor:
    """Move each of (B, C, H, W) `images` by up to `most` pixels along each axis, repeating its edges."""
    count, _, height, width = images.shape
    windows = F.pad(images, [most] * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
    tops, lefts = th.randint(2 * most + 1, (2, count), device=images.device)
    return windows[th.arange(count, device=images.device), :, tops, lefts]


class RandomShift:
    """Shifts each image within observations of `space`."""

    def __init__(self, space: spaces.Space, most: int) -> None:
        self._most = most
        keys = image_keys(space) if most else []
        if most and not keys:
            raise ValueError(f"`random_shift` must be False for {space}, which holds no image.")
        self._is_channels_last = {key: is_channels_last(split_space(space)[key]) for key in keys}

    def __call__(self, observations: Any) -> Any:
        parts = dict(split(observations))
        for key, is_last in self._is_channels_last.items():
            if is_last:
                parts[key] = shifted(parts[key].permute(0, 3, 1, 2), self._most).permute(0, 2, 3, 1).contiguous()
            else:
                parts[key] = shifted(parts[key], self._most)
        return join(parts)
