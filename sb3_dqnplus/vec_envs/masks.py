"""Action masks, as sb3-contrib defines them: an env's `action_masks()` says which actions are legal now."""

from typing import Any, override

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_dqnplus.config import clean
from sb3_dqnplus.spaces.actions import EnvActions
from sb3_dqnplus.spaces.observed_masks import MASK_KEY
from sb3_dqnplus.vec_envs import visits
from sb3_dqnplus.vec_envs.endings import FINAL_MASKS


class MasksFromInfo(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Gives `action_masks()` to an env that puts its masks in `info[key]`, as Taxi does."""

    def __init__(self, env: gym.Env, key: str = MASK_KEY) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, key=key)
        super().__init__(env)
        self._key, self._masks = key, None

    @override
    def reset(self, **kwargs: Any) -> Any:
        return self._noted(self.env.reset(**kwargs))

    @override
    def step(self, action: Any) -> Any:
        return self._noted(self.env.step(action))

    def _noted(self, result: tuple) -> tuple:
        self._masks = result[-1].get(self._key)
        return result

    def action_masks(self) -> Any:
        if self._masks is None:
            raise ValueError(
                f"The last `info` of {self.env} has no {self._key!r}. Both `reset` and `step` must give it."
            )
        return self._masks


def _gives_masks(env: gym.Env) -> bool:
    return callable(env.get_wrapper_attr("action_masks"))


def has_masks(envs: VecEnv) -> bool:
    if visits.can_visit(envs):  # A worker would die trying to send back the method itself.
        return envs.unwrapped.has_attr("action_masks") and visits.visit(envs, 0, _gives_masks)
    try:
        return callable(envs.get_attr("action_masks")[0])
    except AttributeError, NotImplementedError, TypeError:  # SB3's DQN also trains on vector envs that lack `get_attr`.
        return False


def current(envs: VecEnv, actions: EnvActions | None = None) -> np.ndarray:
    """:param actions: Those of `envs`, if they are at hand."""
    actions = actions or EnvActions(envs.action_space)
    return actions.checked_masks(envs.env_method("action_masks"), (envs.num_envs,), "env")


def after_step(actions: EnvActions, masks: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
    """The masks where each step ended. Where an env was reset, its current `masks` belong to the next episode."""
    masks = masks.copy()
    for env in np.flatnonzero(dones):
        if FINAL_MASKS in infos[env]:
            masks[env] = actions.checked_masks(infos[env][FINAL_MASKS], (), f"env {env} at its time limit")
        elif infos[env].get("TimeLimit.truncated"):
            raise ValueError(
                f"Env {env} hit a time limit, and its last action masks are lost. Use DummyVecEnv or SubprocVecEnv, "
                f"or put them in `info[{FINAL_MASKS!r}]`."
            )
    return masks


class _ArrayWithMasks(np.ndarray):
    action_masks: np.ndarray | None = None


class _DictWithMasks(dict):
    action_masks: np.ndarray | None = None


class _TupleWithMasks(tuple):
    action_masks: np.ndarray | None = None


def attached(observations: Any, masks: np.ndarray) -> VecEnvObs:
    """The same observations, in which `predict` will find `masks`. It is for callers that we cannot change."""
    if isinstance(observations, np.ndarray):
        carrier: Any = observations.view(_ArrayWithMasks)
    else:
        carrier = _DictWithMasks(observations) if isinstance(observations, dict) else _TupleWithMasks(observations)
    carrier.action_masks = masks
    return carrier


class VecCarryMasks(VecEnvWrapper):
    """Attaches the masks to the observations, for callers of `predict` that know nothing of masks."""

    @override
    def reset(self) -> VecEnvObs:
        return attached(self.venv.reset(), current(self.venv))

    @override
    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        return attached(observations, current(self.venv)), rewards, dones, infos


def carrying_masks(envs: VecEnv, use_masking: Any) -> VecEnv:
    is_needed = clean("use_masking", use_masking) and not isinstance(envs, VecCarryMasks) and has_masks(envs)
    return VecCarryMasks(envs) if is_needed else envs
