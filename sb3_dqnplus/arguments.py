"""What each argument may be, and how to read it as people type it in Python, YAML or a shell."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np


class Rule(NamedTuple):
    """`read` returns the clean value, or raises ValueError, TypeError or KeyError if the value is not `allowed`."""

    allowed: str
    read: Callable[[Any], Any]

    def __or__(self, other: "Rule") -> "Rule":
        def read(value: Any) -> Any:
            try:
                return self.read(value)
            except (ValueError, TypeError, KeyError):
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


def _read_schedule(value: Any) -> Any:
    if not callable(value):
        raise TypeError
    return value


def _read_train_freq(value: Any) -> tuple[int, str]:
    frequency, unit = value if isinstance(value, tuple | list) else (value, "step")
    return count(1).read(frequency), choice("step", "episode").read(getattr(unit, "value", unit))


def _read_range(value: Any) -> tuple[float, float]:
    low, high = map(float, value.strip("()[] ").split(",") if isinstance(value, str) else value)
    if not -math.inf < low < high < math.inf:
        raise ValueError
    return low, high


def _read_path(value: Any) -> str:
    if not os.fspath(value):
        raise ValueError
    return os.path.expanduser(value)


_ON, _OFF = ("true", "on", "yes", "1"), ("false", "off", "no", "0")
SWITCH = words("True or False", dict.fromkeys(_ON, True) | dict.fromkeys(_OFF, False))
FRACTION = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
POSITIVE = number("a number above 0", lambda value: value > 0)
NON_NEGATIVE = number("a finite number of at least 0", lambda value: 0 <= value < math.inf)
FINITE_POSITIVE = number("a finite number above 0", lambda value: 0 < value < math.inf)
NONE = words("None", {"none": None})

RULES = {
    "learning_rate": NON_NEGATIVE | Rule("a schedule", _read_schedule),
    "buffer_size": count(1),
    "learning_starts": count(0),
    "batch_size": count(1),
    "tau": number("a number above 0 and at most 1", lambda value: 0 < value <= 1),
    "gamma": FRACTION,
    "train_freq": Rule("a whole number of at least 1, alone or paired with 'step' or 'episode'", _read_train_freq),
    "gradient_steps": count(-1),
    "optimize_memory_usage": SWITCH,
    "n_steps": count(1),
    "target_update_interval": count(1),
    "exploration_fraction": NON_NEGATIVE,
    "exploration_initial_eps": FRACTION,
    "exploration_final_eps": FRACTION,
    "max_grad_norm": POSITIVE,
    "double_q": SWITCH,
    "dueling": SWITCH,
    "prioritized": SWITCH | choice("proportional", "rank", "greedy"),
    "per_alpha": NON_NEGATIVE,
    "per_beta": FRACTION,
    "per_eps": NON_NEGATIVE,
    "greedy_fraction": FRACTION,
    "loss": choice("huber", "mse"),
    "reward_clip": POSITIVE | words("True or None", dict.fromkeys(_ON, 1.0) | dict.fromkeys((*_OFF, "none"))),
    "head": choice("scalar", "categorical", "quantile", "implicit"),
    "n_atoms": count(1),
    "support": Rule("two finite numbers, the lower first", _read_range) | NONE,
    "noisy": SWITCH,
    "noisy_std": FINITE_POSITIVE,
    "layer_norm": SWITCH,
    "munchausen": SWITCH,
    "munchausen_alpha": FRACTION,
    "munchausen_temperature": FINITE_POSITIVE,
    "munchausen_clip": number("a finite number of at most 0", lambda value: -math.inf < value <= 0),
    "random_shift": count(0) | words("True or False", dict.fromkeys(_ON, 4) | dict.fromkeys(_OFF, 0)),
    "use_masking": SWITCH,
    "checkpoint_dir": NONE | Rule("the path of a folder", _read_path),
    "checkpoint_interval": count(1) | NONE,
    "seed": number("a whole number from 0 to 2**32 - 1", lambda value: 0 <= value < 2**32 and value % 1 == 0, int)
    | NONE,
    "_stats_window_size": count(0) | NONE,
    "compile": SWITCH,
    "n_threads": count(1) | NONE,
    "precision": choice("auto", "fp32", "bf16"),
}


def clean(name: str, value: Any, rule: Rule | None = None) -> Any:
    """Return `value` in the form that the code expects, or raise a ValueError that says what `name` allows."""
    rule = rule or RULES[name]
    try:
        return rule.read(value)
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"`{name.lstrip('_')}` must be {rule.allowed}, not {value!r}.") from None


def require_finite(values: np.ndarray, source: str) -> None:
    """Raise a ValueError that names `source` if any of `values` is NaN or infinite."""
    if values.dtype.kind == "f" and np.count_nonzero(np.isfinite(values)) < values.size:
        row = np.argwhere(~np.isfinite(values))[0, 0]
        raise ValueError(f"{source} {row} is not finite: {values[row]}")


def checked_masks(masks: Any, shape: tuple[int, ...], source: str) -> np.ndarray:
    """`masks` as booleans of `shape`, whose last axis is the actions."""
    masks = np.array(masks, bool)
    if masks.size != math.prod(shape) or masks.shape[-1:] not in (shape[-1:], (masks.size,)):
        raise ValueError(f"The action masks of {source} must have shape {shape}, not {masks.shape}.")
    masks = masks.reshape(shape)
    if not (has_legal := masks.any(axis=-1)).all():
        which = f" {has_legal.argmin()}" if has_legal.ndim else ""
        raise ValueError(f"No action is legal for {source}{which}. A state without one must terminate its episode.")
    return masks
