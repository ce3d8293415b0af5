"""What a network is made of, and whether that has changed. Users swap layers, freeze weights and add hooks at will."""

from itertools import chain
from operator import attrgetter
from typing import Any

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
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in HOOKS]
_hooks_of = attrgetter(*HOOKS)
_weight_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_requires_grad = attrgetter("requires_grad")


def is_untouched(module: nn.Module) -> bool:
    """Whether a call runs the code of the module's class and nothing else."""
    kind = type(module)
    overrides = (name for name, value in vars(module).items() if callable(value) and hasattr(kind, name))
    return not (any(_hooks_of(module)) or any(GLOBAL_HOOKS) or any(overrides))


def is_plain(network: nn.Module) -> bool:
    """Whether all of its code is code that we know."""
    return all(type(module) in PLAIN_MODULES and is_untouched(module) for module in network.modules())


def have_hooks(weights: list[Any]) -> bool:
    return any(chain.from_iterable(map(_weight_hooks, weights)))


class Fingerprint:
    """Of the network `name` of `policy`. Its check takes microseconds, so it can run before every use."""

    def __init__(self, policy: nn.Module, name: str) -> None:
        network = getattr(policy, name)
        modules = list(network.modules())
        self.weights, self.buffers = list(network.parameters()), list(network.buffers())
        self.is_plain = is_plain(network)
        self.may_be_random = not self.is_plain or any(type(module) in RANDOM_MODULES for module in modules)

        self._hooks = [*chain.from_iterable(map(_hooks_of, modules)), *GLOBAL_HOOKS]
        self._had_hooks = any(self._hooks)
        # Modules compare by identity. Unknown code may write to its attributes at every call, so those go unwatched.
        known = [module for module in modules if type(module) in PLAIN_MODULES and not self._had_hooks]
        self._attributes: list[dict] = [policy._modules, *(module._modules for module in modules if module._modules)]
        self._attributes += map(vars, known)
        self._attributes_then = list(map(dict, self._attributes))
        # Tensors do not compare by identity. Holding them keeps their ids from being reused.
        self._tensors = [kind.values() for module in modules for kind in (module._parameters, module._buffers) if kind]
        self._identities_then = self._identities()

    def _identities(self) -> list[int]:
        return [
            *map(id, chain.from_iterable(self._tensors)),
            *map(th.Tensor.data_ptr, self.weights),
            *map(th.Tensor.data_ptr, self.buffers),
            *map(_requires_grad, self.weights),
        ]

    def is_current(self) -> bool:
        """False once anything has been replaced, frozen or hooked. Writing to a tensor in place changes nothing."""
        try:
            is_same = self._attributes == self._attributes_then
        except RuntimeError, ValueError:  # An attribute has become another array.
            return False
        return is_same and self._identities() == self._identities_then and any(self._hooks) == self._had_hooks
