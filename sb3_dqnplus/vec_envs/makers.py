"""Envs that are given as an id or a function, and so can be built again in another process."""

import pickle
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper


class Maker(CloudpickleWrapper):
    """A user's function, which can then be pickled with its model even if it is a lambda."""

    def __call__(self) -> Any:
        return self.var()

    def __deepcopy__(self, memo: dict) -> Maker:
        return self


def built(env: Any, verbose: int = 0) -> tuple[Any, Callable[[], Any] | None]:
    """The env that an `env` argument stands for, and a function that makes more, if it gave a way to."""
    if isinstance(env, str):
        return maybe_make_env(env, verbose), partial(maybe_make_env, env, 0)
    if not (isinstance(env, type) or (callable(env) and not hasattr(env, "step"))):
        return env, None
    if not hasattr(made := env(), "step"):
        raise ValueError(f"The function given as `env` must return an env or a vector env, not {made!r}.")
    return made, Maker(env)


def portable(make: Callable[[], Any]) -> Callable[[], Any]:
    """`make`, for a process that has not run the user's script, and so lacks the ids that it registered."""
    try:
        pickled = cloudpickle.dumps(make)
    except Exception as error:  # Pickling runs the user's code.
        raise ValueError(
            f"The function given as `env` cannot be sent to the actors ({error}). It must build the env and all its "
            "connections itself, and not hold any that are open."
        ) from error
    specs = {}
    for env_id, spec in gym.registry.items():
        with suppress(Exception):  # Most are of envs that this run will never use.
            specs[env_id] = cloudpickle.dumps(_with_code_from_script(spec))
    return partial(_make_with_ids, pickled, specs)


def _with_code_from_script(spec: EnvSpec) -> EnvSpec:
    is_in_script = isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:")
    return replace(spec, entry_point=load_env_creator(str(spec.entry_point))) if is_in_script else spec  # type: ignore[arg-type]


def _make_with_ids(pickled: bytes, specs: dict[str, bytes]) -> Any:
    warnings.filterwarnings("ignore", ".*Overriding environment")  # A package registers its ids again when imported.
    make = pickle.loads(pickled)
    for env_id, spec in specs.items():
        with suppress(Exception):
            gym.registry[env_id] = pickle.loads(spec)
    return make()
