"""docs/data/performance.csv, which holds every round of `python -m benchmarks`, and the tables made from it."""

from collections.abc import Iterator
from statistics import median

import pandas as pd

from benchmarks.results import data

type Rounds = dict[tuple[str, str], list[float]]

FILE = data.DATA / "performance.csv"
KEY = ["table", "row", "contender"]
SPEED = "Steps a second"
UNITS = dict.fromkeys(("training", "rainbow", "sharing", "tricks", "vector_envs", "gpu", "gpu_tricks"), SPEED) | {
    **dict.fromkeys(("spaces_speed", "slow_simulator", "atari_cores"), SPEED),
    "intake": "Transitions for each second of the learner's processor time",
    "growth": "Cost",
    "command": "Seconds",
    "checkpoint": "Seconds",
    "calls": "µs a call",
    "gpu_calls": "µs a call",
    "samplers": "µs for a draw and an update",
    "wrappers": "µs a step",
    "memory": "Bytes a transition",
    "wraps": "MB for 100,000 transitions",
}


def record(table: str, rounds: Rounds) -> str:
    """Put `rounds` in place of the earlier figures of the same rows, and return them as Markdown."""
    new = pd.DataFrame(
        [(table, *key, " ".join(f"{value:.5g}" for value in values)) for key, values in rounds.items()],
        columns=[*KEY, "rounds"],
    )
    earlier = pd.read_csv(FILE, dtype=str) if FILE.exists() else new[:0]
    # A row keeps its place, but not the figures of a contender that was left out: they are no longer side by side.
    is_replaced = (earlier.table == table) & earlier.row.isin(new.row)
    place = is_replaced.argmax() if is_replaced.any() else len(earlier)
    merged = pd.concat([earlier[:place], new, earlier[place:][~is_replaced[place:]]])
    merged.to_csv(FILE, index=False, lineterminator="\n")
    return data.markdown(_cells(table, new))


def rows(table: str) -> Iterator[list[str]]:
    return _cells(table, pd.read_csv(FILE, dtype=str).query("table == @table"))


def _cells(table: str, figures: pd.DataFrame) -> Iterator[list[str]]:
    """Each median, half the range of its rounds, and how much better it is than the first in its row."""
    contenders = list(figures.contender.unique())
    yield [UNITS[table], *contenders]
    for row, group in figures.groupby("row", sort=False):
        cells, baseline = dict.fromkeys(contenders, ""), None
        for contender, rounds in zip(group.contender, group.rounds, strict=True):
            values = [float(value) for value in rounds.split()]
            middle = median(values)
            cells[contender] = f"{middle:,.0f}" if middle >= 100 else f"{middle:.3g}"
            if len(values) > 1:
                cells[contender] += f" ±{(max(values) - min(values)) / 2 / middle:.0%}"
            if baseline and table != "intake":
                ratio = middle / baseline if UNITS[table] == SPEED else baseline / middle
                cells[contender] += f" ({ratio:.{2 if ratio < 2 else 1 if ratio < 20 else 0}f}x)"
            baseline = baseline or middle
        yield [str(row), *cells.values()]
