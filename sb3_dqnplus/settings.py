"""Completes and checks a model's arguments as a whole, and works out those of its policy and its buffer."""

import inspect
from typing import Any

import psutil
from stable_baselines3.common.preprocessing import get_obs_shape

from sb3_dqnplus.arguments import RULES, clean, count
from sb3_dqnplus.networks.policies import COUNTERPARTS, DQNPlusPolicy
from sb3_dqnplus.networks.q_network import Design
from sb3_dqnplus.parts import image_keys, split_space
from sb3_dqnplus.replay import foreign, stores
from sb3_dqnplus.replay.buffer import ReplayBufferPlus
from sb3_dqnplus.running.checkpoints import DEFAULT_INTERVAL

SOFT_TAU = 0.005
N_ATOMS = {"scalar": 1, "categorical": 51, "quantile": 200, "implicit": 32}
BYTES_BESIDE_OBSERVATIONS = 14  # Of a transition's action, reward and endings.


def completed(given: dict[str, Any]) -> dict[str, Any]:
    """The clean arguments among a model's attributes, with the defaults that depend on other arguments."""
    buffer_class = given["replay_buffer_class"] or ReplayBufferPlus
    is_ours = issubclass(buffer_class, ReplayBufferPlus)
    has_images = bool(image_keys(given["observation_space"]))
    is_noisy = clean("noisy", given["noisy"])
    defaults = {
        "learning_rate": 1e-4 if has_images else 1e-3,
        "batch_size": 32 if has_images else 128,
        "tau": SOFT_TAU if given["target_update_interval"] is None else 1.0,
        "target_update_interval": 1,
        "n_steps": given["replay_buffer_kwargs"].get("n_steps", 5 if is_ours else 1),
        "prioritized": is_ours,
        "exploration_initial_eps": 0.0 if is_noisy else 1.0,
        "exploration_final_eps": 0.0 if is_noisy else 0.05,
        "n_atoms": N_ATOMS[clean("head", given["head"])],
        "checkpoint_interval": clean("checkpoint_dir", given["checkpoint_dir"]) and DEFAULT_INTERVAL,
    }
    arguments = {name: clean(name, defaults.get(name) if given[name] is None else given[name]) for name in RULES}
    if arguments["head"] == "categorical":
        clean("n_atoms", arguments["n_atoms"], count(2))
        arguments["support"] = arguments["support"] or _widest_returns(arguments)
    if arguments["random_shift"] and not has_images:
        raise ValueError(f"`random_shift` must be False for {given['observation_space']}, which holds no image.")
    if arguments["checkpoint_interval"] and not arguments["checkpoint_dir"]:
        raise ValueError(f"`checkpoint_interval={given['checkpoint_interval']}` needs a `checkpoint_dir`.")
    if is_ours and given["env"] is not None:  # A model that only plays never fills its buffer.
        _require_room(arguments["buffer_size"], given["observation_space"])
    policy_class = COUNTERPARTS.get(given["policy_class"], given["policy_class"])
    return arguments | {"replay_buffer_class": buffer_class, "policy_class": policy_class}


def _widest_returns(arguments: dict[str, Any]) -> tuple[float, float]:
    """The range of returns if no reward is beyond `reward_clip`, or without one, beyond 1."""
    if arguments["gamma"] == 1:
        raise ValueError("With `gamma=1`, the categorical head needs `support`: the lowest and highest return.")
    highest = round((arguments["reward_clip"] or 1) / (1 - arguments["gamma"]), 9)
    return -highest, highest


def _require_room(buffer_size: int, space: Any) -> None:
    parts: Any = split_space(space).values()
    shapes: Any = map(get_obs_shape, parts)
    each = BYTES_BESIDE_OBSERVATIONS + sum(map(stores.least_bytes, shapes, (part.dtype for part in parts)))
    if buffer_size * each > (memory := psutil.virtual_memory().total):
        raise ValueError(
            f"`buffer_size` must be at most {memory // each:,}, not {buffer_size:,}: a transition takes at least "
            f"{each:,} bytes, and this machine has {memory / 1e9:.0f} GB. Images are compressed only if they are uint8."
        )


def policy_kwargs(settings: dict[str, Any]) -> dict[str, Any]:
    policy_class, kwargs = settings["policy_class"], settings["policy_kwargs"]
    design = {name: settings[name] for name in Design._fields}
    if issubclass(policy_class, DQNPlusPolicy):
        # A subclass may have an argument of its own by one of these names.
        if misplaced := sorted((kwargs.keys() & design) - inspect.signature(policy_class).parameters.keys()):
            raise ValueError(f"Pass `{misplaced[0]}` to DQNPlus itself, not in `policy_kwargs`.")
        # A subclass need only take the arguments that are in use.
        return kwargs | {name: design[name] for name, usual in Design._field_defaults.items() if design[name] != usual}
    derive = "derive it from sb3_dqnplus.networks.policies.DQNPlusPolicy"
    for name, off in {"dueling": False, "head": "scalar", "noisy": False, "layer_norm": False}.items():
        if design[name] != off:
            raise ValueError(
                f"{policy_class.__name__} cannot give `{name}={design[name]!r}`. Pass `{name}={off!r}`, or {derive}."
            )
    if settings["action_space"].start:
        raise ValueError(f"{policy_class.__name__} cannot act in {settings['action_space']}: {derive}.")
    return kwargs


def buffer_kwargs(settings: dict[str, Any]) -> dict[str, Any]:
    ours, users = foreign.buffer_settings(settings["replay_buffer_class"], settings), settings["replay_buffer_kwargs"]
    for name, value in users.items():
        if ours.get(name, value) != value:
            raise ValueError(f"Pass `{name}={value!r}` to DQNPlus itself, not in `replay_buffer_kwargs`.")
    return users | ours
