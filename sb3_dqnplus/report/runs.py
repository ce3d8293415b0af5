"""Reads a run's logs, which may be half written."""

import io
import json
import os
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from sb3_dqnplus.report import training_log


@dataclass
class Run:
    """Runs of one `group` are drawn as one curve with their spread.

    :param episodes: In order of ending: `steps` and `seconds` so far, `score`, and `success` if it was logged.
    :param training: The rows of `TrainingLog`, or none.
    """

    name: str
    group: str
    episodes: pd.DataFrame
    training: pd.DataFrame


def _whole_lines(path: Path) -> io.BytesIO:
    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    return io.BytesIO(content[: content.rfind(b"\n") + 1])


def _table(path: Path, lines: io.BytesIO, columns: list[str]) -> pd.DataFrame:
    try:
        table = pd.read_csv(lines)
        return table.astype(dict.fromkeys(columns, float))
    except pd.errors.EmptyDataError:
        return pd.DataFrame(columns=columns, dtype=float)
    except (ValueError, KeyError) as error:
        raise ValueError(f"{path} is not a table of numbers with the columns {columns}: {error}") from error


def _episodes(path: Path) -> pd.DataFrame:
    lines = _whole_lines(path)
    try:
        start = json.loads(lines.readline()[1:] or '{"t_start": 0}')["t_start"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} lacks the first line of a Monitor log, which holds its starting time.") from error
    table = _table(path, lines, ["r", "l", "t"]).dropna(subset=["r", "l", "t"])
    return table.assign(start=start)


def read_run(folder: str | os.PathLike, group: str | None = None) -> Run:
    """Read the logs that SB3's `Monitor` and our `TrainingLog` wrote to `folder`."""
    path = Path(folder)
    if not (logs := sorted(path.glob("*monitor.csv"))):
        raise FileNotFoundError(f"{folder} has no monitor.csv, the log of episodes that SB3's Monitor writes.")
    if not (tables := [table for table in map(_episodes, logs) if len(table)]):
        raise ValueError(f"No episode has ended yet in {folder}: its monitor.csv has no rows.")
    table = pd.concat(tables, ignore_index=True)
    table["t"] += table["start"] - table["start"].min()
    table = table.sort_values("t", kind="stable", ignore_index=True)
    episodes = pd.DataFrame({"steps": table["l"].cumsum(), "seconds": table["t"], "score": table["r"]})
    if "is_success" in table:
        episodes["success"] = table["is_success"].astype(str).str.lower().isin(["true", "1", "1.0"])

    log = path / training_log.FILE_NAME
    training = _table(log, _whole_lines(log) if log.exists() else io.BytesIO(), list(training_log.COLUMNS))
    name = path.resolve().name
    return Run(name, group or name, episodes, training)
