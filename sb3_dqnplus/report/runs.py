"""Reads a run's logs, which may be half written."""

import io
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_dqnplus.runs import folder as names
from sb3_dqnplus.runs import training_log


@dataclass
class Run:
    """Runs of one `group` are drawn as their mean, with its interval.

    :param episodes: In order of ending: `steps` and `seconds` so far, `score`, and `success` if it was logged.
    :param training: The rows of `TrainingLog`, or none.
    :param evaluations: The `steps`, `seconds` and mean `score` of each, or none.
    """

    name: str
    group: str
    episodes: pd.DataFrame
    training: pd.DataFrame
    evaluations: pd.DataFrame

    def last(self, column: str) -> float:
        """The latest `steps` or `seconds` in any log."""
        return max(max(table[column], default=0) for table in (self.episodes, self.training, self.evaluations))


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


def _monitor_rows(path: Path) -> pd.DataFrame:
    lines = _whole_lines(path)
    try:
        start = json.loads(lines.readline()[1:] or '{"t_start": 0}')["t_start"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} lacks the first line of a Monitor log, which holds its starting time.") from error
    table = _table(path, lines, ["r", "l", "t"]).dropna(subset=["r", "l", "t"])
    return table.assign(start=start)


def _own_table(path: Path, columns: tuple[str, ...]) -> pd.DataFrame:
    return _table(path, _whole_lines(path) if path.exists() else io.BytesIO(), list(columns))


def _episodes(folder: Path) -> pd.DataFrame:
    """Ours count the agent's steps, where a Monitor may count frames."""
    if (folder / names.EPISODES).exists():
        episodes = _own_table(folder / names.EPISODES, training_log.EPISODE_COLUMNS)
        return episodes if episodes["success"].notna().any() else episodes.drop(columns="success")
    if not (logs := sorted(folder.glob("*monitor.csv"))):
        raise FileNotFoundError(f"{folder} has no log of episodes: neither {names.EPISODES} nor a monitor.csv.")
    tables = list(map(_monitor_rows, logs))
    table = pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)
    table["t"] += table["start"] - table["start"].min()
    table = table.sort_values("t", kind="stable", ignore_index=True)
    episodes = pd.DataFrame({"steps": table["l"].cumsum(), "seconds": table["t"], "score": table["r"]})
    if "is_success" in table:
        episodes["success"] = table["is_success"].astype(str).str.lower().isin(["true", "1", "1.0"])
    return episodes


def _evaluations(folder: Path) -> pd.DataFrame:
    if not (folder / names.EVALUATIONS).exists():
        # There may be no such file, or half of one, and then NumPy may raise anything.
        with suppress(Exception), np.load(folder / "evaluations.npz") as file:
            return pd.DataFrame({"steps": file["timesteps"], "score": file["results"].mean(axis=1)})
    return _own_table(folder / names.EVALUATIONS, training_log.EVALUATION_COLUMNS)


def read_run(folder: str | os.PathLike, group: str | None = None) -> Run:
    """Read the logs that our `TrainingLog`, or else SB3's `Monitor` and `EvalCallback`, wrote to `folder`."""
    path = Path(folder)
    episodes, evaluations = _episodes(path), _evaluations(path)
    training = _own_table(path / names.TRAINING, training_log.COLUMNS)
    clock = pd.concat([table[["steps", "seconds"]] for table in (episodes, training)]).sort_values("steps")
    evaluations["seconds"] = np.interp(evaluations["steps"], [0, *clock["steps"]], [0, *clock["seconds"]])
    name = path.resolve().name
    return Run(name, group or name, episodes, training, evaluations)
