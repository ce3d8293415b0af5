"""Views any mutable object as named slots, each of which can be read, and written in place."""

import pickle
import random
import types
from collections import Counter, OrderedDict, defaultdict, deque
from enum import Enum
from functools import partial
from typing import Any, NamedTuple, override

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from lz4 import block as lz4
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

# A longer container is data, which is saved whole or not at all.
MOST_ITEMS = 64
# The new envs keep their own: these say how they were built, drawn and logged.
KEPT_NAMES = ("render_mode", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "class_attributes")
KEPT_BY_MONITORS = ("results_writer", "t_start")
PYGAME_MEDIA = frozenset({"Surface", "Window", "Clock", "Font", "Sound", "Channel"})
DICTS = (dict, defaultdict, OrderedDict, Counter)
SEQUENCES = (list, deque, bytearray)


class Key(Enum):
    """The slots that have no name of their own."""

    CONTENTS = "contents"
    KEYS = "keys"
    STATE = "state"
    OPAQUE = "value"  # The object itself, where we cannot see inside it. It cannot be written in place.


class Moving(NamedTuple):
    """A slot that always counts as changed. `read` runs only when it is saved."""

    read: Any


class Media(NamedTuple):
    """Stands for what each env has of its own, such as a font or a canvas. A canvas is given the saved `pixels`."""

    pixels: bytes | None = None


class _Values:
    """Pickles as a copy of `array`, even where the array itself would be pickled as a reference."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    @override
    def __reduce__(self) -> Any:
        return self._array.__reduce_ex__(5)


def package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def offers_state(node: Any) -> bool:
    return all(callable(getattr(type(node), name, None)) for name in ("get_state", "set_state"))


def _is_record(node: Any) -> bool:
    """Whether its attributes are all that it holds."""
    kind = type(node)
    if isinstance(node, gym.Env | VecEnv | types.SimpleNamespace):
        return True
    hooks = ("__reduce_ex__", "__reduce__", "__getstate__")
    return (
        (hasattr(node, "__dict__") or hasattr(node, "__slots__"))
        and all(getattr(kind, hook) is getattr(object, hook) for hook in hooks)
        and not isinstance(node, dict | list | set | tuple)
    )


def _attributes(node: Any) -> dict[str, Any]:
    """Of a record, less those that the new env keeps."""
    state = object.__getstate__(node)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    kept = KEPT_NAMES * isinstance(node, gym.Env | VecEnv) + KEPT_BY_MONITORS * isinstance(node, Monitor | VecMonitor)
    values = (in_dict or {}) | (in_slots or {})
    return {name: value for name, value in values.items() if name not in kept and not isinstance(value, EnvSpec)}


def _is_media(value: Any) -> bool:
    if isinstance(value, list | tuple | dict) and value:
        return all(map(_is_media, value.values() if isinstance(value, dict) else value))
    return package(value) == "pygame" and type(value).__name__ in PYGAME_MEDIA


def _is_surface(value: Any) -> bool:
    return package(value) == "pygame" and type(value).__name__ == "Surface"


def _state_among(values: dict[Any, Any]) -> dict[Any, Any]:
    state = {}
    for name, value in values.items():
        if _is_surface(value):  # A game may keep its state on its canvas.
            state[name] = Moving(lambda surface=value: Media(lz4.compress(surface.get_buffer().raw)))
        elif _is_media(value) or isinstance(value, types.ModuleType | VecEnv):
            state[name] = Moving(Media)
        else:
            state[name] = value
    return state


def _cells(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def read(node: Any) -> dict[Any, Any]:
    match node:
        case gym.Env() | VecEnv() if offers_state(node):
            own = {name: vars(node)[name] for name in ("_np_random", "env") if name in vars(node)}
            return own | {Key.STATE: Moving(lambda: pickle.dumps(node.get_state()))}  # type: ignore[union-attr]
        case gym.wrappers.PassiveEnvChecker():  # Its notes of what it has checked must agree with each other.
            notes = [name for name in vars(node) if name.startswith(("checked_", "_previous"))]
            return {"env": node.env} | {name: Moving(partial(getattr, node, name)) for name in notes}
        case np.random.Generator():
            return {Key.STATE: Moving(lambda: node.bit_generator.state)}
        case np.random.RandomState():
            return {Key.STATE: Moving(lambda: node.get_state(legacy=False))}
        case random.Random():
            return {Key.STATE: Moving(node.getstate)}
        case np.memmap(mode="r"):
            return {}
        case np.ndarray() if type(node) is np.ndarray:
            return {Key.CONTENTS: _Values(node)}
        case types.FunctionType():
            held = {name: cell.cell_contents for name, cell in _cells(node).items()}
            return _state_among(held) | {Key.CONTENTS: node.__defaults__}
        case dict() if type(node) in DICTS:
            if len(node) > MOST_ITEMS or not all(isinstance(key, str | int) for key in node):
                return {Key.CONTENTS: dict(node)}
            return _state_among(node) | {Key.KEYS: list(node)}
        case _ if type(node) in SEQUENCES:
            return {Key.CONTENTS: list(node)}
        case _ if type(node) is set:
            return {Key.CONTENTS: set(node)}
        case _ if type(node).__name__ == "ALEInterface":
            return {Key.STATE: Moving(lambda: pickle.dumps(node.cloneState(include_rng=True)))}
        case gym.Space():  # Whether it has been seeded or printed yet depends on how its model was made.
            bounds = {name: value for name, value in vars(node).items() if not name.endswith("_repr")}
            return bounds | {"_np_random": Moving(lambda: node._np_random)}
        case _ if _is_record(node):
            return _state_among(_attributes(node))
    return {Key.OPAQUE: node}


def write(node: Any, key: Any, value: Any) -> None:
    if key is Key.STATE:
        _write_state(node, value)
    elif key is Key.CONTENTS:
        _write_contents(node, value)
    elif key is Key.KEYS:
        _write_contents(node, {name: node[name] for name in value if name in node})
    elif isinstance(value, Media):
        own = node.get(key) if isinstance(node, dict) else getattr(node, key, None)
        if value.pixels and _is_surface(own):  # Otherwise the env makes it when it first renders.
            canvas, pixels = own.get_buffer(), lz4.decompress(value.pixels)  # type: ignore[union-attr]
            if canvas.length == len(pixels):
                canvas.write(pixels)
    elif isinstance(node, types.FunctionType):
        _cells(node)[key].cell_contents = value
    elif isinstance(node, dict):
        node[key] = value
    elif isinstance(getattr(type(node), key, None), types.MemberDescriptorType):
        object.__setattr__(node, key, value)
    else:
        vars(node)[key] = value


def _write_state(node: Any, state: Any) -> None:
    match node:
        case np.random.Generator():
            node.bit_generator.state = state
        case np.random.RandomState():
            node.set_state(state)
        case random.Random():
            node.setstate(state)
        case gym.Env() | VecEnv():
            node.set_state(pickle.loads(state))  # type: ignore[union-attr]
        case _:
            node.restoreState(pickle.loads(state))


def _write_contents(node: Any, contents: Any) -> None:
    match node:
        case np.ndarray():
            if (node.shape, node.dtype) != (contents.shape, contents.dtype):
                raise ValueError(f"an array of {contents.dtype} {contents.shape} is now {node.dtype} {node.shape}")
            node[...] = contents
        case types.FunctionType():
            node.__defaults__ = contents
        case dict() | set():
            node.clear()
            node.update(contents)
        case _:
            node.clear()
            node.extend(contents)
