"""The files in docs/data: one row for each seed of each contender on each task."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import portalocker

DOCS = Path(__file__).parents[2] / "docs"
DATA = DOCS / "data"
SEEDS = (1, 2, 3, 4, 5)
N_CURVE_POINTS = 20


def read(name: str) -> pd.DataFrame:
    return pd.read_csv(DATA / f"{name}.csv", dtype={"task": str})


def curves(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.curve.str.split(expand=True).astype(float)


def markdown(rows: Iterable[Iterable[str]]) -> str:
    """A table, whose first row is its header."""
    header, *lines = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([header, "|---" * (header.count("|") - 1) + "|\n", *lines])


def record(name: str, task: str, contender: str, seed: int, **figures: Any) -> None:
    """Add a row, in place of any earlier one for the same run. Several processes may do so at once."""
    key = {"task": task, "contender": contender, "seed": seed}
    print(*(f"{column} {value}" for column, value in (key | figures).items() if column != "curve"), sep=", ")
    DATA.mkdir(parents=True, exist_ok=True)
    with portalocker.Lock(DATA / f"{name}.csv", "a+", newline="") as file:
        earlier = [read(name)] if file.seek(0, os.SEEK_END) else []
        rows = pd.concat([*earlier, pd.DataFrame([key | figures])]).drop_duplicates(list(key), keep="last")
        file.truncate(0)
        rows.sort_values(list(key)).to_csv(file, index=False, lineterminator="\n")
        file.flush()  # The lock is released before the file is closed.
