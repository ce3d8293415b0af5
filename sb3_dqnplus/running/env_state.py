"""Captures running envs, wrappers and all, and puts that state into envs that were built the same way."""

import inspect
import io
import pickle
import time
import types
from functools import partial
from typing import Any

import cloudpickle
import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecMonitor

from sb3_dqnplus import generators
from sb3_dqnplus.running import reach

# Their objects pickle whole. Those of other packages may be mere handles on a simulator, a process or a socket.
PLAIN_PACKAGES = frozenset(
    {"builtins", "collections", "array", "random", "enum", "functools", "dataclasses", "types", "typing", "logging"}
    | {"datetime", "decimal", "fractions", "pathlib", "numpy", "pandas"}
    | {"gymnasium", "stable_baselines3", "sb3_dqnplus"}
)
# The new envs keep their own: these say how they were built, drawn and logged.
KEPT_NAMES = frozenset({"render_mode", "metadata", "spec", "_cached_spec", "class_attributes", "results_writer"})
CODE = (types.FunctionType, types.MethodType, types.ModuleType, partial, type, reach.EndingKeeper)


class NotCaptured(str):
    """Stands in for a state, and says why there is none."""


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _layers(env: Any) -> list[Any]:
    """A vector env's wrappers; or an env, and every env that it holds."""
    if isinstance(env, VecEnv):
        return [env, *_layers(env.venv)] if isinstance(env, VecEnvWrapper) else []
    layers = [env]
    for layer in layers:
        layers += [held for held in vars(layer).values() if isinstance(held, gym.Env) and held not in layers]
    return layers


def _is_state(name: str, value: Any) -> bool:
    is_art = _package(value[0] if isinstance(value, list) and value else value) == "pygame"
    return not (name in KEPT_NAMES or is_art or isinstance(value, (*CODE, gym.Env, VecEnv)))


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, layers: list[Any]) -> None:
        super().__init__(file)
        self._places = {id(layer): place for place, layer in enumerate(layers)}
        self._packages = PLAIN_PACKAGES | set(map(_package, layers))

    def persistent_id(self, value: Any) -> int | None:
        return self._places.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        is_plain = _package(value) in self._packages and not isinstance(value, gym.utils.EzPickle)
        if not (is_plain or inspect.isclass(value) or inspect.isroutine(value)):
            raise TypeError(f"it holds a {type(value).__module__}.{type(value).__name__}")
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, layers: list[Any]) -> None:
        super().__init__(file)
        self._layers = layers

    def persistent_load(self, place: int) -> Any:
        return self._layers[place]


def _names(env: Any) -> list[str]:
    return [type(layer).__name__ for layer in _layers(env)]


def _capture_layers(env: Any) -> bytes | NotCaptured:
    layers, file = _layers(env), io.BytesIO()
    states = [{name: value for name, value in vars(layer).items() if _is_state(name, value)} for layer in layers]
    for state in states:
        if type(state.get("ale")).__name__ == "ALEInterface":
            state["_emulator"] = state.pop("ale").cloneState(include_rng=True)
    try:
        # An env in a process of its own may draw from that process's global generators.
        _Pickler(file, layers).dump((states, generators.global_states()))
    except Exception as error:  # Pickling runs the env's own code.
        return NotCaptured(f"{type(layers[-1]).__name__} cannot be captured, as {error}")
    return file.getvalue()


def _restore_layers(env: Any, saved: bytes) -> None:
    layers = _layers(env)
    states, global_states = _Unpickler(io.BytesIO(saved), layers).load()
    for layer, state in zip(layers, states, strict=True):
        if "_emulator" in state:
            layer.ale.restoreState(state.pop("_emulator"))
        vars(layer).update(state)
    generators.set_global_states(global_states)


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
    return [function(envs), *reach.visit_all(envs, function)]


def _give_each(envs: VecEnv, function: Any, values: list[Any]) -> None:
    function(envs, values[0])
    for index, value in enumerate(values[1:] if reach.can_reach(envs) else ()):
        reach.visit(envs, index, function, value)


def capture(envs: VecEnv) -> dict[str, Any]:
    states = _for_each(envs, _capture_layers) if reach.can_reach(envs) else []
    reasons = [str(state) for state in states if isinstance(state, NotCaptured)]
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
            _give_each(envs, _restore_layers, captured["states"])
        else:
            then, now = (" > ".join(chain[0] + chain[-1]) for chain in (captured["names"], names))
            reason = f"The envs are now {now}, but were {then}"
    _give_each(envs, _rewind_logs, captured["logs"])
    return reason
