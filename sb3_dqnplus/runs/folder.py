"""The folder that holds a run. Whatever happens during a write, one whole checkpoint is there."""

import os
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import portalocker

from sb3_dqnplus.formats import pickles

CHECKPOINT = "checkpoint.zip"
SPARE_CHECKPOINTS = "checkpoint.*.spare.zip"
LOCK = "checkpoint.lock"
SETTINGS = "settings.json"
EPISODES, TRAINING, EVALUATIONS = "episodes.csv", "training.csv", "evaluations.csv"
BEST_MODEL = "best_model.zip"
NORMALIZER = "vecnormalize.pkl"
ENV_COPY = "env.pkl"


class RunFolder:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self._ours: tuple | None = None

    @property
    def checkpoint(self) -> Path:
        """The newest. A spare is one that could not replace its forerunner."""
        found = [*sorted(self.path.glob(SPARE_CHECKPOINTS), reverse=True), *self.path.glob(CHECKPOINT)]
        return max(found, key=os.path.getmtime, default=self.path / CHECKPOINT)

    def _stamp(self) -> tuple | None:
        status = file.stat() if (file := self.checkpoint).exists() else None
        return status and (status.st_ino, status.st_mtime_ns, status.st_size)

    def adopt(self) -> None:
        """Take the checkpoint that is there as this run's own, to be replaced by its next."""
        self._ours = self._stamp()

    @property
    def holds_another_run(self) -> bool:
        return self._stamp() not in (None, self._ours)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system frees the lock of a process that dies."""
        # Not `filelock`: importing it adds an audit hook, which slows a small model's run by a tenth.
        lock = portalocker.Lock(self.path / LOCK, timeout=0, fail_when_locked=True)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except portalocker.AlreadyLocked:
            raise ValueError(
                f"Another run is using {self.path}. Stop it, or choose another `checkpoint_dir`."
            ) from None
        except portalocker.LockException:
            pass  # Some network file systems have no locks.
        except OSError as error:
            raise ValueError(f"`checkpoint_dir` must be a folder that can be written to: {error}") from error
        try:
            yield
        finally:
            lock.release()

    def write(self, save_model: Callable[[Any], None], extras: dict[str, Any]) -> None:
        """Write a checkpoint: a model's zip, with a pickle of each of `extras` added to it."""
        self.path.mkdir(parents=True, exist_ok=True)
        partial, spares = self.path / "checkpoint.partial", sorted(self.path.glob(SPARE_CHECKPOINTS))
        try:
            with partial.open("wb+") as file:
                save_model(file)
                with zipfile.ZipFile(file, "a") as archive:
                    for name, value in extras.items():
                        with archive.open(f"{name}.pkl", "w", force_zip64=True) as entry:
                            pickles.dump(value, entry)
                file.flush()
                os.fsync(file.fileno())
            try:
                partial.replace(self.path / CHECKPOINT)
            except PermissionError:  # Windows refuses while a reader has the old one open.
                partial.rename(self.path / SPARE_CHECKPOINTS.replace("*", str(time.time_ns())))
        finally:
            partial.unlink(missing_ok=True)
        for spare in spares:
            with suppress(PermissionError):
                spare.unlink()
        self.adopt()

    def read(self, name: str) -> Any:
        with zipfile.ZipFile(self.checkpoint) as archive, archive.open(f"{name}.pkl") as entry:
            return pickles.load(entry)

    def remove_checkpoint(self) -> None:
        for path in (self.path / CHECKPOINT, *self.path.glob(SPARE_CHECKPOINTS), self.path / LOCK):
            with suppress(FileNotFoundError, PermissionError):
                path.unlink()
