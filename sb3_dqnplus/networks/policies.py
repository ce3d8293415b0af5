"""The policies behind DQNPlus's aliases."""

from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn import policies as sb3
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

from sb3_dqnplus.networks.dueling import DuelingQNetwork
from sb3_dqnplus.networks.extractors import ConvExtractor, FrozenLakeCNN, MsPacmanCNN


class DQNPlusPolicy(DQNPolicy):
    """SB3's DQN policy with a dueling switch and a fused optimizer. It takes every argument of `DQNPolicy`."""

    action_space: spaces.Discrete
    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        *,
        dueling: bool = True,
        **kwargs: Any,
    ) -> None:
        self.dueling = dueling
        extractor = kwargs.setdefault("features_extractor_class", self.default_extractor)
        if net_arch is None and issubclass(extractor, ConvExtractor):
            net_arch = []
        # SB3 writes into this dict, which is the user's.
        kwargs["features_extractor_kwargs"] = dict(kwargs.get("features_extractor_kwargs") or {})
        super().__init__(observation_space, action_space, lr_schedule, net_arch, **kwargs)

    def _build(self, lr_schedule: Schedule) -> None:
        can_fuse = self.optimizer_class in (th.optim.Adam, th.optim.AdamW)
        if can_fuse and not self.optimizer_kwargs.keys() & {"fused", "foreach", "differentiable"}:
            self.optimizer_kwargs = self.optimizer_kwargs | {"fused": True}
        super()._build(lr_schedule)

    def make_q_net(self) -> QNetwork:
        if not self.dueling:
            return super().make_q_net()
        return DuelingQNetwork(**self._update_features_extractor(self.net_args)).to(self.device)

    def _predict(self, obs: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return super()._predict(obs, deterministic) + int(self.action_space.start)

    def set_training_mode(self, mode: bool) -> None:
        if self.q_net.training != mode or self.training != mode:  # SB3 asks before every rollout.
            super().set_training_mode(mode)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"dueling": self.dueling}


MlpPolicy = DQNPlusPolicy


class CnnPolicy(DQNPlusPolicy):
    """For images, with the Nature CNN."""

    default_extractor = NatureCNN


class MultiInputPolicy(DQNPlusPolicy):
    """For Dict observations."""

    default_extractor = CombinedExtractor


class FrozenLakePolicy(DQNPlusPolicy):
    """The network of the Frozen Lake recipe."""

    default_extractor = FrozenLakeCNN


class MsPacmanPolicy(DQNPlusPolicy):
    """The network of the Ms. Pac-Man recipe."""

    default_extractor = MsPacmanCNN


ALIASES: dict[str, Any] = {
    "MlpPolicy": MlpPolicy,
    "CnnPolicy": CnnPolicy,
    "MultiInputPolicy": MultiInputPolicy,
    "FrozenLakePolicy": FrozenLakePolicy,
    "MsPacmanPolicy": MsPacmanPolicy,
}
# Code written for SB3's DQN may pass its policy classes instead of their names.
COUNTERPARTS: dict[Any, Any] = {
    sb3.MlpPolicy: MlpPolicy,
    sb3.CnnPolicy: CnnPolicy,
    sb3.MultiInputPolicy: MultiInputPolicy,
}
