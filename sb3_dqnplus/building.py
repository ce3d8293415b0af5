"""From a model's arguments to its settings, its policy and its buffer: all that depends on several arguments."""

import inspect
from typing import Any

import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import ConstantSchedule, LinearSchedule
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus import defaults
from sb3_dqnplus.config import RULES, NetworkConfig, Settings, TrainingConfig, clean
from sb3_dqnplus.formats.pickles import MissingCodeError
from sb3_dqnplus.networks.heads import CategoricalHead, head_factory
from sb3_dqnplus.networks.policies import DQNPlusPolicy, MlpLstmPolicy
from sb3_dqnplus.replay import adapter, room
from sb3_dqnplus.spaces.actions import ActionCodec
from sb3_dqnplus.vec_envs import masks

# The network of a policy that is not ours.
SB3_NETWORK = {"dueling": False, "head": "scalar", "noisy": False, "layer_norm": False, "auto_scale": False}
SB3_NETWORK |= {"predict_rewards": False, "recall_actions": False}


def completed(given: dict[str, Any]) -> Settings:
    """Check the settings among a model's attributes, and fill in the defaults."""
    head = head_factory(clean("head", given["head"]))
    head = getattr(head, "func", head)  # It may be a `partial`.
    left_out = defaults.for_model(given) | {"n_atoms": getattr(head, "default_n_atoms", 1)}
    settings = {name: clean(name, left_out.get(name) if given[name] is None else given[name]) for name in RULES}
    # A subclass may build on the support that it is given, so only our own head's can move.
    if getattr(head, "needs_support", False) and not (head is CategoricalHead and settings["auto_scale"]):
        settings["support"] = settings["support"] or _widest_returns(settings["gamma"], settings["reward_clip"])
    for name in ("checkpoint_interval", "auto_resume"):
        if settings[name] and not settings["checkpoint_dir"]:
            raise ValueError(f"`{name}={given[name]}` needs a `checkpoint_dir`.")
    for name in ("sequence_length", "recall_actions"):
        require_memory_for(name, settings[name], given["policy_class"])
    return Settings.of_clean(settings)


def require_memory_for(name: str, value: Any, policy_class: type) -> None:
    if clean(name, value) and not issubclass(policy_class, MlpLstmPolicy):
        raise ValueError(f"`{name}` needs a policy with memory, such as 'MlpLstmPolicy'.")


def _widest_returns(gamma: float, reward_clip: float | None) -> tuple[float, float]:
    """The range of returns if no reward is beyond `reward_clip`, or without one, beyond 1."""
    if gamma == 1:
        raise ValueError("With `gamma=1`, the categorical head needs `support`: the lowest and highest return.")
    highest = round((reward_clip or 1) / (1 - gamma), 9)
    return -highest, highest


def epsilon_schedule(config: TrainingConfig) -> Schedule:
    """The default one. With `exploration_steps`, those steps are all that it spans."""
    fraction = 1.0 if config.exploration_steps else config.exploration_fraction
    if fraction == 0:
        return ConstantSchedule(config.exploration_final_eps)
    return LinearSchedule(config.exploration_initial_eps, config.exploration_final_eps, fraction)


def make_buffer(model: Any, settings: Settings) -> ReplayBuffer:
    buffer_class, users = model.replay_buffer_class, model.replay_buffer_kwargs
    ours = adapter.arguments_for(buffer_class, settings.replay)
    for name, value in users.items():
        if ours.get(name, value) != value:
            raise ValueError(f"Pass `{name}={value!r}` to DQNPlus itself, not in `replay_buffer_kwargs`.")
    if issubclass(buffer_class, HerReplayBuffer):
        if model.env is None:
            raise ValueError("You must pass an environment when using `HerReplayBuffer`.")
        ours["env"] = model.env
    size, is_ours = settings.training.buffer_size, adapter.is_ours(buffer_class)
    # A model that only plays never fills its buffer. SB3's own buffers warn of a size that was asked for.
    if model.env is not None and (is_ours or model._buffer_size_is_default):
        has_masks = settings.training.use_masking and masks.has_masks(model.env)
        each = room.least_bytes(model.observation_space, model.action_space, has_masks, is_ours)
        size = room.fitting_size(size, each, model._buffer_size_is_default)
    buffer = buffer_class(
        size,
        model.observation_space,
        model.action_space,
        device=model.device,
        n_envs=model.n_envs,
        optimize_memory_usage=settings.training.optimize_memory_usage,
        **users | ours,
    )
    if is_ours:
        buffer.may_shrink = model._buffer_size_is_default
    return buffer


def make_policy(model: Any, config: NetworkConfig, given: dict[str, Any]) -> DQNPolicy:
    """On the CPU, as in SB3."""
    kwargs, lr_schedule = model.policy_kwargs | _network_arguments(model, config), model.lr_schedule
    try:
        lr_schedule(1)
    except MissingCodeError:  # The saved optimizer has a rate, and the model can act without any.
        lr_schedule = ConstantSchedule(0.0)
    policy = model.policy_class(model.observation_space, model.action_space, lr_schedule, **kwargs)
    if isinstance(policy, DQNPlusPolicy) and not model.num_timesteps:  # A trained network stands as it is.
        _require_design(policy, config, given)
    return policy


def _require_design(policy: DQNPlusPolicy, config: NetworkConfig, given: dict[str, Any]) -> None:
    """A `make_q_net` written for SB3 would drop our settings. A network that is not ours is dueling if it likes."""
    wanted = policy.design
    built = getattr(policy.q_net, "design", NetworkConfig(dueling=wanted.dueling))
    for name in SB3_NETWORK:
        if given[name] is None and name not in ("dueling", "head", "noisy"):  # A mere default gives way.
            vars(config)[name] = vars(wanted)[name] = getattr(built, name)
        if getattr(built, name) != getattr(wanted, name):
            raise ValueError(
                f"{type(policy).__name__}.make_q_net ignores `{name}={getattr(wanted, name)!r}`. "
                f"Build a QNetworkPlus or a subclass with `design=self.design`, or pass `{name}={SB3_NETWORK[name]!r}`."
            )


def _network_arguments(model: Any, config: NetworkConfig) -> dict[str, Any]:
    policy_class, settings = model.policy_class, vars(config)
    if issubclass(policy_class, DQNPlusPolicy):
        # A subclass may have an argument of its own by one of these names.
        clashes = model.policy_kwargs.keys() & settings
        if clashes and (misplaced := sorted(clashes - inspect.signature(policy_class).parameters.keys())):
            raise ValueError(f"Pass `{misplaced[0]}` to DQNPlus itself, not in `policy_kwargs`.")
        # A subclass need only take the arguments that are in use.
        return {name: value for name, value in settings.items() if value != getattr(NetworkConfig, name)}
    derive = "derive it from sb3_dqnplus.DQNPlusPolicy"
    for name, off in SB3_NETWORK.items():
        if settings[name] != off:
            raise ValueError(
                f"{policy_class.__name__} cannot give `{name}={settings[name]!r}`. Pass `{name}={off!r}`, or {derive}."
            )
    if not ActionCodec(model.action_space, branching=True).is_identity:
        raise ValueError(f"{policy_class.__name__} cannot act in {model.action_space}: {derive}.")
    return {}


def uncompiled(policy: th.nn.Module) -> Any:
    """`torch.compile(policy)` compiles only its `forward`, which DQN never calls."""
    return getattr(policy, "_orig_mod", policy)
