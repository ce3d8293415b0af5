"""Layers that can be added to any network: noisy weights and LayerNorm."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, override

import torch as th
from torch import nn
from torch.nn import functional as F

NORM_PREFIX = "norm_before_"


class _Noise(threading.local):
    def __init__(self) -> None:
        self.mode: str | None = None


current_noise = _Noise()


@contextmanager
def noise_on(each_row: bool = False) -> Iterator[None]:
    """Let noisy layers draw noise. `training` cannot decide that, as SB3 collects in evaluation mode.

    :param each_row: Give every row its own, so that envs explore apart. Otherwise a batch shares one draw.
    """
    before, current_noise.mode = current_noise.mode, "each row" if each_row else "shared"
    try:
        yield
    finally:
        current_noise.mode = before


class NoisyLinear(nn.Linear):
    """A linear layer with factorised Gaussian weight noise (Fortunato et al., 2018)."""

    def __init__(self, plain: nn.Linear, std: float) -> None:
        super().__init__(plain.in_features, plain.out_features, bias=False, device="meta")
        self.weight, self.bias = plain.weight, plain.bias
        self.weight_std = nn.Parameter(th.full_like(self.weight, std / self.in_features**0.5))
        self.bias_std = nn.Parameter(self.weight_std.data[:, 0].clone())

    @override
    def forward(self, inputs: th.Tensor) -> th.Tensor:
        means = super().forward(inputs)
        if current_noise.mode is None:
            return means
        # The weights' noise is an outer product, so it can scale the inputs and outputs instead.
        return means + F.linear(inputs * _factors(inputs), self.weight_std, self.bias_std) * _factors(means)


def _factors(values: th.Tensor) -> th.Tensor:
    # Axes between the first and last, such as IQN's fractions, belong to one row and share its noise.
    n_rows = len(values) if current_noise.mode == "each row" else 1
    normal = th.randn(n_rows, *[1] * (values.ndim - 2), values.shape[-1], device=values.device)
    return normal.abs().sqrt_().copysign_(normal).to(values.dtype)


def make_noisy(network: nn.Module, std: float) -> None:
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                setattr(parent, name, NoisyLinear(layer, std))


def add_layer_norm(network: nn.Module, other_activations: Collection[type] = ()) -> None:
    """Normalize wherever a linear or convolutional layer is directly followed by an activation.

    :param other_activations: Classes that count as activations, beside torch's own.
    """
    for layers in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        named: dict[str, Any] = {}
        previous = None
        for name, layer in layers._modules.items():
            if (is_torch_activation(type(layer)) or type(layer) in other_activations) and (norm := _norm_for(previous)):
                named[NORM_PREFIX + name] = norm
            named[name] = previous = layer
        layers._modules = named


def is_torch_activation(kind: Any) -> bool:
    return kind.__module__ == nn.ReLU.__module__


def _norm_for(layer: nn.Module | None) -> nn.Module | None:
    if isinstance(layer, nn.Conv2d):
        return nn.GroupNorm(1, layer.out_channels)  # Over channels, height and width.
    return nn.LayerNorm(layer.out_features) if isinstance(layer, nn.Linear) else None
