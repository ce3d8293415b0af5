"""Captures running envs, wrappers and all, and puts that state into envs that were built the same way."""

import io
import time
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecMonitor

from sb3_dqnplus import generators
from sb3_dqnplus.saving import env_pickling
from sb3_dqnplus.vec_envs import visits


def _layers(env: Any) -> list[Any]:
    """A vector env's wrappers; or an env, and every env that it holds."""
    if isinstance(env, VecEnv):
        is_wrapper = isinstance(env, VecEnvWrapper) and isinstance(env.venv, VecEnv)
        return [env, *_layers(env.venv)] if is_wrapper else []  # type: ignore[attr-defined]
    layers = [env]
    for layer in layers:
        for held in vars(layer).values():
            if isinstance(held, gym.Env) and id(held) not in map(id, layers):
                layers.append(held)
    return layers


def _names(env: Any) -> list[str]:
    # Importing rl-zoo3 swaps gymnasium's TimeLimit for a PatchedTimeLimit with the same state.
    return [type(layer).__name__.removeprefix("Patched") for layer in _layers(env)]


def _capture_layers(env: Any) -> tuple[bytes, dict] | str:
    """The state, or the reason why there is none. An env may draw from its process's global generators."""
    try:
        return env_pickling.dumps(_layers(env)), generators.global_states()
    except Exception as error:  # Pickling runs the env's own code.
        return f"{type(env.unwrapped).__name__} cannot be captured, as {error}"


def _restore_layers(env: Any, saved: tuple[bytes, dict]) -> str | None:
    try:
        env_pickling.load_into(_layers(env), saved[0])
    except Exception as error:  # The env's code may have changed since.
        return f"{type(env.unwrapped).__name__} cannot be restored, as {error}"
    generators.set_global_states(saved[1])
    return None


def _monitors(env: Any) -> list[Any]:
    return [layer for layer in _layers(env) if isinstance(layer, Monitor | VecMonitor)]


def _log_mark(monitor: Any) -> tuple[bytes, int]:
    """A log's first line, which identifies it by its starting time, and its size."""
    if monitor.results_writer is None:
        return b"", 0
    with open(monitor.results_writer.file_handler.name, "rb") as log:
        return log.readline(), log.seek(0, io.SEEK_END)


def _capture_logs(env: Any) -> list[tuple[float, bytes, int]]:
    return [(time.time() - monitor.t_start, *_log_mark(monitor)) for monitor in _monitors(env)]


def _rewind_logs(env: Any, marks: list[tuple[float, bytes, int]]) -> None:
    """Drop the episodes logged since the checkpoint, which will be played again, and the time spent stopped."""
    for monitor, (seconds, first_line, size) in zip(_monitors(env), marks, strict=False):
        monitor.t_start = time.time() - seconds
        first_line_now, size_now = _log_mark(monitor)
        if first_line_now == first_line and size_now > size:
            monitor.results_writer.file_handler.truncate(size)
            monitor.results_writer.file_handler.seek(size)


def _for_each(envs: VecEnv, function: Any) -> list[Any]:
    """The result for the vector env's wrappers, then for each env."""
    return [function(envs), *visits.visit_all(envs, function)]


def _give_each(envs: VecEnv, function: Any, values: list[Any]) -> list[Any]:
    own = values[1:] if visits.can_visit(envs) else ()
    return [function(envs, values[0]), *(visits.visit(envs, index, function, value) for index, value in enumerate(own))]


def capture(envs: VecEnv) -> dict[str, Any]:
    states = _for_each(envs, _capture_layers) if visits.can_visit(envs) else []
    reasons = [state for state in states if isinstance(state, str)]
    if not states:
        reasons.append(f"{type(envs.unwrapped).__name__} cannot be captured")
    return {
        "names": _for_each(envs, _names),
        "states": None if reasons else states,
        "reason": reasons[0] if reasons else None,
        "logs": _for_each(envs, _capture_logs),
    }


def restore(envs: VecEnv, captured: dict[str, Any]) -> str | None:
    """Return None if the envs are as they were, or else the reason why they must be reset."""
    reason = captured["reason"]
    if not reason:
        envs.reset()  # Some envs build parts of themselves only now.
        if (names := _for_each(envs, _names)) == captured["names"]:
            reason = next(filter(None, _give_each(envs, _restore_layers, captured["states"])), None)
        else:
            then, now = (" > ".join(chain[0] + chain[-1]) for chain in (captured["names"], names))
            reason = f"The envs are now {now}, but were {then}"
    _give_each(envs, _rewind_logs, captured["logs"])
    return reason
