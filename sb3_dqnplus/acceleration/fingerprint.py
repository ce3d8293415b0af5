"""What a network is made of, and whether that has changed. Users swap layers, freeze weights and add hooks at will."""

from itertools import chain, starmap
from operator import attrgetter, getitem
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_dqnplus.networks.extractors import (
    FrozenLakeCNN,
    ImpalaCNN,
    MsPacmanCNN,
    Residual,
    SmallCNN,
    StripCNN,
    StripPool,
)
from sb3_dqnplus.networks.heads import CategoricalHead, Head, ImplicitHead, QuantileHead
from sb3_dqnplus.networks.hooks import GLOBAL_HOOKS, hooks_of, is_untouched
from sb3_dqnplus.networks.layers import NoisyLinear
from sb3_dqnplus.networks.memory import LstmCore
from sb3_dqnplus.networks.q_network import QNetworkPlus
from sb3_dqnplus.networks.scaling import Standardizer, ValueScale

RANDOM_MODULES = frozenset({NoisyLinear, ImplicitHead})
# Each does the same operations whatever it is given, in any mode, row by row, and leaves its input alone.
PLAIN_MODULES = frozenset(
    {QNetwork, QNetworkPlus, Head, CategoricalHead, QuantileHead, FlattenExtractor, CombinedExtractor}
    | {NatureCNN, FrozenLakeCNN, MsPacmanCNN, SmallCNN, ImpalaCNN, Residual, nn.Conv2d, nn.MaxPool2d}
    | {nn.Sequential, nn.ModuleDict, nn.Flatten, nn.Linear, nn.LayerNorm, nn.GroupNorm, Standardizer, ValueScale}
    | {StripCNN, StripPool, LstmCore, nn.LSTM}
    | RANDOM_MODULES
    | {nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh}
)
_weight_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
requires_grad, _address = attrgetter("requires_grad"), th.Tensor.data_ptr


def is_plain(network: nn.Module) -> bool:
    """Whether all of its code is code that we know."""
    return all(type(module) in PLAIN_MODULES and is_untouched(module) for module in network.modules())


def have_hooks(weights: list[Any]) -> bool:
    return any(chain.from_iterable(map(_weight_hooks, weights)))


def _shapes_the_result(name: str, value: Any) -> bool:
    """Of a plain module's attribute. Deleting a layer gives its container a new dict of `_modules`."""
    is_setting = not name.startswith("_") and name not in ("training", "in_features", "out_features")
    return is_setting or (name == "_modules" and bool(value))


class Fingerprint:
    """Of the network `name` of `policy`. Its check takes microseconds, so it can run before every use.

    :param is_trained: Whether gradients matter too, and not just values.
    """

    def __init__(self, policy: nn.Module, name: str, is_trained: bool) -> None:
        network = getattr(policy, name)
        modules = list(network.modules())
        self.weights, self.buffers = list(network.parameters()), list(network.buffers())
        self.is_plain = is_plain(network)
        self.may_be_random = not self.is_plain or any(type(module) in RANDOM_MODULES for module in modules)
        self._is_trained = is_trained

        hooks = [*chain.from_iterable(map(hooks_of, modules)), *GLOBAL_HOOKS]
        # Unknown code may write to its attributes at every call, so those go unwatched.
        namespaces = [vars(module) for module in modules if type(module) in PLAIN_MODULES and not any(hooks)]
        children = [module._modules for module in modules if module._modules]
        tensors = [kind for module in modules for kind in (module._parameters, module._buffers) if kind]
        # A new attribute may override a method.
        self._hooks, self._sized = hooks, namespaces + children + tensors
        self._attributes: list[tuple[Any, str]] = (
            [(policy._modules, name)]
            + [(each, key) for each in namespaces for key in each if _shapes_the_result(key, each[key])]
            + [(each, key) for each in children for key in each]
            + [(each, key) for each in tensors for key in each if each[key] is None]
        )
        # Tensors do not compare by identity. Holding them keeps their ids and addresses from being reused.
        self._tensors: list[tuple[Any, str]] = [
            (each, key) for each in tensors for key in each if each[key] is not None
        ]
        self._then = self._now()

    def _now(self) -> list[Any]:
        tensors: list[Any] = [*starmap(getitem, self._tensors)]
        attributes = starmap(getitem, self._attributes)
        now = [any(self._hooks), *map(len, self._sized), *attributes, *map(_address, tensors)]
        return [*now, *map(id, tensors), *map(requires_grad, tensors)] if self._is_trained else now

    def is_current(self) -> bool:
        """False once anything has been replaced, frozen or hooked. Writing to a tensor in place changes nothing."""
        try:
            return self._now() == self._then
        except RuntimeError, ValueError, TypeError, KeyError:  # An attribute has become an array, or has gone.
            return False
