"""Rules that read a value as people type it in Python, YAML or a shell, or say what is wrong with it."""

import math
import os
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np


class Rule(NamedTuple):
    """`read` returns the clean value, or raises ValueError, TypeError or KeyError if the value is not `allowed`."""

    allowed: str
    read: Callable[[Any], Any]

    def __or__(self, other: Rule) -> Rule:
        def read(value: Any) -> Any:
            try:
                return self.read(value)
            except ValueError, TypeError, KeyError:
                return other.read(value)

        return Rule(f"{self.allowed}, or {other.allowed}", read)


def number(allowed: str, accepts: Callable[[float], bool], kind: type = float) -> Rule:
    def read(value: Any) -> Any:
        if isinstance(value, bool) or not accepts(float(value)):
            raise ValueError
        return kind(float(value))

    return Rule(allowed, read)


def count(least: int) -> Rule:
    return number(f"a whole number of at least {least}", lambda value: value >= least and value.is_integer(), int)


def words(allowed: str, meanings: Mapping[str, Any]) -> Rule:
    return Rule(allowed, lambda value: meanings[str(value).strip().lower()])


def choice(*names: str) -> Rule:
    return words(" or ".join(map(repr, names)), {name: name for name in names})


def switch(allowed: str, on: Any, off: Any) -> Rule:
    return words(
        allowed, dict.fromkeys(("true", "on", "yes", "1"), on) | dict.fromkeys(("false", "off", "no", "0"), off)
    )


def code(allowed: str, accepts: Callable[[Any], bool] = callable) -> Rule:
    """A user's class or function, or its dotted path, which is how a YAML recipe names it."""

    def read(value: Any) -> Any:
        if isinstance(value, str) and {".", ":"} & set(value):
            value = pkgutil.resolve_name(value.strip())
        if not accepts(value):
            raise TypeError
        return value

    return Rule(f"{allowed} or its dotted path", read)


def _read_range(value: Any) -> tuple[float, float]:
    low, high = map(float, value.strip("()[] ").split(",") if isinstance(value, str) else value)
    if not -math.inf < low < high < math.inf:
        raise ValueError
    return low, high


def _read_path(value: Any) -> str:
    if not os.fspath(value):
        raise ValueError
    return os.path.expanduser(value)


SWITCH = switch("True or False", True, False)
FRACTION = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
POSITIVE = number("a number above 0", lambda value: value > 0)
NON_NEGATIVE = number("a finite number of at least 0", lambda value: 0 <= value < math.inf)
FINITE_POSITIVE = number("a finite number above 0", lambda value: 0 < value < math.inf)
RANGE = Rule("two finite numbers, the lower first", _read_range)
FOLDER = Rule("the path of a folder", _read_path)
NONE = words("None", {"none": None})


def clean(name: str, value: Any, rule: Rule) -> Any:
    """Return `value` in the form that the code expects, or raise a ValueError that says what `name` allows."""
    try:
        return rule.read(value)
    except ValueError, TypeError, KeyError:
        raise ValueError(f"`{name.lstrip('_')}` must be {rule.allowed}, not {value!r}.") from None
    except (ImportError, AttributeError) as error:
        raise ValueError(f"`{name}` names {value!r}, which cannot be imported: {error}") from error


def require_finite(values: np.ndarray, source: str) -> None:
    """Raise a ValueError that names `source` if any of `values` is NaN or infinite."""
    if values.dtype.kind == "f" and 0 in np.isfinite(values).tobytes():  # Three times as fast as `all`.
        row = np.argwhere(~np.isfinite(values))[0, 0]
        raise ValueError(f"{source} {row} is not finite: {values[row]}")


def require_instance[T](name: str, built: Any, base: type[T]) -> T:
    """Return what was `built` from the argument `name`, if it is of the kind that the argument must give."""
    if not isinstance(built, base):
        raise ValueError(f"`{name}` must derive from sb3_dqnplus.{base.__name__}, and {type(built).__name__} does not.")
    return built
