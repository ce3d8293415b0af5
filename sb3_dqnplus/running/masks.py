"""Action masks, as sb3-contrib defines them: an env's `action_masks()` says which actions are legal now."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_dqnplus.arguments import checked_masks, clean
from sb3_dqnplus.running import reach


def _gives_masks(env: gym.Env) -> bool:
    return env.has_wrapper_attr("action_masks") and callable(env.get_wrapper_attr("action_masks"))


def has_masks(envs: VecEnv) -> bool:
    if reach.can_reach(envs):
        return reach.visit(envs, 0, _gives_masks)
    return envs.has_attr("action_masks") and callable(envs.get_attr("action_masks")[0])


def current(envs: VecEnv) -> np.ndarray:
    return checked_masks(envs.env_method("action_masks"), (envs.num_envs, int(envs.action_space.n)), "env")  # type: ignore[attr-defined]


def after_step(masks: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
    """The masks where each step ended. Where an env was reset, its current `masks` belong to the next episode."""
    masks = masks.copy()
    for env in np.flatnonzero(dones):
        if reach.FINAL_MASKS in infos[env]:
            masks[env] = checked_masks(infos[env][reach.FINAL_MASKS], masks.shape[1:], f"env {env} at its time limit")
        elif infos[env].get("TimeLimit.truncated"):
            raise ValueError(
                f"Env {env} hit a time limit, and its last action masks are lost. Use DummyVecEnv or SubprocVecEnv, "
                f"or put them in `info[{reach.FINAL_MASKS!r}]`."
            )
    return masks


class _ArrayWithMasks(np.ndarray):
    action_masks: np.ndarray | None = None


class _DictWithMasks(dict):
    action_masks: np.ndarray | None = None


def attached(observations: Any, masks: np.ndarray) -> VecEnvObs:
    """The same observations, in which `predict` will find `masks`."""
    carrier = _DictWithMasks(observations) if isinstance(observations, dict) else observations.view(_ArrayWithMasks)
    carrier.action_masks = masks
    return carrier


class VecCarryMasks(VecEnvWrapper):
    """Attaches the masks to the observations, for callers of `predict` that know nothing of masks."""

    def reset(self) -> VecEnvObs:
        return attached(self.venv.reset(), current(self.venv))

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        return attached(observations, current(self.venv)), rewards, dones, infos


def carrying_masks(envs: VecEnv, use_masking: Any) -> VecEnv:
    is_needed = clean("use_masking", use_masking) and not isinstance(envs, VecCarryMasks) and has_masks(envs)
    return VecCarryMasks(envs) if is_needed else envs
