"""The folder that holds a run's latest checkpoint. Whatever happens during a write, one whole checkpoint is there."""

import os
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import portalocker

from sb3_dqnplus.formats import pickles

FILE_NAME = "checkpoint.zip"


class CheckpointFolder:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self.file = self.path / FILE_NAME
        self._ours: tuple | None = None

    def __reduce__(self) -> tuple:
        """The copy of a model is another run, and the checkpoint is not its own."""
        return CheckpointFolder, (self.path,)

    def _stamp(self) -> tuple | None:
        status = self.file.stat() if self.file.exists() else None
        return status and (status.st_ino, status.st_mtime_ns, status.st_size)

    def adopt(self) -> None:
        """Take the checkpoint that is there as this run's own, to be replaced by its next."""
        self._ours = self._stamp()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out. The system frees the lock of a process that dies."""
        # Not `filelock`: importing it adds an audit hook, which slows a small model's run by a tenth.
        lock = portalocker.Lock(self.path / "checkpoint.lock", timeout=0, fail_when_locked=True)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except portalocker.AlreadyLocked:
            raise ValueError(
                f"Another run is using {self.path}. Stop it, or choose another `checkpoint_dir`."
            ) from None
        except OSError as error:
            raise ValueError(f"`checkpoint_dir` must be a folder that can be written to: {error}") from error
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder, unless that would put another run's checkpoint at risk."""
        with self.locked():
            if self._stamp() not in (None, self._ours):
                raise ValueError(
                    f"{self.path} holds the checkpoint of another run. Take that up with `DQNPlus.resume(folder, env)` "
                    f"or `dqnplus resume RUN_DIR`, delete its {FILE_NAME}, or choose another `checkpoint_dir`."
                )
            yield

    def write(self, save_model: Callable[[Any], None], extras: dict[str, Any]) -> None:
        """Write a model's zip, with a pickle of each of `extras` added to it."""
        partial = self.file.with_suffix(".partial")
        try:
            with partial.open("wb+") as file:
                save_model(file)
                with zipfile.ZipFile(file, "a") as archive:
                    for name, value in extras.items():
                        with archive.open(f"{name}.pkl", "w", force_zip64=True) as entry:
                            pickle.dump(value, entry, protocol=5)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.file)
        finally:
            partial.unlink(missing_ok=True)
        self.adopt()

    def read(self, name: str) -> Any:
        with zipfile.ZipFile(self.file) as archive, archive.open(f"{name}.pkl") as entry:
            return pickles.load(entry)
