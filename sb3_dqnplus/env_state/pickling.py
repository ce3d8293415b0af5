"""Pickles plain data alone, and refers by name to what the new envs will have of their own."""

import datetime
import gc
import inspect
import io
import logging
import numbers
import pickle
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import PurePath
from typing import Any, override

import gymnasium as gym
import numpy as np
from xxhash import xxh3_64

from sb3_dqnplus.env_state.slots import Moving, package
from sb3_dqnplus.formats.pickles import is_unimportable

# Their objects pickle whole. Those of other packages may be mere handles on a simulator, a process or a socket.
PLAIN_PACKAGES = frozenset(
    {"builtins", "collections", "array", "random", "enum", "functools", "dataclasses", "types", "typing", "logging"}
    | {"datetime", "decimal", "fractions", "pathlib", "pickle", "numpy", "pandas", "pygame"}
    | {"gymnasium", "stable_baselines3", "sb3_contrib", "sb3_dqnplus"}
)
IMMUTABLE = (
    *(numbers.Number, np.generic, np.dtype, str, bytes, range, slice, frozenset, Enum, PurePath, types.NoneType),
    *(datetime.date, datetime.time, datetime.timedelta, type, logging.Logger, Moving),
)
LARGEST_HIDDEN_BASE = 2**20

type Path = tuple[Any, ...]


@dataclass
class Known:
    """What need not be pickled."""

    packages: frozenset[str]
    paths: dict[int, Path] = field(default_factory=dict)  # By the id of each object that the envs were built with.
    code: dict[str, Any] = field(default_factory=dict)  # Classes and functions that pickle could not find by name.


class _Pickler(pickle.Pickler):
    """:param whole: An object to pickle by value, though it has a path."""

    def __init__(self, file: Any, known: Known, whole: Any = None) -> None:
        super().__init__(file, protocol=5)
        self._known, self._whole = known, whole
        self.referred: list[Path] = []

    @override
    def persistent_id(self, value: Any) -> Any:
        if (path := self._known.paths.get(id(value))) and value is not self._whole:
            self.referred.append(path)
            return repr(path)
        if not is_unimportable(value):
            return None
        name = f"{value.__module__}.{value.__qualname__}"  # A copy of a class would not equal the env's own.
        if isinstance(value, types.FunctionType) and (value.__closure__ or value.__defaults__):
            raise TypeError(f"it has made the closure {name} since it was built")
        if self._known.code.setdefault(name, value) is not value:
            raise TypeError(f"it holds two things named {name}")
        return name

    @override
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        is_plain = package(value) in self._known.packages and not isinstance(value, gym.utils.EzPickle)
        # pygame would pickle a subclass of its Rect or Vector without the attributes.
        is_cut = (
            getattr(kind.__reduce__, "__objclass__", object).__module__.startswith("pygame") and kind.__dictoffset__
        )
        if not ((is_plain and not is_cut) or inspect.isclass(value) or inspect.isroutine(value)):
            raise TypeError(f"it holds a {kind.__module__}.{kind.__name__}")
        base = value.base if kind is np.ndarray else None
        if type(base) is np.ndarray and base.flags.forc and not value.dtype.hasobject and self._keeps_joined(base):
            # Pickle would make a copy, and writes to the view would no longer reach its base.
            return np.ndarray, (value.shape, value.dtype, base, value.ctypes.data - base.ctypes.data, value.strides)
        return NotImplemented

    def _keeps_joined(self, base: np.ndarray) -> bool:
        return id(base) in self._known.paths


class _StatePickler(_Pickler):
    def __init__(self, file: Any, known: Known, held_arrays: set[int]) -> None:
        super().__init__(file, known)
        self._held_arrays = held_arrays

    @override
    def _keeps_joined(self, base: np.ndarray) -> bool:
        """A row of a table must not bring the whole table with it."""
        return super()._keeps_joined(base) or id(base) in self._held_arrays or base.nbytes <= LARGEST_HIDDEN_BASE


class Digest(_Pickler):
    """Hashes the pickle of `value`, and notes its size and what it holds."""

    def __init__(self, value: Any, known: Known, is_whole: bool = False) -> None:
        self._hash, self.size = xxh3_64(), 0
        self.members: dict[int, Any] = {}  # Its mutable objects that have no path, by id, in the order met.
        self.is_ordered = True  # Whether that order is the same in every process.
        super().__init__(types.SimpleNamespace(write=self._take), known, value if is_whole else None)
        self.dump(value)
        self.clear_memo()
        self.value = self._hash.intdigest()

    def _take(self, data: Any) -> None:
        raw = pickle.PickleBuffer(data).raw()
        self._hash.update(raw)
        self.size += len(raw)

    @override
    def persistent_id(self, value: Any) -> Any:
        if type(value) in (float, int, str):
            return None
        if (reference := super().persistent_id(value)) is not None:
            return reference
        if not (isinstance(value, (*IMMUTABLE, tuple)) or inspect.isroutine(value)):
            self.members[id(value)] = value
        if isinstance(value, set | frozenset):
            items = [Digest(item, self._known) for item in value]
            self.is_ordered &= not any(item.members for item in items)
            self.referred += [path for item in items for path in item.referred]
            return sorted(item.value for item in items)
        return None


def dumps(value: Any, known: Known, held_arrays: set[int]) -> bytes:
    _StatePickler(file := io.BytesIO(), known, held_arrays).dump(value)
    return file.getvalue()


def loads(data: bytes, find: Callable[[Any], Any], code: dict[str, Any]) -> Any:
    """:param find: Gives the object that a reference stands for, or None if it stands for code."""

    class Unpickler(pickle.Unpickler):
        @override
        def persistent_load(self, key: Any) -> Any:
            if (found := find(key)) is not None:
                return found
            if key not in code:  # The new env may not have made an object of this class yet.
                classes = (each for each in gc.get_objects() if issubclass(type(each), type))
                matches = [each for each in classes if f"{each.__module__}.{each.__qualname__}" == key]
                if len(matches) != 1:
                    raise LookupError(f"it has no {key}")
                code[key] = matches[0]
            return code[key]

    return Unpickler(io.BytesIO(data)).load()
