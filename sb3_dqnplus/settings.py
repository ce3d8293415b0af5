"""Completes and checks a model's arguments as a whole, and works out those of its policy and its buffer."""

from typing import Any

from sb3_dqnplus.arguments import RULES, clean
from sb3_dqnplus.networks.policies import COUNTERPARTS, DQNPlusPolicy
from sb3_dqnplus.parts import split_space
from sb3_dqnplus.replay import foreign
from sb3_dqnplus.replay.buffer import ReplayBufferPlus

SOFT_TAU = 0.005


def completed(given: dict[str, Any]) -> dict[str, Any]:
    """The clean arguments among a model's attributes, with the defaults that depend on other arguments."""
    buffer_class = given["replay_buffer_class"] or ReplayBufferPlus
    is_ours = issubclass(buffer_class, ReplayBufferPlus)
    has_images = any(len(part.shape) == 3 for part in split_space(given["observation_space"]).values())
    defaults = {
        "learning_rate": 1e-4 if has_images else 5e-4,
        "tau": SOFT_TAU if given["target_update_interval"] is None else 1.0,
        "target_update_interval": 1,
        "n_steps": given["replay_buffer_kwargs"].get("n_steps", 3 if is_ours else 1),
        "prioritized": is_ours,
    }
    arguments = {name: clean(name, defaults.get(name) if given[name] is None else given[name]) for name in RULES}
    policy_class = COUNTERPARTS.get(given["policy_class"], given["policy_class"])
    return arguments | {"replay_buffer_class": buffer_class, "policy_class": policy_class}


def policy_kwargs(settings: dict[str, Any]) -> dict[str, Any]:
    policy_class, kwargs = settings["policy_class"], settings["policy_kwargs"]
    if "dueling" in kwargs:
        raise ValueError("Pass `dueling` to DQNPlus itself, not in `policy_kwargs`.")
    if issubclass(policy_class, DQNPlusPolicy):
        return kwargs | {"dueling": settings["dueling"]}
    derive = "derive it from sb3_dqnplus.networks.policies.DQNPlusPolicy"
    if settings["dueling"]:
        raise ValueError(f"{policy_class.__name__} cannot give `dueling=True`. Pass `dueling=False`, or {derive}.")
    if settings["action_space"].start:
        raise ValueError(f"{policy_class.__name__} cannot act in {settings['action_space']}: {derive}.")
    return kwargs


def buffer_kwargs(settings: dict[str, Any]) -> dict[str, Any]:
    ours, users = foreign.buffer_settings(settings["replay_buffer_class"], settings), settings["replay_buffer_kwargs"]
    for name, value in users.items():
        if ours.get(name, value) != value:
            raise ValueError(f"Pass `{name}={value!r}` to DQNPlus itself, not in `replay_buffer_kwargs`.")
    return users | ours
