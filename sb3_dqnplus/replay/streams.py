"""Tracks which stored step continues which. A stream is one env's steps, in order.

All streams share one ring of slots, filled in order of arrival. A link always points to a newer step, and the oldest
step is overwritten first, so no link outlives its target.
"""

from collections.abc import Hashable, Iterable
from struct import unpack
from typing import Any

import numpy as np


def contents(parts: dict[Any, np.ndarray], count: int) -> list[bytes]:
    """The bytes of each of a batch of `count` observations."""
    if count == 1:
        return [b"".join(map(np.ndarray.tobytes, parts.values()))]
    rows = [unpack(f"{part.nbytes // count}s" * count, part.tobytes()) for part in parts.values()]
    return [*map(b"".join, zip(*rows, strict=True))]


class Streams:
    def __init__(self, capacity: int) -> None:
        self.n_added = 0
        self.links = np.zeros(capacity, np.int32 if capacity < 2**31 else np.int64)
        # For each stream in mid-episode: the number of its newest step, and the observation that it ended on, if known.
        self._cursors: dict[Hashable, tuple[int, bytes | None]] = {}

    def add(self, streams: Iterable[Hashable], starts: list[bytes], ends: list[bytes], dones: np.ndarray) -> list[int]:
        """Count one step of each of `streams`. It continues the last only if it starts where that one ended.

        :return: For each, how many transitions earlier the step that it continues was added, or 0 if there is none.
        """
        links, cursors, number, capacity, gaps = self.links.data, self._cursors, self.n_added, len(self.links), []
        for stream, start, end, done in zip(streams, starts, ends, dones.tolist(), strict=True):
            links[slot := number % capacity] = 0
            last, last_end = cursors.pop(stream, (-capacity, None))
            if continues := (last_end == start or last_end is None) and number - last < capacity:
                links[last % capacity] = slot - last % capacity
            gaps.append(number - last if continues else 0)
            if not done:
                cursors[stream] = number, end
            number += 1
        self.n_added = number
        return gaps

    def cut(self, streams: Iterable[Hashable] | None = None) -> list[int]:
        """Let no later step continue `streams`, or by default any. Return the slots at which they stop."""
        names = list(self._cursors) if streams is None else self._cursors.keys() & streams
        numbers, capacity = [self._cursors.pop(stream)[0] for stream in names], len(self.links)
        return [number % capacity for number in numbers if self.n_added - number <= capacity]

    def state_dict(self) -> dict[str, Any]:
        return {"n_added": self.n_added, "links": self.links[: self.n_added], "cursors": dict(self._cursors)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.n_added, self._cursors = state["n_added"], dict(state["cursors"])
        self.links[: len(state["links"])] = state["links"]
