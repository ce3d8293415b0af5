"""Standardizes each pixel on its way into a CNN, so that a fixed background vanishes and whatever moves stands out."""

from typing import Any, override

import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor
from torch import nn

# About that of one level of gray. Fainter changes are not magnified any further.
LEAST_VARIANCE = 1e-5


class StandardizingConv2d(nn.Conv2d):
    """Takes the place and the weights of a `plain` first layer. Until its first `fit` it gives what that gave.

    :param shape: The (C, H, W) of its images.
    """

    n_images: th.Tensor
    mean: th.Tensor
    variance: th.Tensor
    gain: th.Tensor

    def __init__(self, plain: Any, shape: tuple[int, ...]) -> None:
        super().__init__(
            plain.in_channels, plain.out_channels, plain.kernel_size, plain.stride, plain.padding, device="meta"
        )
        self.weight, self.bias = plain.weight, plain.bias
        self.register_buffer("n_images", th.tensor(0))
        for name, value in {"mean": 0.0, "variance": 0.0, "gain": 1.0}.items():
            self.register_buffer(name, th.full((*shape[1:], shape[0]), value))  # Channels last, as in an update.

    @override
    def forward(self, images: th.Tensor) -> th.Tensor:
        return super().forward((images - self.mean.permute(2, 0, 1)).mul_(self.gain.permute(2, 0, 1)))

    def fit(self, images: th.Tensor) -> None:
        """Take (B, C, H, W) `images` into the statistics, in which every image so far counts equally."""
        self.n_images += len(images)
        share, deviations = len(images) / self.n_images, images.permute(0, 2, 3, 1) - self.mean
        shift = share * deviations.mean(dim=0)
        self.mean += shift
        self.variance.lerp_(deviations.square_().mean(dim=0), share).sub_(shift.square()).clamp_(min=0)
        # With the mean variance added, a pixel that seldom changes cannot drown out the rest when it does.
        self.gain.copy_((self.variance + self.variance.mean() + LEAST_VARIANCE).rsqrt())


def parts_of(extractor: Any) -> dict[Any, Any]:
    """The extractor of each part of the observations."""
    return dict(extractor.extractors) if type(extractor) is CombinedExtractor else {None: extractor}


def standardizing_layer(extractor: Any) -> StandardizingConv2d | None:
    layers = getattr(extractor, "cnn", None)
    first = next(iter(layers), None) if isinstance(layers, nn.Sequential) else None
    return first if isinstance(first, StandardizingConv2d) else None


def standardizes_pixels(network: nn.Module) -> bool:
    return any(isinstance(layer, StandardizingConv2d) for layer in network.modules())
