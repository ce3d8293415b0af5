"""The policies behind DQNPlus's aliases."""

import inspect
from typing import Any, ClassVar, override

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn import policies as sb3
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

from sb3_dqnplus.config import NetworkConfig
from sb3_dqnplus.networks.extractors import ConvExtractor, FrozenLakeCNN, ImpalaCNN, MsPacmanCNN, SmallCNN
from sb3_dqnplus.networks.q_network import QNetworkPlus
from sb3_dqnplus.spaces.actions import ActionCodec
from sb3_dqnplus.spaces.observations import split_space

SMALLEST_NATURE_SIDE = 36
# Those after `net_arch`, which a subclass may pass on by position.
SB3_ARGUMENTS = list(inspect.signature(DQNPolicy).parameters)[4:]


class DQNPlusPolicy(DQNPolicy):
    """SB3's DQN policy with our networks. It takes the arguments of `DQNPolicy` and those of `NetworkConfig`."""

    action_space: spaces.Discrete
    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if isinstance(net_arch, dict):
            raise ValueError(f"`net_arch` must be a list of widths, not {net_arch}: DQN has one network, and no actor.")
        self.design = NetworkConfig(**{name: kwargs.pop(name) for name in kwargs.keys() & vars(NetworkConfig())})
        kwargs |= zip(SB3_ARGUMENTS, args, strict=False)
        extractor = kwargs.setdefault("features_extractor_class", self.default_extractor)
        extractor = getattr(extractor, "func", extractor)  # It may be a `partial`, or any other function.
        if net_arch is None and extractor is not NatureCNN:
            is_our_cnn = isinstance(extractor, type) and issubclass(extractor, ConvExtractor | ImpalaCNN)
            net_arch = [] if is_our_cnn else [self.design.hidden_size] * 2
        # SB3 writes into this dict, which is the user's.
        kwargs["features_extractor_kwargs"] = dict(kwargs.get("features_extractor_kwargs") or {})
        _check_nature_cnn(observation_space, extractor, kwargs.get("normalize_images", True))
        super().__init__(observation_space, action_space, lr_schedule, net_arch, **kwargs)

    @override
    def make_q_net(self) -> QNetwork:
        return QNetworkPlus(**self._update_features_extractor(self.net_args), design=self.design).to(self.device)

    @override
    def _predict(self, obs: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return ActionCodec(self.action_space).to_actions(super()._predict(obs, deterministic))

    @override
    def set_training_mode(self, mode: bool) -> None:
        if self.q_net.training != mode or self.training != mode:  # It is asked before every rollout.
            super().set_training_mode(mode)

    @override
    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | vars(self.design)


def chooses_by_argmax(policy: DQNPolicy) -> bool:
    """False if the user has given the policy or its network another way to turn Q-values into actions."""
    predict = DQNPlusPolicy._predict if isinstance(policy, DQNPlusPolicy) else DQNPolicy._predict
    methods: Any = (policy.predict, policy._predict, policy.q_net._predict)
    return [getattr(method, "__func__", None) for method in methods] == [DQNPolicy.predict, predict, QNetwork._predict]


def _check_nature_cnn(space: spaces.Space, extractor: type, normalize_images: bool) -> None:
    """SB3 would fail with an assertion, or deep inside a convolution."""
    if extractor not in (NatureCNN, CombinedExtractor):
        return
    for part in split_space(space).values():
        if not is_image_space(part, normalized_image=not normalize_images):
            if extractor is NatureCNN:
                raise ValueError(
                    f"`policy` has the Nature CNN, which needs uint8 images from 0 to 255, not {part}. Use MlpPolicy, "
                    "or for images that are scaled already, pass `policy_kwargs={'normalize_images': False}`."
                )
        elif min(part.shape[1:]) < SMALLEST_NATURE_SIDE:
            raise ValueError(
                f"`policy` has the Nature CNN, which needs images of at least {SMALLEST_NATURE_SIDE} pixels a side, "
                f"not of shape {part.shape}. Use ImpalaPolicy or MlpPolicy, or enlarge them."
            )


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


class SmallCnnPolicy(DQNPlusPolicy):
    """For images, with a network that is fast on a CPU."""

    default_extractor = SmallCNN


class ImpalaPolicy(DQNPlusPolicy):
    """For images, with Impala's residual network."""

    default_extractor = ImpalaCNN


ALIASES: dict[str, Any] = {
    "MlpPolicy": MlpPolicy,
    "CnnPolicy": CnnPolicy,
    "MultiInputPolicy": MultiInputPolicy,
    "SmallCnnPolicy": SmallCnnPolicy,
    "ImpalaPolicy": ImpalaPolicy,
    "FrozenLakePolicy": FrozenLakePolicy,
    "MsPacmanPolicy": MsPacmanPolicy,
}
# Code written for SB3's DQN may pass its policy classes instead of their names.
COUNTERPARTS: dict[Any, Any] = {
    sb3.MlpPolicy: MlpPolicy,
    sb3.CnnPolicy: CnnPolicy,
    sb3.MultiInputPolicy: MultiInputPolicy,
}
