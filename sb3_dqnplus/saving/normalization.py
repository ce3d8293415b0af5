"""Keeps a model and the statistics of its `VecNormalize` together, whatever env it is given later."""

from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqnplus.spaces.observations import join, split

if TYPE_CHECKING:
    from sb3_dqnplus.dqn_plus import DQNPlus

STATISTICS = ("obs_rms", "ret_rms")
SETTINGS = ("norm_obs", "norm_reward", "norm_obs_keys", "clip_obs", "clip_reward", "epsilon")

type Scaling = dict[str, Any]


def scaling_of(normalizer: VecNormalize) -> Scaling:
    return {name: value for name, value in vars(normalizer).items() if name in (*STATISTICS, *SETTINGS)}


def scaler_of(scaling: Scaling) -> VecNormalize:
    """It has no env, and can only scale."""
    scaler = object.__new__(VecNormalize)
    vars(scaler).update(scaling)
    return scaler


def is_finite(normalizer: VecNormalize) -> bool:
    moments = [each for name in STATISTICS for each in split(vars(normalizer).get(name, {})).values()]
    return all(np.isfinite(each.mean).all() and np.isfinite(each.var).all() for each in moments)


def is_in_env(model: DQNPlus) -> bool:
    """Whether the env does the scaling. It cannot if it leaves raw the observations that the model knows scaled."""
    normalizer, saved = model._vec_normalize_env, model._saved_scaling
    return normalizer is not None and (normalizer.norm_obs or not (saved and saved["norm_obs"]))


def latest(model: DQNPlus) -> Scaling | None:
    if not is_in_env(model):
        return model._saved_scaling
    # An env that is only for evaluating leaves rewards alone, though the model has learned them scaled.
    return scaling_of(model._vec_normalize_env) | {"norm_reward": model._learns_scaled_rewards}  # type: ignore[arg-type]


def own_scaler(model: DQNPlus) -> VecNormalize | None:
    """The saved statistics, if the model has an env that does not apply any. They no longer move."""
    if not model._saved_scaling or model.env is None or is_in_env(model):
        return None
    return scaler_of(model._saved_scaling)


def hand_over(model: DQNPlus) -> None:
    """Give the saved statistics to a `VecNormalize` that has none of its own yet."""
    normalizer, saved = model._vec_normalize_env, model._saved_scaling
    if normalizer is not None and saved and normalizer.ret_rms.count < 1:
        vars(normalizer).update({name: deepcopy(saved[name]) for name in STATISTICS if name in saved})


def network_input(model: DQNPlus, observation: Any) -> Any:
    """A model takes observations as its env gives them. Without an env it takes them scaled, as in SB3."""
    saved = model._saved_scaling
    if not (saved and saved["norm_obs"]) or is_in_env(model):
        return observation
    parts = {key: np.asarray(part) for key, part in split(observation).items()}
    if scaler := own_scaler(model):
        return scaler.normalize_obs(join(parts))
    if any(np.abs(parts.get(key, 0)).max() > 1.001 * saved["clip_obs"] for key in split(saved["obs_rms"])):
        raise ValueError(
            f"This model learned under VecNormalize, which gives nothing beyond {saved['clip_obs']:g}, so this "
            "observation is raw. Load the model with `env=` your raw env, and it will scale observations itself."
        )
    return observation
