"""SB3's Q-network with a head, a dueling last layer, noise and LayerNorm, each as its `Design` says."""

from typing import Any, NamedTuple

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_dqnplus.networks.heads import CategoricalHead, Head, ImplicitHead, QuantileHead
from sb3_dqnplus.networks.layers import add_layer_norm, make_noisy


class Design(NamedTuple):
    """The arguments of DQNPlus that shape its networks."""

    dueling: bool = True
    head: str = "scalar"
    n_atoms: int = 1
    support: tuple[float, float] | None = None
    noisy: bool = False
    noisy_std: float = 0.5
    layer_norm: bool = False


def dueling_sum(outputs: th.Tensor) -> th.Tensor:
    """V + A - mean(A) (Wang et al., 2016), from (B, 1 + A, K) outputs that start with the value."""
    value, advantages = outputs.split_with_sizes([1, outputs.shape[1] - 1], dim=1)
    return value + advantages - advantages.mean(dim=1, keepdim=True)


class QNetworkPlus(QNetwork):
    """`forward` gives (B, A) Q-values as in SB3, whatever the head."""

    def __init__(self, *args: Any, design: Design = Design(), **kwargs: Any) -> None:  # noqa: B008
        super().__init__(*args, **kwargs)
        self.design = design
        width = self.net_arch[-1] if self.net_arch else self.features_dim
        self.head = _make_head(design, width)
        n_outputs = (int(self.action_space.n) + design.dueling) * self.head.n_outputs
        if n_outputs != self.action_space.n:
            self.q_net[-1] = nn.Linear(width, n_outputs)
        if design.layer_norm:
            add_layer_norm(self)
        if design.noisy:
            make_noisy(self.features_extractor, design.noisy_std)
            make_noisy(self.q_net, design.noisy_std)

    def outputs(self, features: th.Tensor, fractions: th.Tensor | None = None) -> th.Tensor:
        """The head's (B, A, K) numbers."""
        outputs = self.head.outputs(self.q_net, features, fractions)
        return dueling_sum(outputs) if self.design.dueling else outputs

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        return self.head.q_values(self.outputs(self.extract_features(obs, self.features_extractor)))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"design": self.design}


def _make_head(design: Design, width: int) -> Head:
    if design.head == "categorical":
        return CategoricalHead(design.n_atoms, design.support)  # type: ignore[arg-type]
    if design.head == "quantile":
        return QuantileHead(design.n_atoms)
    return ImplicitHead(design.n_atoms, width) if design.head == "implicit" else Head()
