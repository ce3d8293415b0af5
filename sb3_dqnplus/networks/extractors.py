"""The convolutional networks behind our policy aliases."""

from collections.abc import Sequence
from typing import override

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.nn import functional as F

from sb3_dqnplus.arguments import clean, count

type Convolution = tuple[int, int, int, int]

STRIP_SUMMARY = 64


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
        self.cnn, self.map_shape = nn.Sequential(*layers), (height, width, channels)
        self.linear = nn.Sequential()
        if features_dim:
            self.linear.extend([nn.Linear(channels * height * width, features_dim), nn.ReLU(inplace=True)])

    def feature_map(self, observations: th.Tensor) -> th.Tensor:
        """(B, H, W, C), which a channels-last tensor flattens from with no copy."""
        # Most of an image is a background that all states share, and without it they are told apart much sooner.
        centred = observations - observations.mean(dim=(1, 2, 3), keepdim=True)
        return self.cnn(centred).permute(0, 2, 3, 1)

    @override
    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.linear(self.feature_map(observations).flatten(1))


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


class StripPool(nn.Module):
    """Looks for patterns in each three neighbouring strips of a feature map, and keeps the best match of each.

    :param n_inputs: The numbers in one strip.
    """

    def __init__(self, n_inputs: int, n_patterns: int) -> None:
        super().__init__()
        self.summary = nn.Sequential(nn.Linear(n_inputs, STRIP_SUMMARY), nn.ReLU(inplace=True))
        self.patterns = nn.Linear(3 * STRIP_SUMMARY, n_patterns)

    @override
    def forward(self, strips: th.Tensor) -> th.Tensor:
        """From (B, strips, length, C) to (B, patterns)."""
        padded = F.pad(self.summary(strips.flatten(2)), (0, 0, 1, 1))
        # This is a convolution along the strips, but a CPU does it faster as one matrix product.
        neighbours = th.cat([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], dim=2)
        return self.patterns(neighbours).max(dim=1).values


class StripCNN(ConvExtractor):
    """For small frames. Beside the usual linear layer, it pools over the rows and over the columns of its feature map.

    A linear layer must learn "a shot is above me" once for every column. Pooled features learn it once for all.

    :param features_dim: Width of the linear layer. The rows and the columns each add `n_patterns` features.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        features_dim: int = 192,
        n_patterns: int = 96,
        convolutions: Sequence[Convolution] = ((16, 4, 2, 0), (32, 4, 2, 0)),
    ) -> None:
        super().__init__(observation_space, convolutions, features_dim)
        n_patterns = clean("n_patterns", n_patterns, count(1))
        height, width, channels = self.map_shape
        self.rows, self.columns = StripPool(width * channels, n_patterns), StripPool(height * channels, n_patterns)
        self.norm = nn.LayerNorm(2 * n_patterns)
        self._features_dim += 2 * n_patterns

    @override
    def forward(self, observations: th.Tensor) -> th.Tensor:
        cells = self.feature_map(observations)
        pooled = th.cat([self.rows(cells), self.columns(cells.transpose(1, 2))], dim=1)
        return th.cat([self.linear(cells.flatten(1)), self.norm(pooled).relu()], dim=1)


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
