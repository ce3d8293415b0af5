"""Wrappers that give an env's observations the plain layout of `spaces/layouts.py`."""

from typing import Any, override

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_dqnplus.spaces.layouts import Layout


class PlainObservations(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Presents any observation as one Dict of arrays, which all of SB3 can take.

    `DQNPlus` adds this where it is needed. Add it yourself before SB3 sees a nested space, as in `make_vec_env`.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self._layout = Layout(env.observation_space)
        self.observation_space = self._layout.plain_space

    @override
    def observation(self, observation: Any) -> Any:
        return self._layout.to_plain(observation)


class VecPlainObservations(VecEnvWrapper):
    """The same, for envs that are in a vector env already."""

    def __init__(self, envs: VecEnv) -> None:
        if unwrap_vec_normalize(envs) is not None:
            raise ValueError(
                f"To use VecNormalize on {envs.observation_space}, wrap each env in sb3_dqnplus.PlainObservations "
                "first. Or leave VecNormalize out: the model scales observations by itself."
            )
        self._layout = Layout(envs.observation_space)
        super().__init__(envs, self._layout.plain_space)

    @override
    def reset(self) -> VecEnvObs:
        return self._layout.to_plain(self.venv.reset())

    @override
    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = self._layout.to_plain(info["terminal_observation"])
        return self._layout.to_plain(observations), rewards, dones, infos


def with_plain_observations(env: Any) -> Any:
    """An env or a vector env, wrapped only if it must be."""
    if not (isinstance(env.observation_space, gym.Space) and Layout(env.observation_space).is_needed):
        return env
    return VecPlainObservations(env) if isinstance(env, VecEnv) else PlainObservations(env)


def plain_inside(vec_env_class: Any) -> Any:
    """Builds vector envs of that class whose envs are wrapped where they must be."""

    def build(env_makers: list[Any], **kwargs: Any) -> VecEnv:
        return vec_env_class([lambda make=make: with_plain_observations(make()) for make in env_makers], **kwargs)

    return build
