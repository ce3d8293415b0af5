"""SB3's Q-network with a head, a dueling last layer, noise, LayerNorm, scaling and memory, each if asked."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, override

import torch as th
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_dqnplus.arguments import require_instance
from sb3_dqnplus.config import NetworkConfig
from sb3_dqnplus.networks.heads import Head, ImplicitHead, gives_returns, head_factory
from sb3_dqnplus.networks.hooks import is_untouched
from sb3_dqnplus.networks.layers import NORM_PREFIX, add_layer_norm, make_noisy
from sb3_dqnplus.networks.memory import LstmCore
from sb3_dqnplus.networks.scaling import ValueScale, standardizer_for


class PreparedObservations(NamedTuple):
    """Observations that are preprocessed already. `through(extractor)` gives their features."""

    through: Callable[[nn.Module], th.Tensor]


@dataclass
class Tap:
    """Carries quantile fractions into a call of `network`, and the head's results out, past any code around it."""

    network: nn.Module
    fractions: th.Tensor | None
    outputs: th.Tensor | None = None
    q_values: th.Tensor | None = None
    rewards: th.Tensor | None = None


class _Taps(threading.local):
    def __init__(self) -> None:
        self.open: Tap | None = None


taps = _Taps()


def dueling_sum(outputs: th.Tensor) -> th.Tensor:
    """V + A - mean(A) (Wang et al., 2016), from (B, 1 + A, K) outputs that start with the value."""
    value, advantages = outputs.split_with_sizes([1, outputs.shape[1] - 1], dim=1)
    return value + advantages - advantages.mean(dim=1, keepdim=True)


class QNetworkPlus(QNetwork):
    """`forward` gives (B, A) Q-values as in SB3, whatever the head. It takes `QNetwork`'s arguments, and a config.

    :param lstm: The width and the number of layers of an LSTM after the extractor, if there is to be one.
    """

    def __init__(
        self, *args: Any, design: NetworkConfig | None = None, lstm: tuple[int, int] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.design = design = design or NetworkConfig()
        n_choices = int(self.action_space.n)
        self.core = lstm and LstmCore(self.features_dim, self.activation_fn, *lstm, n_choices * design.recall_actions)
        if self.core:
            self.q_net[0] = nn.Linear(self.core.width, [*self.net_arch, n_choices][0])
        width = [self.core.width if self.core else self.features_dim, *self.net_arch][-1]
        self.head = require_instance("head", head_factory(design.head)(design, width), Head)
        n_outputs = (n_choices + design.dueling) * self.head.n_outputs
        if n_outputs != n_choices:
            self.q_net[-1] = nn.Linear(width, n_outputs)
        if design.layer_norm == "torch_activations":
            add_layer_norm(self)
        elif design.layer_norm:
            self._add_layer_norm()
        if design.noisy:
            make_noisy(self.features_extractor, design.noisy_std)
            make_noisy(self.q_net, design.noisy_std)
        self.reward_layer = nn.Linear(width, n_choices) if design.predict_rewards else None
        self.standardizer = standardizer_for(self.features_extractor) if design.auto_scale else None
        self.value_scale = ValueScale() if design.auto_scale else None
        self.scales_outputs = design.auto_scale and gives_returns(self.head)

    def _add_layer_norm(self) -> None:
        activations = {type(layer) for layer in self.q_net} - {nn.Linear} or {self.activation_fn}
        add_layer_norm(self, activations)
        # `load` passes an extractor that has its norms already.
        has_norms = any(NORM_PREFIX in name for name, _ in self.named_modules())
        if not has_norms and list(self.features_extractor.parameters()):
            raise ValueError(
                f"`layer_norm` found no place in {type(self.features_extractor).__name__}. It needs a linear or "
                "convolutional layer and then an activation, in an `nn.Sequential`. Normalize in the extractor itself."
            )

    @override
    def extract_features(self, obs: Any, features_extractor: Any) -> th.Tensor:
        if isinstance(obs, PreparedObservations):
            return obs.through(features_extractor)
        return super().extract_features(obs, features_extractor)

    def outputs(self, features: th.Tensor, fractions: th.Tensor | None = None) -> th.Tensor:
        """The head's (B, A, K) numbers."""
        tap = self._tap()
        features = features if self.standardizer is None else self.standardizer(features)
        features = features if self.core is None else self.core(features)
        layers = self.q_net
        if tap and self.reward_layer is not None and th.is_grad_enabled() and self._may_split_layers():
            features, layers = layers[:-1](features), layers[-1:]
            tap.rewards = self.reward_layer(features)[:, :, None]
        outputs = self.head.outputs(layers, features, tap.fractions if tap else fractions)
        outputs = dueling_sum(outputs) if self.design.dueling else outputs
        if self.scales_outputs and self.value_scale is not None:
            outputs = outputs * self.value_scale.unit
        if tap:
            tap.outputs = outputs
        return outputs

    @override
    def forward(self, obs: Any) -> th.Tensor:
        outputs = self.outputs(self.extract_features(obs, self.features_extractor))
        q_values = self.head.q_values(outputs)
        if tap := self._tap():
            tap.outputs, tap.q_values = outputs, q_values
        return q_values

    def _may_split_layers(self) -> bool:
        """Only if running the last layer apart from the others cannot change what a user's code does."""
        layers, reward_layer = self.q_net, self.reward_layer
        is_ours = type(self.head).outputs in (Head.outputs, ImplicitHead.outputs) and type(layers) is nn.Sequential
        return is_ours and is_untouched(layers) and getattr(layers[-1], "in_features", 0) == reward_layer.in_features  # type: ignore[union-attr]

    def _tap(self) -> Tap | None:
        tap = taps.open
        return tap if tap is not None and tap.network is self else None

    @override
    def _get_constructor_parameters(self) -> dict[str, Any]:
        lstm = self.core and (self.core.lstm.hidden_size, self.core.lstm.num_layers)
        return super()._get_constructor_parameters() | {"design": self.design, "lstm": lstm}
