"""What DQNPlus does about each argument that is left out, given the others. docs/results.md has the evidence."""

import inspect
import math
from types import MappingProxyType
from typing import Any

from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor

from sb3_dqnplus.config import LearnerConfig, NetworkConfig, ReplayConfig, TrainingConfig, clean
from sb3_dqnplus.networks.policies import ALIASES, DQNPlusPolicy, MlpLstmPolicy, suits_nature_cnn
from sb3_dqnplus.replay import adapter
from sb3_dqnplus.replay.buffer import ReplayBufferPlus
from sb3_dqnplus.spaces.actions import n_joint_actions
from sb3_dqnplus.spaces.observations import image_keys, split_space

# `DQNPlus("MlpPolicy", env, **PLAIN_DQN)` is the algorithm of SB3's `DQN("MlpPolicy", env)`.
PLAIN_DQN = MappingProxyType(
    {"double_q": False, "dueling": False, "n_steps": 1, "prioritized": False, "target_update_interval": 10_000}
    | {"auto_scale": False, "layer_norm": False, "hidden_size": 64, "loss": "huber"}
    | {"learning_rate": 1e-4, "batch_size": 32, "train_freq": 4}
    | {"exploration": "epsilon_greedy", "exploration_fraction": 0.1, "exploration_final_eps": 0.05}
)

FOR_VECTORS = {"learning_rate": 2e-3, "batch_size": 128, "replay_ratio": 1 / 4}
FOR_IMAGES = {"learning_rate": 5e-4, "batch_size": 128, "replay_ratio": 1 / 16}
# Neighbouring steps are alike, so an LSTM gets batches this many times as large, and as many times fewer.
SEQUENCE_LENGTH, LARGER_FOR_SEQUENCES = 32, 4
# Later rewards are noise to a memory that has yet to form, so its returns are short. With branches they are one step,
# as some part explores in almost every step.
N_STEPS_WITH_MEMORY = 2
# Up to this many joint actions are each given an output.
MOST_WITHOUT_BRANCHES = 128
# Without LayerNorm, a network needs this share of the rate.
RATE_WITHOUT_LAYER_NORM = 0.5
GAMMA_WARMUP = 0.6
TAU_PER_UPDATE = 0.04
EPSILON_SETTINGS = ("exploration_fraction", "exploration_initial_eps", "exploration_final_eps", "exploration_steps")
PACE = ("replay_ratio", "train_freq", "gradient_steps")
OF_PRIORITIES = ("per_alpha", "per_beta", "per_eps")

# An argument of SB3's must mean what it means there, so giving one turns off what we would add to it.
OVERRULED: dict[str, dict[str, Any]] = {
    "learning_rate": {"lr_cooldown": 0.0},
    "train_freq": {"replay_ratio": None},
    "gradient_steps": {"replay_ratio": None},
    "n_steps": {"cut_returns": False},
    **{name: {"explore_until_reward": False} for name in (*EPSILON_SETTINGS, "exploration_schedule")},
}


def overruled_by(given: dict[str, Any]) -> dict[str, Any]:
    """The settings that those `given` turn off, unless they are given too."""
    return {
        name: off
        for cause, effects in OVERRULED.items()
        for name, off in effects.items()
        if given.get(cause) is not None and given.get(name) is None
    }


def require_one_pace(given: dict[str, Any]) -> None:
    if given.get("replay_ratio") is not None and given.get("gradient_steps") is not None:
        raise ValueError("Pass `replay_ratio` or `gradient_steps`, not both: each sets the number of updates.")


def outdated_by(given: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """What must change among a `saved` model's attributes for those `given` to mean what they do to the constructor."""
    require_one_pace(given)
    changes: dict[str, Any] = {}
    if given.keys() & PACE and saved.get("replay_ratio"):
        changes |= dict.fromkeys(PACE)
    if given.keys() & PACE and saved.get("_tau_is_default") and saved["tau"] < 1:
        changes |= {"tau": None, "target_update_interval": None}
    if given.keys() & OF_PRIORITIES and not saved.get("prioritized"):
        changes["prioritized"] = None
    if not adapter.is_ours(given.get("replay_buffer_class") or ReplayBufferPlus):
        changes["cut_returns"] = False
    if "buffer_size" in given:
        changes["_buffer_size_is_default"] = given["buffer_size"] is None
    return {name: value for name, value in (changes | overruled_by(given)).items() if name not in given}


def tau_for(replay_ratio: float | None) -> float:
    """For each env step, so that the target network lags by the same number of updates at any ratio."""
    return 1 - (1 - TAU_PER_UPDATE) ** replay_ratio if replay_ratio else LearnerConfig.tau


def for_model(given: dict[str, Any]) -> dict[str, Any]:
    """A value for the settings among a model's attributes that may be None there."""

    def chosen(name: str) -> Any:
        return clean(name, defaults[name] if given[name] is None else given[name])

    extractor, is_ours = _extractor(given), _builds_our_network(given["policy_class"])
    is_stock = is_ours and extractor in {policy.default_extractor for policy in ALIASES.values()}
    buffer_class, is_noisy = given["replay_buffer_class"], clean("noisy", given["noisy"])
    given = given | {"n_steps": given["replay_buffer_kwargs"].get("n_steps")} if given["n_steps"] is None else given
    tunes_priorities = any(given[name] is not None for name in OF_PRIORITIES)
    action_space, has_memory = given["action_space"], issubclass(given["policy_class"], MlpLstmPolicy)
    is_large = bool(action_space.shape) and n_joint_actions(action_space) > MOST_WITHOUT_BRANCHES
    is_branching = is_large if given["branching"] is None else clean("branching", given["branching"])
    has_branches = is_branching and math.prod(action_space.shape) > 1
    n_steps = 1 if has_branches else N_STEPS_WITH_MEMORY if has_memory else ReplayConfig.n_steps
    defaults: dict[str, Any] = {
        **_pace(_sees_images(extractor, given["observation_space"]), has_memory),
        "branching": is_large,
        "predict_rewards": is_ours and (has_branches or has_memory),
        "recall_actions": is_ours and has_memory,
        "auto_scale": is_ours,
        "layer_norm": is_stock,
        "hidden_size": 128 if is_stock else NetworkConfig.hidden_size,
        "buffer_size": TrainingConfig.buffer_size,
        "lr_cooldown": 1.0,
        "n_steps": given["n_steps"] or (n_steps if adapter.is_ours(buffer_class) else 1),
        "cut_returns": adapter.is_ours(buffer_class),
        "prioritized": adapter.has_priorities(buffer_class) and (tunes_priorities or not adapter.is_ours(buffer_class)),
        **{name: getattr(ReplayConfig, name) for name in OF_PRIORITIES},
        "explore_until_reward": not is_noisy,
        "exploration_fraction": TrainingConfig.exploration_fraction,
        "exploration_initial_eps": 0.0 if is_noisy else TrainingConfig.exploration_initial_eps,
        "exploration_final_eps": 0.0 if is_noisy else TrainingConfig.exploration_final_eps,
        "target_update_interval": LearnerConfig.target_update_interval,
        "train_freq": TrainingConfig.train_freq,
        "gradient_steps": TrainingConfig.gradient_steps,
    } | overruled_by(given)
    if not chosen("layer_norm"):
        defaults["learning_rate"] *= RATE_WITHOUT_LAYER_NORM
    if ratio := chosen("replay_ratio"):
        updates_per_step = ratio * given["n_envs"]
        defaults["train_freq"] = max(round(1 / updates_per_step), 1)
        defaults["gradient_steps"] = max(round(updates_per_step * chosen("train_freq").frequency), 1)
    return defaults | {"tau": tau_for(ratio) if given["target_update_interval"] is None else 1.0}


def _pace(sees_images: bool, has_memory: bool) -> dict[str, Any]:
    pace: dict[str, Any] = dict(FOR_IMAGES if sees_images else FOR_VECTORS)
    if has_memory:
        pace["batch_size"] *= LARGER_FOR_SEQUENCES
        pace["replay_ratio"] /= LARGER_FOR_SEQUENCES
        pace["sequence_length"] = SEQUENCE_LENGTH
    return pace


def _extractor(given: dict[str, Any]) -> Any:
    policy_class, space = given["policy_class"], given["observation_space"]
    default = policy_class.extractor_for(space) if issubclass(policy_class, DQNPlusPolicy) else None
    return given["policy_kwargs"].get("features_extractor_class", default)


def _sees_images(extractor: Any, space: Any) -> bool:
    """A grid that is flattened is a vector like any other."""
    if extractor is CombinedExtractor:
        return any(map(suits_nature_cnn, split_space(space).values()))
    return extractor is not FlattenExtractor and bool(image_keys(space))


def _builds_our_network(policy_class: Any) -> bool:
    """A network that the user builds gets nothing that they have not asked for."""
    if not issubclass(policy_class, DQNPlusPolicy):
        return False
    arguments = inspect.signature(policy_class).parameters.values()
    is_inherited = all(getattr(policy_class, name) is getattr(DQNPlusPolicy, name) for name in ("make_q_net", "_build"))
    passes_on = any(each.kind is each.VAR_KEYWORD for each in arguments)
    return is_inherited and passes_on and not any(each.name in vars(NetworkConfig()) for each in arguments)
