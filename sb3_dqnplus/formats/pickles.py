"""Opens pickles without ever running the bytecode of another Python, which would crash this one.

cloudpickle stores the functions and classes of a user's script as bytecode. Under another Python, each is looked up by
its name in the script that is running now.
"""

import io
import pickle
import sys
import types
from contextlib import suppress
from functools import reduce
from typing import IO, Any, NamedTuple, NoReturn, override

import cloudpickle

from sb3_dqnplus.formats.files import CannotLoadError
from sb3_dqnplus.formats.migrations import MOVED_MODULES

THIS_PYTHON = "{}.{}".format(*sys.version_info)


class MissingCodeError(CannotLoadError):
    pass


class MissingCode:
    """Stands in for a function that the running script lacks. All is well until it is called."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise MissingCodeError(self.message)


class Portable:
    """Pickles as `value`, through cloudpickle and with a note of which Python that was."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @override
    def __reduce__(self) -> tuple:
        return loads, (cloudpickle.dumps(self._value), THIS_PYTHON)


def is_unimportable(value: Any) -> bool:
    """Whether it is a class or function that pickle could not find by its name, such as a lambda."""
    is_code = isinstance(value, type | types.FunctionType) and value.__module__ != "builtins"
    return is_code and _named(value.__module__, value.__qualname__) is not value


class _Pickler(pickle.Pickler):
    @override
    def reducer_override(self, value: Any) -> Any:
        return Portable(value).__reduce__() if is_unimportable(value) else NotImplemented


class _Unpickler(pickle.Unpickler):
    @override
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(MOVED_MODULES.get(module, module), name)


class _SavedCode(NamedTuple):
    name: str
    free_names: tuple[str, ...]


def _saved_code(*arguments: Any) -> _SavedCode:
    """In every Python, a code object's last string argument is its name, and the closure's names are last but one."""
    return _SavedCode([each for each in arguments if isinstance(each, str)][-1], arguments[-2])


def _named(module: str | None, name: str) -> Any:
    return reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module or "__main__")
    )


def _inner_function(module: str | None, code: _SavedCode) -> types.FunctionType | None:
    """A closure, such as a schedule made by another function, from that function's code as it is now."""
    outer_name, *inner_names = code.name.split(".<locals>.")
    if not inner_names or not isinstance(outer := _named(module, outer_name), types.FunctionType):
        return None
    found = outer.__code__
    for name in inner_names:
        matches = [each for each in found.co_consts if isinstance(each, types.CodeType) and each.co_name == name]
        if len(matches) != 1:
            return None
        found = matches[0]
    if found.co_freevars != code.free_names:
        return None
    return types.FunctionType(found, outer.__globals__, closure=tuple(types.CellType() for _ in code.free_names))


class _OtherPythonUnpickler(_Unpickler):
    """Takes the place of cloudpickle's helpers that build functions and classes."""

    def __init__(self, file: IO[bytes], python: str | None, attribute: str | None) -> None:
        super().__init__(file)
        self._python, self._attribute = python, attribute
        self._closures: list[Any] = []

    @override
    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("cloudpickle"):
            return super().find_class(module, name)
        replacements = {
            "_builtin_type": self._builtin_type,
            "_make_function": self._function,
            "_function_setstate": self._fill_closure,
            "_make_skeleton_class": lambda _, name, __, kwargs, *___: self._class(kwargs.get("__module__"), name),
            "_make_skeleton_enum": lambda _, __, name, ___, module, *____: self._class(module, name),
            "_class_setstate": lambda *_: None,
        }
        return replacements.get(name) or super().find_class(module, name)

    def _builtin_type(self, name: str) -> Any:
        replacements = {"CodeType": _saved_code, "FunctionType": self._function, "LambdaType": self._function}
        return replacements.get(name) or getattr(types, name)

    def _function(self, code: _SavedCode, global_names: dict[str, Any], *_: Any) -> Any:
        if closure := _inner_function(module := global_names.get("__name__"), code):
            self._closures.append(closure)
            return closure
        found = _named(module, code.name)
        return found if callable(found) else MissingCode(self._lack_of(code.name))

    def _fill_closure(self, function: Any, state: tuple[dict, dict]) -> None:
        if any(function is closure for closure in self._closures):
            slots = state[1]
            function.__defaults__, function.__kwdefaults__ = slots["__defaults__"], slots["__kwdefaults__"]
            for cell, saved in zip(function.__closure__ or (), slots["__closure__"] or (), strict=True):
                with suppress(ValueError):  # It was empty.
                    cell.cell_contents = saved.cell_contents

    def _class(self, module: str | None, name: str) -> type:
        if not isinstance(found := _named(module, name), type):
            raise MissingCodeError(self._lack_of(name))
        return found

    def _lack_of(self, name: str) -> str:
        other_way = f", or pass `custom_objects={{{self._attribute!r}: ...}}`" if self._attribute else ""
        return (
            f"`{name}` was saved as the bytecode of {f'Python {self._python}' if self._python else 'an older Python'}, "
            f"which Python {THIS_PYTHON} cannot run. Define it under that name before loading{other_way}."
        )


def dump(value: Any, file: Any) -> None:
    """A plain pickle, which can also hold a class that was defined inside a function."""
    _Pickler(file, protocol=5).dump(value)


def load(file: IO[bytes]) -> Any:
    """For a plain pickle, whose only bytecode is `Portable`."""
    return _Unpickler(file).load()


def loads(data: bytes, python: str | None, attribute: str | None = None) -> Any:
    """For what cloudpickle wrote under `python`. Saved buffers refer to this function by its name.

    :param attribute: The key under which `custom_objects` could replace it.
    """
    file = io.BytesIO(data)
    return load(file) if python == THIS_PYTHON else _OtherPythonUnpickler(file, python, attribute).load()
