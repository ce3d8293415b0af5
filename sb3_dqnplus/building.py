"""From a model's arguments to its settings, its policy and its buffer: all that depends on several arguments."""

import inspect
from itertools import starmap
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import ConstantSchedule, LinearSchedule
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus import machine
from sb3_dqnplus.config import RULES, LearnerConfig, NetworkConfig, ReplayConfig, Settings, TrainingConfig, clean
from sb3_dqnplus.formats.pickles import MissingCodeError
from sb3_dqnplus.networks.heads import head_factory
from sb3_dqnplus.networks.policies import DQNPlusPolicy
from sb3_dqnplus.replay import adapter, stores
from sb3_dqnplus.spaces.actions import ActionCodec
from sb3_dqnplus.spaces.observations import image_keys, split_space

BYTES_BESIDE_OBSERVATIONS = 18  # Of a transition's action, reward, endings and link.
# The network of a policy that is not ours.
SB3_NETWORK = {"dueling": False, "head": "scalar", "noisy": False, "layer_norm": False}


def completed(given: dict[str, Any]) -> Settings:
    """Check the settings among a model's attributes, and fill in the defaults that depend on others."""
    buffer_class, has_images = given["replay_buffer_class"], bool(image_keys(given["observation_space"]))
    is_noisy, head = clean("noisy", given["noisy"]), head_factory(clean("head", given["head"]))
    head = getattr(head, "func", head)  # It may be a `partial`.
    defaults = {
        "learning_rate": 1e-4 if has_images else TrainingConfig.learning_rate,
        "batch_size": 32 if has_images else TrainingConfig.batch_size,
        "tau": LearnerConfig.tau if given["target_update_interval"] is None else 1.0,
        "target_update_interval": LearnerConfig.target_update_interval,
        "n_steps": given["replay_buffer_kwargs"].get(
            "n_steps", ReplayConfig.n_steps if adapter.is_ours(buffer_class) else 1
        ),
        "prioritized": adapter.has_priorities(buffer_class),
        "exploration_initial_eps": 0.0 if is_noisy else TrainingConfig.exploration_initial_eps,
        "exploration_final_eps": 0.0 if is_noisy else TrainingConfig.exploration_final_eps,
        "n_atoms": getattr(head, "default_n_atoms", 1),
    }
    settings = {name: clean(name, defaults.get(name) if given[name] is None else given[name]) for name in RULES}
    if getattr(head, "needs_support", False):
        settings["support"] = settings["support"] or _widest_returns(settings["gamma"], settings["reward_clip"])
    for name in ("checkpoint_interval", "auto_resume"):
        if settings[name] and not settings["checkpoint_dir"]:
            raise ValueError(f"`{name}={given[name]}` needs a `checkpoint_dir`.")
    return Settings.of_clean(settings)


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
    if adapter.is_ours(buffer_class) and model.env is not None:  # A model that only plays never fills its buffer.
        _require_room(settings.training.buffer_size, model.observation_space)
    return buffer_class(
        settings.training.buffer_size,
        model.observation_space,
        model.action_space,
        device=model.device,
        n_envs=model.n_envs,
        optimize_memory_usage=settings.training.optimize_memory_usage,
        **users | ours,
    )


def _require_room(buffer_size: int, space: spaces.Space) -> None:
    layouts: Any = [(get_obs_shape(part), part.dtype) for part in split_space(space).values()]
    each = BYTES_BESIDE_OBSERVATIONS + sum(starmap(stores.least_bytes, layouts))
    if buffer_size * each > (memory := machine.usable_memory()):
        raise ValueError(
            f"`buffer_size` must be at most {memory // each:,}, not {buffer_size:,}: a transition takes at least "
            f"{each:,} bytes, and this process may use {memory / 1e9:.1f} GB. Only uint8 images are compressed."
        )


def make_policy(model: Any, config: NetworkConfig) -> DQNPolicy:
    """On the CPU, as in SB3."""
    kwargs, lr_schedule = model.policy_kwargs | _network_arguments(model, config), model.lr_schedule
    try:
        lr_schedule(1)
    except MissingCodeError:  # The saved optimizer has a rate, and the model can act without any.
        lr_schedule = ConstantSchedule(0.0)
    policy = model.policy_class(model.observation_space, model.action_space, lr_schedule, **kwargs)
    if isinstance(policy, DQNPlusPolicy) and not model.num_timesteps:  # A trained network stands as it is.
        _require_design(policy)
    return policy


def _require_design(policy: DQNPlusPolicy) -> None:
    """A `make_q_net` written for SB3 would drop our settings. A network that is not ours is dueling if it likes."""
    wanted = policy.design
    built = getattr(policy.q_net, "design", NetworkConfig(dueling=wanted.dueling))
    for name in SB3_NETWORK:
        if getattr(built, name) != getattr(wanted, name):
            raise ValueError(
                f"{type(policy).__name__}.make_q_net ignores `{name}={getattr(wanted, name)!r}`. "
                "It must build a QNetworkPlus, or a subclass of it, with `design=self.design`."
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
    if not ActionCodec(model.action_space).is_identity:
        raise ValueError(f"{policy_class.__name__} cannot act in {model.action_space}: {derive}.")
    return {}


def uncompiled(policy: th.nn.Module) -> Any:
    """`torch.compile(policy)` compiles only its `forward`, which DQN never calls."""
    return getattr(policy, "_orig_mod", policy)
