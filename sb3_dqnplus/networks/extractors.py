"""The convolutional networks behind our policy aliases."""

from collections.abc import Sequence
from typing import override

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

type Convolution = tuple[int, int, int, int]


def _image_shape(extractor: object, space: spaces.Space) -> tuple[int, ...]:
    if not isinstance(space, spaces.Box) or len(space.shape) != 3:
        raise ValueError(f"{type(extractor).__name__} needs images as observations, not {space}.")
    return space.shape


class ConvExtractor(BaseFeaturesExtractor):
    """Centres the image, then applies convolutions and optionally a linear layer, each followed by a ReLU.

    :param convolutions: Channels, kernel size, stride and padding of each layer.
    :param features_dim: Width of the linear layer, or None for no such layer.
    """

    def __init__(
        self, observation_space: spaces.Space, convolutions: Sequence[Convolution], features_dim: int | None
    ) -> None:
        channels, height, width = _image_shape(self, observation_space)
        layers: list[nn.Module] = []
        for out_channels, kernel, stride, padding in convolutions:
            layers += [nn.Conv2d(channels, out_channels, kernel, stride, padding), nn.ReLU(inplace=True)]
            channels = out_channels
            height, width = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
            if min(height, width) < 1:
                raise ValueError(f"Images of shape {observation_space.shape} are too small for {type(self).__name__}.")
        super().__init__(observation_space, features_dim or channels * height * width)
        self.cnn = nn.Sequential(*layers)
        self.linear = nn.Sequential()
        if features_dim:
            self.linear.extend([nn.Linear(channels * height * width, features_dim), nn.ReLU(inplace=True)])

    @override
    def forward(self, observations: th.Tensor) -> th.Tensor:
        # Most of an image is a background that all states share, and without it they are told apart much sooner.
        centred = observations - observations.mean(dim=(1, 2, 3), keepdim=True)
        # Flattening channels last needs no copy of a channels-last tensor.
        return self.linear(self.cnn(centred).permute(0, 2, 3, 1).flatten(1))


class FrozenLakeCNN(ConvExtractor):
    """Turns a 104x104 image into 5,184 numbers, and those into `features_dim` features."""

    def __init__(self, observation_space: spaces.Space, features_dim: int = 512) -> None:
        super().__init__(observation_space, [(32, 8, 4, 0), (64, 5, 2, 0), (64, 3, 1, 0)], features_dim)


class MsPacmanCNN(ConvExtractor):
    """Turns an 88x80 image into 7,040 features, with "same" padding and no linear layer."""

    def __init__(self, observation_space: spaces.Space) -> None:
        super().__init__(observation_space, [(32, 8, 4, 2), (64, 4, 2, 1), (64, 3, 1, 1)], None)


class SmallCNN(ConvExtractor):
    """The two convolutions of Mnih et al. (2013): a third of the Nature CNN's arithmetic."""

    def __init__(
        self,
        observation_space: spaces.Space,
        features_dim: int = 256,
        convolutions: Sequence[Convolution] = ((16, 8, 4, 0), (32, 4, 2, 0)),
    ) -> None:
        super().__init__(observation_space, convolutions, features_dim)


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.layers = nn.Sequential(nn.ReLU(), first, nn.ReLU(inplace=True), second)

    @override
    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return inputs + self.layers(inputs)


class ImpalaCNN(BaseFeaturesExtractor):
    """The residual network of Espeholt et al. (2018). Each stage halves the image.

    :param channels: Those of each stage.
    """

    def __init__(
        self, observation_space: spaces.Space, features_dim: int = 256, channels: tuple[int, ...] = (16, 32, 32)
    ) -> None:
        super().__init__(observation_space, features_dim)
        depth, height, width = _image_shape(self, observation_space)
        self.cnn = nn.Sequential()
        for new_depth in channels:
            self.cnn.extend([nn.Conv2d(depth, new_depth, 3, padding=1), nn.MaxPool2d(3, stride=2, padding=1)])
            self.cnn.extend([Residual(new_depth), Residual(new_depth)])
            depth, height, width = new_depth, (height + 1) // 2, (width + 1) // 2
        self.linear = nn.Sequential(nn.ReLU(), nn.Linear(depth * height * width, features_dim), nn.ReLU(inplace=True))

    @override
    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.linear(self.cnn(observations).permute(0, 2, 3, 1).flatten(1))
