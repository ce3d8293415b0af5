"""The dueling Q-network (Wang et al., 2016)."""

from typing import Any

import torch as th
from stable_baselines3.dqn.policies import QNetwork
from torch import nn


class DuelingLayer(nn.Linear):
    """Q = V + A - mean(A). Output row 0 is the value and the others are the advantages, so one product gives both."""

    def __init__(self, in_features: int, n_actions: int) -> None:
        super().__init__(in_features, 1 + n_actions)

    def forward(self, features: th.Tensor) -> th.Tensor:
        value, advantages = super().forward(features).split_with_sizes([1, self.out_features - 1], dim=1)
        return value + advantages - advantages.mean(dim=1, keepdim=True)


class DuelingQNetwork(QNetwork):
    """SB3's Q-network, whose last layer is split into a value and advantages. The layers before it are shared."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        width = self.net_arch[-1] if self.net_arch else self.features_dim
        self.q_net[-1] = DuelingLayer(width, int(self.action_space.n))
