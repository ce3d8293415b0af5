"""Carries SB3's logs across a checkpoint: those of `Monitor`, of the logger and of TensorBoard.

Building a `Monitor` or a logger empties its file before we can act, so a checkpoint holds the files' contents.
"""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import CSVOutputFormat, HumanOutputFormat, JSONOutputFormat, Logger, configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from sb3_dqnplus.env_state.keeper import layers_of
from sb3_dqnplus.vec_envs import visits

type Contents = tuple[bytes, float]  # With the seconds for which the file had been open.


def _monitors(env: Any) -> dict[str, Any]:
    writing = (each for each in layers_of(env) if isinstance(each, Monitor | VecMonitor) and each.results_writer)
    return {monitor.results_writer.file_handler.name: monitor for monitor in writing}  # type: ignore[union-attr]


def _rewrite(file: Any, contents: bytes) -> None:
    file.seek(0)
    file.truncate()
    file.buffer.write(contents)
    file.flush()


def _write_remembered(monitor: Any, path: str) -> None:
    """A checkpoint of format 1 or 2 lacks the file, but its Monitor has the episodes that an emptied one has lost."""
    with suppress(FileNotFoundError):
        if Path(path).read_bytes().count(b"\n") == 2:
            for row in zip(monitor.episode_returns, monitor.episode_lengths, monitor.episode_times, strict=True):
                monitor.results_writer.write_row(dict(zip("rlt", row, strict=True)))


def _continue_monitors(env: Any, saved: dict[str, Contents]) -> dict[str, float]:
    """Return when each file's clock began. The time spent stopped does not count."""
    for path, monitor in (monitors := _monitors(env)).items():
        writer = monitor.results_writer
        if path in saved:
            _rewrite(writer.file_handler, saved[path][0])
            monitor.t_start = time.time() - saved[path][1]
        if not os.fstat(writer.file_handler.fileno()).st_size:  # A Monitor that appends writes no header.
            writer.file_handler.write(f"#{json.dumps({'t_start': monitor.t_start})}\n")
            writer.logger.writeheader()
            writer.file_handler.flush()
        elif path not in saved and isinstance(monitor, Monitor) and monitor.episode_times:
            _write_remembered(monitor, path)
    return {path: monitor.t_start for path, monitor in monitors.items()}


def _mended(path: str, earlier: bytes) -> bytes:
    """A file's contents. Starting the script twice empties it under its writer, which leaves a hole of zeros."""
    contents = Path(path).read_bytes()
    if (end := contents.rfind(b"\0") + 1) and end >= len(earlier):
        with open(path, "rb+") as file:
            file.write(start := earlier.ljust(end, b"\n"))
        return start + contents[end:]
    return contents


def _monitor_paths(env: Any) -> list[str]:
    return list(_monitors(env))


def _writers(logger: Logger) -> Iterator[tuple[str, Any]]:
    for writer in logger.output_formats:
        is_text = isinstance(writer, HumanOutputFormat) and writer.own_file
        if is_text or isinstance(writer, CSVOutputFormat | JSONOutputFormat):
            yield os.path.realpath(writer.file.name), writer  # type: ignore[attr-defined]


class Logs:
    def __init__(self, folder: Path) -> None:
        self._folder = Path(os.path.realpath(folder))
        self._starts: dict[str, float] = {}  # Of the files that this process has written to.
        self._waiting: dict[str, Contents] = {}  # From a checkpoint, until their files are opened again.
        self._captured: dict[str, bytes] = {}
        self._marks: list[tuple[bytes, int, float]] = []
        self._tensorboard: str | None = None
        self._unwritten: dict[str, Any] = {}

    def load(self, state: dict[str, Any]) -> None:
        self._marks, self._tensorboard, self._unwritten = state["marks"], state["tensorboard"], state["unwritten"]
        self._waiting = {self._moved(path, state["folder"]): contents for path, contents in state["files"].items()}
        # A copy of the run's folder must leave the original's files alone.
        is_copy = state["folder"] not in (None, str(self._folder)) and os.path.exists(state["folder"])
        for old_path, size in state["events"].items():
            path = Path(self._moved(old_path, state["folder"]))
            if path.exists() and (path.is_relative_to(self._folder) or not is_copy):
                os.truncate(path, min(size, path.stat().st_size))

    def _moved(self, path: str, old_folder: str) -> str:
        """Where a file is now, if it was moved or copied along with the run's folder."""
        with suppress(ValueError):  # It is on another drive.
            if os.path.exists(moved := os.path.normpath(self._folder / os.path.relpath(path, old_folder))):
                return moved
        return path

    def own_logger(self, model: Any, name: str) -> Logger | None:
        """One for the run's own TensorBoard folder. SB3 would take the newest, which may be another run's."""
        if model._custom_logger or not model.tensorboard_log or (self._tensorboard or "").rpartition("_")[0] != name:
            return None
        formats = ["stdout", "tensorboard"] if model.verbose else ["tensorboard"]
        return configure(os.path.join(model.tensorboard_log, str(self._tensorboard)), formats)

    def attach(self, model: Any, all_envs: list[VecEnv]) -> None:
        """Put back what each open file held at the checkpoint, and note which files to keep from now on."""
        for envs in all_envs:
            paths = [_monitor_paths(envs), *visits.visit_all(envs, _monitor_paths)]
            for place, own in enumerate(paths):
                saved = {path: contents for path in own if (contents := self._saved(path))}
                if place and own:
                    self._starts |= visits.visit(envs, place - 1, _continue_monitors, saved)
                elif own:
                    self._starts |= _continue_monitors(envs, saved)
        for path, writer in _writers(model.logger):
            self._starts[path] = 0
            if contents := self._saved(path):
                _rewrite(writer.file, contents[0])
                if isinstance(writer, CSVOutputFormat) and contents[0]:
                    writer.keys = contents[0].decode().splitlines()[0].split(writer.separator)
        for name, values in self._unwritten.items():
            getattr(model.logger, name).update(values)
        self._unwritten = {}
        if model.tensorboard_log and model.logger.dir and not model._custom_logger:
            self._tensorboard = os.path.relpath(model.logger.dir, model.tensorboard_log)

    def _saved(self, path: str) -> Contents | None:
        for first_line, size, seconds in self._marks:
            if (contents := Path(path).read_bytes()).startswith(first_line):
                self._marks.remove((first_line, size, seconds))
                return contents[:size], seconds
        return self._waiting.pop(path, None)

    def capture(self, logger: Logger) -> dict[str, Any]:
        contents = dict(self._waiting)
        for path, start in self._starts.items():
            with suppress(FileNotFoundError):
                self._captured[path] = _mended(path, self._captured.get(path, b""))
                contents[path] = self._captured[path], time.time() - start
        # TensorBoard starts a file in each process, and names it after the process.
        events = Path(logger.dir).resolve().glob(f"events.out.tfevents.*.{os.getpid()}.*") if logger.dir else ()
        plain = [name for name, value in logger.name_to_value.items() if np.isscalar(value)]
        tables = {name: getattr(logger, name) for name in ("name_to_value", "name_to_count", "name_to_excluded")}
        return {
            "folder": str(self._folder),
            "files": contents,
            "marks": [],
            "tensorboard": self._tensorboard,
            "events": {str(path): path.stat().st_size for path in events},
            "unwritten": {name: {key: table[key] for key in plain if key in table} for name, table in tables.items()},
        }
