"""The versions of our saved formats, and all that is known of older ones. SB3's own models count as format 0."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.utils import ConstantSchedule, LinearSchedule
from torch import nn

from sb3_dqnplus.formats.files import require_known_format

MODEL_VERSION, BUFFER_VERSION, CHECKPOINT_VERSION = 7, 7, 4
MOVED_MODULES = {"sb3_dqnplus.running.masks": "sb3_dqnplus.vec_envs.masks"}
RETIRED_ATTRIBUTES = ("_annealed", "_n_collected", "_has_updated", "_rollout_so_far", "_steps_since_target_update")
REPLAY_SETTINGS = (
    "n_steps",
    "gamma",
    "reward_clip",
    "prioritized",
    "per_alpha",
    "per_beta",
    "per_eps",
    "greedy_fraction",
)
# What a model did before it had these settings.
BEFORE_FORMAT_5 = {
    "auto_scale": False,
    "layer_norm": False,
    "hidden_size": 64,
    "cut_returns": False,
    "exploration": "epsilon_greedy",
    "explore_until_reward": False,
    "lr_cooldown": 0.0,
    "replay_ratio": None,
}


def model_version(attributes: dict[str, Any]) -> int:
    require_known_format(version := attributes.get("format_version", 0), MODEL_VERSION)
    return version


def upgraded_model(attributes: dict[str, Any]) -> dict[str, Any]:
    """Any setting that is still missing takes the constructor's default."""
    version, attributes = model_version(attributes), dict(attributes)
    if version < 1:
        attributes |= _sampling_as_sb3_did(attributes) | {"dueling": False, "loss": "huber", "_tau_is_default": False}
        attributes["_annealed"] = min(1 - attributes.get("_current_progress_remaining", 1), 1.0)
    if version < 2:
        attributes |= {"_n_collected": attributes["num_timesteps"], "_has_updated": attributes["_n_updates"] > 0}
    if version < 3:
        attributes["_part_states"] = _part_states(attributes)
        attributes["exploration_schedule"] = None  # It was always derived from the other settings.
        if attributes.get("layer_norm") and _may_have_own_activations(attributes):
            attributes["layer_norm"] = "torch_activations"
    if version < 4 and (scaling := attributes.get("_saved_scaling")):
        attributes["_saved_scaling"] = scaling | {"norm_obs": True, "norm_reward": False}
    if version < 5:
        attributes = BEFORE_FORMAT_5 | {"_buffer_size_is_default": attributes.get("buffer_size") == 10**6} | attributes
    if version < 7:
        attributes |= {"predict_rewards": False, "recall_actions": False}
    return attributes | {"format_version": MODEL_VERSION}


def _sampling_as_sb3_did(attributes: dict[str, Any]) -> dict[str, Any]:
    """SB3's own buffers give way to ours. Its earliest models name none."""
    kwargs = dict(attributes.get("replay_buffer_kwargs") or {})
    if (attributes.get("replay_buffer_class") or ReplayBuffer).__module__ != ReplayBuffer.__module__:
        return {"replay_buffer_kwargs": kwargs, "n_steps": kwargs.get("n_steps", 1)}
    kwargs.pop("gamma", None)
    n_steps = kwargs.pop("n_steps", 1)
    return {"replay_buffer_class": None, "replay_buffer_kwargs": kwargs, "n_steps": n_steps, "prioritized": False}


def _part_states(attributes: dict[str, Any]) -> dict[str, Any]:
    n_collected, (n_steps, n_episodes) = attributes.get("_n_collected", 0), attributes.get("_rollout_so_far", (0, 0))
    annealing = {"share": attributes.get("_annealed", 0.0), "offset": max(n_collected - attributes["num_timesteps"], 0)}
    progress = {"epsilon": annealing, "beta": annealing, "n_collected": n_collected, "n_added_seen": n_collected}
    progress |= {"has_updated": attributes.get("_has_updated", False), "update_credit": 0.0}
    progress |= {"rollout_steps": n_steps, "rollout_episodes": n_episodes}
    return {"progress": progress, "steps_since_target_update": attributes.get("_steps_since_target_update", 0)}


def _may_have_own_activations(attributes: dict[str, Any]) -> bool:
    """LayerNorm used to go only before torch's activations, so such a network has fewer layers than a new one."""
    kwargs, known = attributes["policy_kwargs"], (nn.ReLU.__module__, "stable_baselines3.", "sb3_dqnplus.")
    classes = (attributes["policy_class"], kwargs.get("activation_fn"), kwargs.get("features_extractor_class"))
    return any(kind is not None and not kind.__module__.startswith(known) for kind in classes)


def upgraded_buffer(saved: dict[str, Any]) -> dict[str, Any]:
    require_known_format(version := saved["format_version"], BUFFER_VERSION)
    if version < 3:
        saved = _buffer_with_streams(saved)
    if version < 4:  # Arrays were not cut into chunks.
        for store in (*saved["state"]["stores"].values(), saved["state"]["illegal"]):
            if store and "arrays" in store:
                store["chunks"] = [(side, 0, values) for side, values in enumerate(store.pop("arrays"))]
    if version < 5:
        saved["settings"]["cut_returns"] = False
        sizes = np.sort(np.abs(saved["state"]["columns"]["rewards"]), axis=None)
        saved["state"]["largest_rewards"] = tuple([0.0, 0.0, 0.0, *sizes[-3:].tolist()][-3:])
    if version < 6:
        saved["settings"] |= {"sequence_length": None, "burn_in": 8}
        saved["state"]["sequences"] = None
    if version < 7:
        saved["state"]["best_episodes"] = None
    return saved


def _buffer_with_streams(saved: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 were the buffer's attributes, with every env's steps in lock-step rows."""
    attributes = {name: value for name, value in saved.items() if name != "format_version"}
    n_envs, n_added, dones = saved["n_envs"], saved["sampler"]["n_added"], saved["dones"].ravel()
    capacity, slots = saved["buffer_size"] * n_envs, np.arange(len(dones))
    newest = np.arange(max(n_added - n_envs, 0), n_added)
    links = (slots + n_envs) % capacity - slots
    links[newest % capacity] = 0
    cursors = {env: (number, None) for env, number in enumerate(newest.tolist()) if not dones[number % capacity]}
    columns = {name: attributes.pop(name) for name in ("actions", "rewards", "dones", "timeouts")}
    state = {
        "columns": {name: column.reshape(len(dones), *column.shape[2:] or [1]) for name, column in columns.items()},
        "stores": attributes.pop("_stores"),
        "illegal": attributes.pop("_illegal", None),
        "streams": {"n_added": n_added, "links": links, "cursors": cursors},
        "sampler": attributes.pop("sampler"),
        "rng": attributes.pop("rng"),
    }
    settings = {name: attributes.pop(name) for name in REPLAY_SETTINGS}
    return {"attributes": attributes | {"_chosen": set()}, "settings": settings, "state": state}


def upgraded_checkpoint(run: dict[str, Any]) -> dict[str, Any]:
    require_known_format(run["format_version"], CHECKPOINT_VERSION)
    if run["format_version"] < 2:
        attributes = run["attributes"]
        run = run | {"checkpoint_interval": attributes["checkpoint_interval"], "threads": attributes["_pinned_threads"]}
        run["rngs"] = {"rng": attributes["_rng"], "evaluation_rng": attributes["_play_rng"]}
    if run["format_version"] < 3:  # It knew nothing of callbacks or settings, and only where Monitor's logs had got to.
        marks = [(line, size, seconds) for each in run["envs"]["logs"] for seconds, line, size in each if line]
        run = run | {"id": None, "dicts": {}, "calls": None, "settings": None, "callbacks": None, "evaluations": None}
        run["logs"] = {"folder": None, "files": {}, "marks": marks, "tensorboard": None, "events": {}, "unwritten": {}}
    if run["format_version"] < 4:
        run = run | {"env_calls": []}
    return run


def upgraded_schedules(schedules: dict[str, Any]) -> dict[str, Any]:
    """Checkpoint format 1 did not say whether epsilon's schedule was the user's own."""
    if type(schedules.get("exploration_schedule")) in (LinearSchedule, ConstantSchedule):
        return {"lr_schedule": schedules["lr_schedule"], "_default_schedule": schedules["exploration_schedule"]}
    return schedules
