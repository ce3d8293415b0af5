"""What a network is made of, and whether that has changed. Users swap layers, freeze weights and add hooks at will."""

from itertools import chain
from operator import attrgetter

import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_dqnplus.networks.extractors import FrozenLakeCNN, ImpalaCNN, MsPacmanCNN, Residual, SmallCNN
from sb3_dqnplus.networks.heads import CategoricalHead, Head, ImplicitHead, QuantileHead
from sb3_dqnplus.networks.layers import NoisyLinear
from sb3_dqnplus.networks.q_network import QNetworkPlus

RANDOM_MODULES = frozenset({NoisyLinear, ImplicitHead})
# Each does the same operations whatever it is given, in any mode, row by row, and leaves its input alone.
PLAIN_MODULES = frozenset(
    {QNetwork, QNetworkPlus, Head, CategoricalHead, QuantileHead, FlattenExtractor, CombinedExtractor}
    | {NatureCNN, FrozenLakeCNN, MsPacmanCNN, SmallCNN, ImpalaCNN, Residual, nn.Conv2d, nn.MaxPool2d}
    | {nn.Sequential, nn.ModuleDict, nn.Flatten, nn.Linear, nn.LayerNorm, nn.GroupNorm}
    | RANDOM_MODULES
    | {nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh}
)
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_weight_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_requires_grad = attrgetter("requires_grad")


def is_plain(network: nn.Module) -> bool:
    return all(type(module) in PLAIN_MODULES for module in network.modules())


class Snapshot:
    """Its checks take microseconds, so they can run before every use of the network."""

    def __init__(self, network: nn.Module) -> None:
        # Holding the modules and weights keeps their ids from being reused.
        self._modules, self.weights = list(network.modules()), list(network.parameters())
        self._members = [kind.values() for part in self._modules for kind in (part._modules, part._parameters) if kind]
        self._hooks = [getattr(module, name) for module in self._modules for name in HOOKS]
        self._hooks += [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]
        self.is_plain = is_plain(network)
        self.may_be_random = not self.is_plain or any(type(module) in RANDOM_MODULES for module in self._modules)
        self._is_for_numpy = all(weight.is_cpu and weight.dtype == th.float32 for weight in self.weights)
        self._taken = self._fingerprint()

    def _fingerprint(self) -> list[int]:
        return [
            *map(id, chain.from_iterable(self._members)),
            *map(th.Tensor.data_ptr, self.weights),
            *map(_requires_grad, self.weights),
        ]

    def is_current(self) -> bool:
        """False once a layer or a weight has been replaced or frozen. Writing to a weight in place changes nothing."""
        return self._fingerprint() == self._taken

    def can_be_taped(self, backward: bool = False) -> bool:
        """A tape would silence hooks."""
        if backward and any(chain.from_iterable(map(_weight_hooks, self.weights))):
            return False
        return self.is_plain and self._is_for_numpy and not any(self._hooks)
