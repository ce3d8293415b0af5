"""An env for evaluating, whose observations bring their masks and whose episodes end."""

import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_dqnplus.vec_envs import masks, visits
from sb3_dqnplus.vec_envs.stand_in import StandIn

# Half an hour of an Atari game, which is the emulator's own limit.
LEAST_STEP_LIMIT = 27_000


def _has_time_limit(env: gym.Env) -> bool:
    return env.has_wrapper_attr("_max_episode_steps") or env.has_wrapper_attr("ale")


def step_limit(model: Any) -> int:
    """Where a greedy policy counts as stuck. Long episodes in training show that the task has long ones."""
    lengths = [episode.get("l", 0) for episode in model.ep_info_buffer or ()]
    return max(LEAST_STEP_LIMIT, 2 * int(max(lengths, default=model.num_timesteps // model.n_envs)))


class EvaluationEnv(StandIn):
    """Stands in for `envs`, since SB3 wants them wrapped exactly as the training envs are.

    :param before_step: May raise, to give up an evaluation.
    """

    def __init__(self, envs: VecEnv, model: Any, before_step: Callable[[], None] = lambda: None) -> None:
        super().__init__(
            envs,
            _model=model,
            _before_step=before_step,
            _with_masks=model.use_masking and masks.has_masks(envs),
            _is_limited=visits.can_visit(envs) and visits.visit(envs, 0, _has_time_limit),
            _lengths=np.zeros(envs.num_envs, int),
            _scores=np.zeros(envs.num_envs),
        )

    def _observed(self, observations: VecEnvObs) -> VecEnvObs:
        return masks.attached(observations, masks.current(self._env)) if self._with_masks else observations

    def reset(self) -> VecEnvObs:
        self._lengths[:] = self._scores[:] = 0
        return self._observed(self._env.reset())

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        self._before_step()
        observations, rewards, dones, infos = self._env.step(actions)
        if not self._is_limited:
            self._lengths[:] = np.where(dones, 0, self._lengths + 1)
            self._scores[:] = np.where(dones, 0, self._scores + rewards)
            if (longest := self._lengths.max()) >= LEAST_STEP_LIMIT and longest >= step_limit(self._model):
                return self._cut(self._lengths == longest, rewards, dones, list(infos))
        return self._observed(observations), rewards, dones, infos

    def _cut(self, is_stuck: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: list) -> VecEnvStepReturn:
        """A vector env resets only as a whole, so its other open episodes start again, uncounted."""
        length = int(self._lengths.max())
        warnings.warn(f"An evaluation episode was cut at {length:,} steps. Give the env a TimeLimit.", stacklevel=1)
        for index in np.flatnonzero(is_stuck).tolist():
            is_monitored = self._env.env_is_wrapped(Monitor, index)[0]
            score = sum(self._env.get_attr("rewards", index)[0]) if is_monitored else self._scores[index]
            infos[index] = infos[index] | {"episode": {"r": score, "l": length}, "TimeLimit.truncated": True}
        rewards = np.where(is_stuck | dones, rewards, rewards - self._scores)
        return self.reset(), rewards, dones | is_stuck, infos
