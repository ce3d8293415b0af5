"""A run's settings as plain data: for people to read, and to tell what a script has changed since its checkpoint."""

import os
import re
import types
from enum import Enum
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus.acting.exploration import Exploration
from sb3_dqnplus.config import RULES, NetworkConfig
from sb3_dqnplus.saving import optimizers
from sb3_dqnplus.vec_envs import visits

# These only say how a run is kept.
OF_THE_FOLDER = ("checkpoint_dir", "checkpoint_interval", "auto_resume")
# With another value, the saved weights would not fit, or would be those of another experiment.
FIXED_BY_WEIGHTS = (
    *("observation_space", "action_space", "seed", "policy", "policy_kwargs"),
    *sorted(vars(NetworkConfig()).keys() - {"noisy_std"}),
)
FIXED = (
    *(*FIXED_BY_WEIGHTS, "env", "n_envs", "VecNormalize", "policy.optimizer"),
    *("buffer_size", "replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage"),
)
# A user may replace these, which otherwise follow from the settings.
SCHEDULES = ("lr_schedule", "_default_schedule")
TRAINABLE = "requires_grad"

type Described = dict[str, Any]


def described(value: Any, depth: int = 6) -> Any:
    """JSON that is the same in every process for the same value."""
    inner = partial(described, depth=depth - 1)
    match value:
        case Enum():
            return inner(value.value)
        case None | bool() | int() | float() | str():
            return value
        case np.generic():
            return value.item()
        case type():
            return value.__qualname__
        case _ if depth <= 0:
            return type(value).__qualname__
        case os.PathLike():
            return os.fspath(value)
        case list() | tuple():
            return list(map(inner, value))
        case dict():
            return {str(key): inner(each) for key, each in sorted(value.items(), key=lambda item: str(item[0]))}
        case partial():
            return inner([value.func, *value.args, value.keywords])
        case Exploration():
            return [type(value).__qualname__, inner(value.state_dict())]
        case types.FunctionType():
            held = [*value.__code__.co_consts, *(cell.cell_contents for cell in value.__closure__ or ())]
            return f"{value.__qualname__}{[each for each in held if isinstance(each, int | float)] or ''}"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _env_name(env: gym.Env) -> str:
    return env.unwrapped.spec.id if env.unwrapped.spec else type(env.unwrapped).__name__


@cache
def _base_attributes() -> set[str]:
    return {*vars(DQN(DQNPolicy, None, _init_setup_model=False)), *RULES, "format_version"}  # type: ignore[arg-type]


def own_attributes(model: Any) -> dict[str, Any]:
    """Those that a subclass or a script has added."""
    return {name: value for name, value in vars(model).items() if name not in _base_attributes()}


def own_settings(model: Any) -> dict[str, Any]:
    own = own_attributes(model).items()
    return {name: value for name, value in own if isinstance(value, int | float | str) and not name.startswith("_")}


def describe(model: Any, env_name: str | None = None) -> Described:
    """:param env_name: Saves asking the envs, which may have failed."""
    envs, policy = model.env, model.learner.policy
    if env_name is None:
        env_name = visits.visit(envs, 0, _env_name) if visits.can_visit(envs) else type(envs.unwrapped).__name__
    optimizer = {name: value for name, value in policy.optimizer.defaults.items() if name != "lr"}
    values = {
        "env": env_name,
        "VecNormalize": model.get_vec_normalize_env() is not None,
        "policy": model.policy_class,
        "policy.optimizer": [optimizers.layout(policy)[0], optimizer],
        TRAINABLE: [weight.requires_grad for weight in policy.parameters()],
    }
    names = [*(name for name in FIXED if name not in values), *SCHEDULES]
    values |= {name: getattr(model, name) for name in names} | model._settings.by_name() | own_settings(model)
    return {name: described(value) for name, value in values.items() if name not in OF_THE_FOLDER}


def from_attributes(attributes: dict[str, Any]) -> dict[str, Described]:
    """Checkpoint formats 1 and 2 hold their settings only in their model, and not as they were at first."""
    named = {name: attributes[name] for name in (*RULES, *FIXED) if name in attributes and name not in OF_THE_FOLDER}
    values = {name: described(value) for name, value in named.items()}
    return {"given": values | {"policy": described(attributes["policy_class"])}, "latest": {}}


def differences(then: Described, now: Described) -> list[str]:
    return [name for name in then if name in now and then[name] != now[name]]


def as_changes(names: list[str], then: Described, now: Described) -> str:
    return ", ".join(f"`{name}` is {now[name]!r} and was {then[name]!r}" for name in names)


def for_people(settings: Described) -> Described:
    return {name.lstrip("_"): value for name, value in settings.items() if name not in (*SCHEDULES, TRAINABLE)}
