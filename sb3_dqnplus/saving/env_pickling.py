"""Pickles the attributes of an env's layers, to be given to the layers of another env that was built the same way."""

import gc
import inspect
import io
import pickle
import sys
import types
from functools import reduce
from typing import Any, override

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

# Their objects pickle whole. Those of other packages may be mere handles on a simulator, a process or a socket.
PLAIN_PACKAGES = frozenset(
    {"builtins", "collections", "array", "random", "enum", "functools", "dataclasses", "types", "typing", "logging"}
    | {"datetime", "decimal", "fractions", "pathlib", "numpy", "pandas"}
    | {"gymnasium", "stable_baselines3", "sb3_dqnplus"}
)
# The new envs keep their own: these say how they were built, drawn and logged.
KEPT_NAMES = frozenset(
    {"render_mode", "metadata", "spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
    | {"class_attributes", "results_writer"}
)
UNCHANGING = (int, float, str, bytes, tuple, type, types.NoneType, types.FunctionType, gym.Space, gym.Env)


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _is_unimportable(value: Any) -> bool:
    """Whether it is a class or function that pickle could not find by its name, such as a lambda."""
    if not isinstance(value, type | types.FunctionType):
        return False
    names = value.__qualname__.split(".")
    found: Any = reduce(lambda owner, name: getattr(owner, name, None), names, sys.modules.get(value.__module__))
    return found is not value and value.__module__ != "builtins"


def _is_state(name: str, value: Any) -> bool:
    is_art = _package(value[0] if isinstance(value, list) and value else value) == "pygame"
    is_part = isinstance(value, types.ModuleType | VecEnv) or _is_unimportable(value)
    return not (name in KEPT_NAMES or is_art or is_part)


def _held_by(function: types.FunctionType) -> list[Any]:
    return [*(cell.cell_contents for cell in function.__closure__ or ()), *(function.__defaults__ or ())]


def _states(layers: list[Any]) -> list[dict[str, Any]]:
    states = [{name: value for name, value in vars(layer).items() if _is_state(name, value)} for layer in layers]
    replaced = {id(value) for state in states for value in state.values() if not isinstance(value, UNCHANGING)}
    for layer, state in zip(layers, states, strict=True):
        # A closure stays the new env's own, which is right only if it holds what the old one did.
        for name, function in vars(layer).items():
            if isinstance(function, types.FunctionType) and _is_unimportable(function):
                if replaced.intersection(map(id, _held_by(function))):
                    raise TypeError(f"its `{name}` is a closure over its state")
                numbers = [
                    held for held in _held_by(function) if isinstance(held, int | float | np.generic | np.ndarray)
                ]
                state.setdefault("_closures", {})[name] = [np.asarray(each).tobytes() for each in numbers]
        if type(state.get("ale")).__name__ == "ALEInterface":
            state["_emulator"] = state.pop("ale").cloneState(include_rng=True)
    return states


class _Pickler(pickle.Pickler):
    """Refers to layers by their place, and to code by its name: a copy of a class would not equal the env's own."""

    def __init__(self, file: io.BytesIO, layers: list[Any]) -> None:
        super().__init__(file, protocol=5)
        self._places = {id(layer): place for place, layer in enumerate(layers)}
        self._packages = PLAIN_PACKAGES | set(map(_package, layers))
        self.code: dict[str, Any] = {}

    @override
    def persistent_id(self, value: Any) -> int | str | None:
        if not _is_unimportable(value):
            return self._places.get(id(value))
        if self.code.setdefault(name := f"{value.__module__}.{value.__qualname__}", value) is not value:
            raise TypeError(f"it holds two things named {name}")
        return name

    @override
    def reducer_override(self, value: Any) -> Any:
        is_plain = _package(value) in self._packages and not isinstance(value, gym.utils.EzPickle)
        if not (is_plain or inspect.isclass(value) or inspect.isroutine(value)):
            raise TypeError(f"it holds a {type(value).__module__}.{type(value).__name__}")
        if (
            type(value) is np.ndarray
            and type(base := value.base) is np.ndarray
            and base.flags.forc
            and not value.dtype.hasobject
        ):
            # Pickle would make a copy, and writes to the view would no longer reach its base.
            return np.ndarray, (value.shape, value.dtype, base, value.ctypes.data - base.ctypes.data, value.strides)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, layers: list[Any]) -> None:
        super().__init__(file)
        self._layers = layers
        (survey := _Pickler(io.BytesIO(), layers)).dump(_states(layers))
        self._code = survey.code

    @override
    def persistent_load(self, key: int | str) -> Any:
        if isinstance(key, int):
            return self._layers[key]
        if key not in self._code:  # The new env may not have made an object of this class yet.
            classes = (each for each in gc.get_objects() if issubclass(type(each), type))
            found = [each for each in classes if f"{each.__module__}.{each.__qualname__}" == key]
            if len(found) != 1:
                raise LookupError(f"it has no {key}")
            self._code[key] = found[0]
        return self._code[key]


def dumps(layers: list[Any]) -> bytes:
    """Raises an error for an env that holds more than plain data."""
    _Pickler(file := io.BytesIO(), layers).dump(_states(layers))
    return file.getvalue()


def load_into(layers: list[Any], saved: bytes) -> None:
    states = _Unpickler(io.BytesIO(saved), layers).load()
    for state, live in zip(states, _states(layers), strict=True):
        if state.pop("_closures", None) != live.get("_closures"):
            raise ValueError("the numbers in its closures differ")
    for layer, state in zip(layers, states, strict=True):
        if "_emulator" in state:
            layer.ale.restoreState(state.pop("_emulator"))
        vars(layer).update(state)
