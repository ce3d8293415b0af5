"""Reaches the envs inside SB3's vector envs, which hide how an episode ended by resetting at once."""

import sys
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

FINAL_MASKS = "terminal_action_masks"


def can_reach(envs: VecEnv) -> bool:
    return isinstance(envs.unwrapped, DummyVecEnv | SubprocVecEnv)


def visit(envs: VecEnv, index: int, function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(env, *args)`, run in the process where env `index` lives."""
    base = envs.unwrapped
    if isinstance(base, DummyVecEnv):
        return function(base.envs[index], *args)
    base.set_attr("_dqnplus_visit", _visit_from_worker, index)
    return base.env_method("_dqnplus_visit", function, args, indices=index)[0]


def visit_all(envs: VecEnv, function: Callable[..., Any], *args: Any) -> list[Any]:
    """The result for each env, or none if they cannot be reached."""
    return [visit(envs, index, function, *args) for index in range(envs.num_envs if can_reach(envs) else 0)]


def _visit_from_worker(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    # SB3's worker has no command that passes its env to a function, but it is our caller, and holds the env.
    return function(sys._getframe(1).f_locals["env"], *args)


class EndingKeeper:
    """An env's `step`, which copies an episode's last observation and masks before a reset overwrites them."""

    def __init__(self, step: Callable[[Any], Any], action_masks: Callable[[], Any] | None) -> None:
        self.step, self.action_masks = step, action_masks

    def __call__(self, action: Any) -> Any:
        result = self.step(action)
        if not (result[2] or result[3]):
            return result
        observation, reward, terminated, truncated, info = result
        if self.action_masks and not terminated:
            info = info | {FINAL_MASKS: deepcopy(self.action_masks())}
        return deepcopy(observation), reward, terminated, truncated, info


def keep_endings(env: gym.Env, with_masks: bool) -> None:
    step = env.step.step if isinstance(env.step, EndingKeeper) else env.step
    env.step = EndingKeeper(step, env.get_wrapper_attr("action_masks") if with_masks else None)  # type: ignore[method-assign]
