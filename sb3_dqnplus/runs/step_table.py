"""A CSV file of numbers whose rows are in order of their first column, the step."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def carrying_on(what: str) -> Iterator[None]:
    """The disk may have room again by the next write, and stopping the run would lose more."""
    try:
        yield
    except OSError as error:
        warnings.warn(f"Could not write {what}: {error}. Training goes on.", RuntimeWarning, stacklevel=3)


class StepTable:
    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._path, self._header = path, (",".join(columns) + "\n").encode()
        self._unwritten: list[str] = []

    def add(self, step: int, *values: Any) -> None:
        self._unwritten.append(
            ",".join([str(step), *("" if each is None else f"{float(each):.9g}" for each in values)])
        )

    def flush(self) -> None:
        if self._unwritten:
            with carrying_on(str(self._path)):
                self._append("".join(f"{line}\n" for line in self._unwritten).encode())
                self._unwritten.clear()

    def _append(self, rows: bytes) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab", buffering=0) as file:
            size = file.tell()
            if file.write(data := rows if size else self._header + rows) < len(data):
                file.truncate(size)
                raise OSError("there is no room")

    def rewind(self, step: int) -> list[bytes] | None:
        """Drop the rows after `step`, and one that was cut off. Return the last that stays."""
        self.flush()
        self._append(b"")
        with self._path.open("rb+") as file:
            lines = file.readlines()
            while len(lines) > 1 and not _is_by(lines[-1], step):
                lines.pop()
            file.truncate(sum(map(len, lines)) if lines and lines[0].endswith(b"\n") else 0)
        return lines[-1].split(b",") if len(lines) > 1 else None


def _is_by(line: bytes, step: int) -> bool:
    first = line.partition(b",")[0]
    return line.endswith(b"\n") and first.isdigit() and int(first) <= step
