"""Checks on saved files, so that a cut-off, corrupt or newer one is named as such."""

import io
import json
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from xxhash import xxh3_64

type Source = str | Path | io.BufferedIOBase

# Follows a pickle, where unpickling never looks, and comes before the pickle's digest.
SEAL = b"sb3_dqnplus xxh3"
SEAL_SIZE = len(SEAL) + 8


class CannotLoadError(ValueError):
    """The file is intact, and the message says why it cannot be used."""


def require_known_format(version: int, newest_known: int) -> None:
    if version > newest_known:
        raise CannotLoadError(f"it has format {version}, newer than {newest_known}: upgrade sb3_dqnplus.")


def located(source: Any, suffix: str) -> Any:
    """Like SB3, let a path leave out its suffix."""
    if not isinstance(source, str | os.PathLike):
        return source
    with_suffix = Path(f"{source}.{suffix}")
    return with_suffix if not Path(source).is_file() and with_suffix.exists() else Path(source)


def destination(target: Any, suffix: str) -> Path | None:
    """The ordinary file that SB3 would write for `target`, if it would write one."""
    if not isinstance(target, str | os.PathLike):
        return None
    path = Path(target) if Path(target).suffix else Path(f"{target}.{suffix}")
    return path if path.is_file() or not path.exists() else None


@contextmanager
def reading(source: Any, kind: str) -> Iterator[None]:
    """Name the file in any error. Unpickling damaged data can raise almost anything."""
    try:
        yield
    except FileNotFoundError, PermissionError, IsADirectoryError:
        raise
    except (CannotLoadError, ImportError) as error:
        raise ValueError(f"Cannot load {source}: {error}") from error
    except Exception as error:
        raise ValueError(f"Cannot load {source}: it is cut off, corrupt or not a {kind} ({error}).") from error


def checked_attributes(source: Any) -> dict[str, Any]:
    """Check a saved model, and return its attributes, unpickling none."""
    with reading(source, "model"), zipfile.ZipFile(source) as archive:
        if damaged := archive.testzip():
            raise ValueError(f"the checksum of its {damaged!r} is wrong")
        return json.loads(archive.read("data"))


def saving_python(source: Any) -> str | None:
    """The Python that saved a model, such as "3.14". SB3's earliest models do not say."""
    with zipfile.ZipFile(source) as archive:
        system = archive.read("system_info.txt").decode() if "system_info.txt" in archive.namelist() else ""
    return found[1] if (found := re.search(r"Python: (\d+\.\d+)", system)) else None


@contextmanager
def replacing(path: Path) -> Iterator[Any]:
    """A file that takes the place of `path` only once it is whole, so that a kill cannot cost the one before."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")  # Two threads may save at once.
    try:
        with partial.open("wb+") as file:
            yield file
        try:
            partial.replace(path)
        except OSError:  # Windows refuses while a reader has it open, and Docker if it is mounted.
            shutil.copyfile(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _digest(file: IO[bytes], size: int) -> bytes:
    digest = xxh3_64()
    file.seek(0)
    while chunk := file.read(min(2**20, size - file.tell())):
        digest.update(chunk)
    return digest.digest()


def seal(path: str) -> None:
    """Append a checksum to a pickle."""
    with open(path, "rb+") as file:
        file.write(SEAL + _digest(file, os.path.getsize(path)))


def check_seal(path: Path) -> None:
    """A pickle without a seal, such as SB3's, passes."""
    with path.open("rb") as file:
        size = file.seek(max(path.stat().st_size - SEAL_SIZE, 0))
        if (ending := file.read()).startswith(SEAL) and ending != SEAL + _digest(file, size):
            raise ValueError("its checksum is wrong")
