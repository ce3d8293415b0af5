"""Runs a function on an env inside one of SB3's vector envs, in the process where that env lives."""

import gc
from collections.abc import Callable
from functools import cache
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

VISITOR = "_dqnplus_visitor"


def can_visit(envs: VecEnv) -> bool:
    return isinstance(envs.unwrapped, DummyVecEnv | SubprocVecEnv)


def visit[T](envs: VecEnv, index: int, function: Callable[..., T], *args: Any) -> T:
    """Return `function(env, *args)` for env `index`."""
    base = envs.unwrapped
    if isinstance(base, DummyVecEnv):
        return function(base.envs[index], *args)
    # SB3's worker calls only its env's attributes, so the env holds this one for the length of the call.
    base.set_attr(VISITOR, _visit_in_worker, index)
    return base.env_method(VISITOR, function, args, indices=index)[0]


def visit_all[T](envs: VecEnv, function: Callable[..., T], *args: Any) -> list[T]:
    """The result for each env, or none if they cannot be visited."""
    return [visit(envs, index, function, *args) for index in range(envs.num_envs if can_visit(envs) else 0)]


@cache
def _env_of_this_worker() -> gym.Env:
    """The worker does not pass its env to what it calls, but no other object holds the visitor."""
    return next(each for each in gc.get_objects() if issubclass(type(each), gym.Env) and VISITOR in vars(each))


def _visit_in_worker(function: Callable[..., Any], args: tuple) -> Any:
    delattr(env := _env_of_this_worker(), VISITOR)
    return function(env, *args)
