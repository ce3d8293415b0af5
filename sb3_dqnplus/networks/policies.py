"""The policies behind DQNPlus's aliases."""

import inspect
from typing import Any, ClassVar, override

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn import policies as sb3
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

from sb3_dqnplus.arguments import clean, count
from sb3_dqnplus.config import NetworkConfig
from sb3_dqnplus.networks.extractors import ConvExtractor, FrozenLakeCNN, ImpalaCNN, MsPacmanCNN, SmallCNN, StripCNN
from sb3_dqnplus.networks.memory import State, core_of, recalling
from sb3_dqnplus.networks.q_network import QNetworkPlus
from sb3_dqnplus.spaces.actions import ActionCodec
from sb3_dqnplus.spaces.observations import is_channels_last, split, split_space

SMALLEST_NATURE_SIDE = 36
# Those after `net_arch`, which a subclass may pass on by position.
SB3_ARGUMENTS = list(inspect.signature(DQNPolicy).parameters)[4:]


class DQNPlusPolicy(DQNPolicy):
    """SB3's DQN policy with our networks. It takes the arguments of `DQNPolicy` and those of `NetworkConfig`.

    Its networks know nothing of an action's parts: their action space is one `Discrete`, of all their choices.
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: Any,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if isinstance(net_arch, dict):
            raise ValueError(f"`net_arch` must be a list of widths, not {net_arch}: DQN has one network, and no actor.")
        self.design = NetworkConfig(**{name: kwargs.pop(name) for name in kwargs.keys() & vars(NetworkConfig())})
        kwargs |= zip(SB3_ARGUMENTS, args, strict=False)
        if "lstm_hidden_size" in kwargs or "n_lstm_layers" in kwargs:
            raise ValueError(f"{type(self).__name__} has no LSTM to give a size: use one such as 'MlpLstmPolicy'.")
        if self.default_extractor is NatureCNN and kwargs.get("features_extractor_kwargs"):  # They are meant for it.
            kwargs.setdefault("features_extractor_class", NatureCNN)
        extractor = kwargs.setdefault("features_extractor_class", self.extractor_for(observation_space))
        extractor = getattr(extractor, "func", extractor)  # It may be a `partial`, or any other function.
        # SB3 writes into this dict, which is the user's.
        kwargs["features_extractor_kwargs"] = dict(kwargs.get("features_extractor_kwargs") or {})
        if extractor is NatureCNN:
            _check_nature_cnn(observation_space, kwargs.get("normalize_images", True))
        self._codec = ActionCodec(action_space, self.design.branching)
        choices = action_space if isinstance(action_space, spaces.Discrete) else spaces.Discrete(self._codec.n_choices)
        net_arch = self._default_net_arch(extractor) if net_arch is None else net_arch
        super().__init__(observation_space, choices, lr_schedule, net_arch, **kwargs)
        self.action_space = action_space

    @classmethod
    def extractor_for(cls, space: spaces.Space) -> type[BaseFeaturesExtractor]:
        """The `default_extractor`, or if that is one of SB3's and cannot take `space`, the one that can."""
        default = cls.default_extractor
        if default not in (FlattenExtractor, NatureCNN, CombinedExtractor):
            return default
        if isinstance(space, spaces.Dict):
            return CombinedExtractor
        if default is CombinedExtractor:
            return NatureCNN if suits_nature_cnn(space) else FlattenExtractor
        return FlattenExtractor if _is_small_grid(space) else default

    def _default_net_arch(self, extractor: Any) -> list[int]:
        is_cnn = extractor is NatureCNN or (
            isinstance(extractor, type) and issubclass(extractor, ConvExtractor | ImpalaCNN)
        )
        return [] if is_cnn else [self.design.hidden_size] * 2

    @override
    def make_features_extractor(self) -> BaseFeaturesExtractor:
        if getattr(self.features_extractor_class, "func", self.features_extractor_class) is not CombinedExtractor:
            return super().make_features_extractor()
        parts = split_space(self.observation_space)
        for key in parts:
            if not (key and isinstance(key, str)) or "." in key or hasattr(th.nn.ModuleDict(), key):
                raise ValueError(f"Rename the observation's key {key!r}: torch cannot name a layer so.")
        # SB3's extractor flattens whatever it does not take for an image.
        flat = [(key, spaces.flatten_space(part) if _is_small_grid(part) else part) for key, part in parts.items()]
        return self.features_extractor_class(spaces.Dict(flat), **self.features_extractor_kwargs)

    @override
    def make_q_net(self) -> QNetwork:
        return QNetworkPlus(**self._update_features_extractor(self.net_args), design=self.design).to(self.device)

    @override
    def _predict(self, obs: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        codec = self._codec.on(self.device)
        has_branches = codec.n_branches > 1
        return codec.to_actions(codec.best(self.q_net(obs)) if has_branches else super()._predict(obs, deterministic))

    @override
    def set_training_mode(self, mode: bool) -> None:
        if self.q_net.training != mode or self.training != mode:  # It is asked before every rollout.
            super().set_training_mode(mode)

    @override
    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | vars(self.design)


class MlpLstmPolicy(DQNPlusPolicy):
    """With an LSTM, which remembers what the episode has shown so far. `predict` takes and returns its state."""

    def __init__(self, *args: Any, lstm_hidden_size: int = 64, n_lstm_layers: int = 1, **kwargs: Any) -> None:
        self.lstm_hidden_size = clean("lstm_hidden_size", lstm_hidden_size, count(1))
        self.n_lstm_layers = clean("n_lstm_layers", n_lstm_layers, count(1))
        super().__init__(*args, **kwargs)
        if core_of(self.q_net) is None:
            raise ValueError(f"{type(self).__name__}.make_q_net must build a QNetworkPlus from all of its `net_args`.")

    @override
    def _default_net_arch(self, extractor: Any) -> list[int]:
        return [self.design.hidden_size]

    @override
    def _update_features_extractor(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Every `make_q_net` gets its network's arguments from here."""
        lstm = self.lstm_hidden_size, self.n_lstm_layers
        return super()._update_features_extractor(*args, **kwargs) | {"lstm": lstm}

    @override
    def predict(
        self, observation: Any, state: State | None = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, State | None]:
        core: Any = core_of(self.q_net)
        n_envs = len(next(iter(split(self.obs_to_tensor(observation)[0]).values())))
        with recalling(th.tensor(core.packed(state, episode_start, n_envs), device=self.device)) as memory:
            actions, _ = super().predict(observation, deterministic=deterministic)
        if memory.next_states is None:
            return actions, state
        return actions, core.after(core.unpacked(memory.next_states.numpy(force=True)), self._codec.to_choices(actions))

    @override
    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {"lstm_hidden_size": self.lstm_hidden_size, "n_lstm_layers": self.n_lstm_layers}
        return super()._get_constructor_parameters() | own


def chooses_by_argmax(policy: DQNPolicy) -> bool:
    """False if the user has given the policy or its network another way to turn Q-values into actions."""
    base: Any = next(kind for kind in (MlpLstmPolicy, DQNPlusPolicy, DQNPolicy) if isinstance(policy, kind))
    methods: Any = (policy.predict, policy._predict, policy.q_net._predict)
    return [getattr(method, "__func__", None) for method in methods] == [base.predict, base._predict, QNetwork._predict]


def _is_small_grid(space: Any) -> bool:
    """Its cells are more likely symbols than pixels, and are too few for the Nature CNN."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3:
        return False
    return min(space.shape[:2] if is_channels_last(space) else space.shape[1:]) < SMALLEST_NATURE_SIDE


def suits_nature_cnn(space: spaces.Space) -> bool:
    return is_image_space(space) and not _is_small_grid(space)


def _check_nature_cnn(space: Any, normalize_images: bool) -> None:
    """SB3 would fail with an assertion, or deep inside a convolution."""
    if not is_image_space(space, normalized_image=not normalize_images):
        raise ValueError(
            f"`policy` has the Nature CNN, which needs uint8 images from 0 to 255, not {space}. Use MlpPolicy, "
            "or for images that are scaled already, pass `policy_kwargs={'normalize_images': False}`."
        )
    if min(space.shape[1:]) < SMALLEST_NATURE_SIDE:
        raise ValueError(
            f"`policy` has the Nature CNN, which needs images of at least {SMALLEST_NATURE_SIDE} pixels a side, "
            f"not of shape {space.shape}. Use ImpalaPolicy or MlpPolicy, or enlarge them."
        )


MlpPolicy = DQNPlusPolicy


class CnnPolicy(DQNPlusPolicy):
    """For images, with the Nature CNN."""

    default_extractor = NatureCNN


class MultiInputPolicy(DQNPlusPolicy):
    """For Dict observations."""

    default_extractor = CombinedExtractor


class CnnLstmPolicy(MlpLstmPolicy):
    """For images, with the Nature CNN and an LSTM."""

    default_extractor = NatureCNN


class MultiInputLstmPolicy(MlpLstmPolicy):
    """For Dict observations, with an LSTM."""

    default_extractor = CombinedExtractor


class FrozenLakePolicy(DQNPlusPolicy):
    """The network of the Frozen Lake recipe."""

    default_extractor = FrozenLakeCNN


class MsPacmanPolicy(DQNPlusPolicy):
    """The network of the recipe for `MsPacmanMean-v0`."""

    default_extractor = MsPacmanCNN


class SmallCnnPolicy(DQNPlusPolicy):
    """For images, with a network that is fast on a CPU."""

    default_extractor = SmallCNN


class StripCnnPolicy(DQNPlusPolicy):
    """The network of the Atari recipe, for games in which what matters is how objects line up."""

    default_extractor = StripCNN


class ImpalaPolicy(DQNPlusPolicy):
    """For images, with Impala's residual network."""

    default_extractor = ImpalaCNN


ALIASES: dict[str, Any] = {
    "MlpPolicy": MlpPolicy,
    "CnnPolicy": CnnPolicy,
    "MultiInputPolicy": MultiInputPolicy,
    "MlpLstmPolicy": MlpLstmPolicy,
    "CnnLstmPolicy": CnnLstmPolicy,
    "MultiInputLstmPolicy": MultiInputLstmPolicy,
    "SmallCnnPolicy": SmallCnnPolicy,
    "StripCnnPolicy": StripCnnPolicy,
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
