"""Random shifts of images (Kostrikov et al., 2020)."""

import torch as th
from torch.nn import functional as F


def shifted(images: th.Tensor, most: int) -> th.Tensor:
    """Move each of (B, C, H, W) `images` by up to `most` pixels along each axis, repeating its edges."""
    count, _, height, width = images.shape
    windows = F.pad(images, [most] * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
    tops, lefts = th.randint(2 * most + 1, (2, count), device=images.device)
    return windows[th.arange(count, device=images.device), :, tops, lefts]
