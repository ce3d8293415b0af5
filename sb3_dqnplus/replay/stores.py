"""Where observations are kept. A store holds, for each slot, the observation before and after its step."""

import math
from array import array
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from lz4 import block as lz4

ROWS_PER_SEGMENT = 64
# Below this many bytes, the bookkeeping for a frame costs about as much as compressing it saves.
SMALLEST_FRAME = 256
MOST_FRAMES = 2**16 // (2 * ROWS_PER_SEGMENT)


class Store(Protocol):
    """A ring of rows with one slot per env. Slot `row * n_envs + env` belongs to `env`."""

    def write(self, row: int, observations: np.ndarray, next_observations: np.ndarray) -> None:
        """Copy in one observation pair per env. Rows are written in order, starting again from 0 at any time."""

    def read(self, slots: np.ndarray, next_slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return new arrays of the observations before the steps of `slots` and after those of `next_slots`."""

    def state(self, n_rows: int) -> dict[str, Any]:
        """Plain data, shared rather than copied, that covers the first `n_rows` rows."""

    def restore(self, state: dict[str, Any]) -> None: ...


def _n_frames(shape: tuple[int, ...], dtype: Any) -> int:
    """How many frames to compress an observation as: 0 unless it is a picture or a stack of pictures."""
    n_frames = shape[0] if len(shape) > 2 else 1
    is_picture = dtype == np.uint8 and n_frames <= MOST_FRAMES and math.prod(shape) >= n_frames * SMALLEST_FRAME
    return n_frames if is_picture else 0


def least_bytes(shape: tuple[int, ...], dtype: Any) -> int:
    """What a store takes for each slot, however well pictures compress."""
    n_frames = _n_frames(shape, dtype)
    return 8 + 4 * n_frames if n_frames else 2 * math.prod(shape) * np.dtype(dtype).itemsize


def make_store(n_rows: int, n_envs: int, shape: tuple[int, ...], dtype: Any) -> Store:
    if n_frames := _n_frames(shape, dtype):
        return FrameStore(n_rows, n_envs, shape, n_frames)
    return ArrayStore(n_rows, n_envs, shape, dtype)


class ArrayStore:
    """Plain arrays, allocated at the first write."""

    def __init__(self, n_rows: int, n_envs: int, shape: tuple[int, ...], dtype: Any) -> None:
        self._n_rows, self._n_envs, self._shape, self._dtype = n_rows, n_envs, shape, dtype

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [np.zeros((self._n_rows * self._n_envs, *self._shape), self._dtype) for _ in range(2)]

    def write(self, row: int, observations: np.ndarray, next_observations: np.ndarray) -> None:
        before, after = self._arrays
        slots = slice(row * self._n_envs, (row + 1) * self._n_envs)
        before[slots], after[slots] = observations, next_observations

    def read(self, slots: np.ndarray, next_slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        before, after = self._arrays
        return before.take(slots, axis=0), after.take(next_slots, axis=0)

    def state(self, n_rows: int) -> dict[str, Any]:
        return {"arrays": [values[: n_rows * self._n_envs] for values in self._arrays] if n_rows else []}

    def restore(self, state: dict[str, Any]) -> None:
        for side, saved in enumerate(state["arrays"]):
            self._arrays[side][: len(saved)] = saved


class Segment:
    """The distinct frames of one env over some consecutive rows, each as the LZ4 of its XOR with a key frame.

    Piece 0 of `data` is the key frame itself, and piece i spans `bounds[i] : bounds[i + 1]`.
    """

    __slots__ = ("bounds", "data")

    def __init__(self, data: bytes | bytearray, bounds: array) -> None:
        self.data, self.bounds = data, bounds

    def append(self, piece: bytes) -> int:
        self.data += piece
        self.bounds.append(len(self.data))
        return len(self.bounds) - 2

    def piece(self, number: int, frame_size: int) -> bytes | bytearray:
        piece = self.data[self.bounds[number] : self.bounds[number + 1]]
        return piece if len(piece) == frame_size else lz4.decompress(piece, frame_size)


class SegmentWriter:
    """Fills a new segment. Frames are matched by content, so it needs to know nothing of how they were stacked."""

    def __init__(self, key: np.ndarray) -> None:
        self.segment = Segment(bytearray(), array("Q", [0]))
        self.segment.append(_pack(key))
        self._key = key.copy()
        self._number_of: dict[bytes, int] = {}
        self._latest: tuple[bytes, list[int]] = (b"", [])

    def add(self, frames: np.ndarray) -> list[int]:
        """Return the piece numbers of an observation's (frames, bytes), storing those that are new."""
        content = frames.tobytes()
        if content != self._latest[0]:  # A step usually starts where the one before ended.
            self._latest = content, [self._number(_pack(change)) for change in frames ^ self._key]
        return self._latest[1]

    def _number(self, piece: bytes) -> int:
        if piece not in self._number_of:
            self._number_of[piece] = self.segment.append(piece)
        return self._number_of[piece]


def _pack(frame: np.ndarray) -> bytes:
    """Compress a frame, unless that would not shrink it. The length tells which happened."""
    piece = lz4.compress(frame, store_size=False)
    return piece if len(piece) < frame.size else frame.tobytes()


class FrameStore:
    """Lossless storage for uint8 observations, cut into `n_frames` frames along their first axis.

    A segment depends on no other, so it is freed as soon as its last row is overwritten.
    """

    def __init__(self, n_rows: int, n_envs: int, shape: tuple[int, ...], n_frames: int) -> None:
        self._n_rows, self._n_envs, self._shape = n_rows, n_envs, shape
        self._frames_shape = (n_frames, math.prod(shape) // n_frames)
        self._numbers = np.zeros((n_rows * n_envs, 2, n_frames), np.uint16)
        self._segments = np.empty(0, object)  # The segment of each slot, allocated at the first write.
        self._writers: list[SegmentWriter] = []

    def write(self, row: int, observations: np.ndarray, next_observations: np.ndarray) -> None:
        before, after = (
            np.ascontiguousarray(side, np.uint8).reshape(self._n_envs, *self._frames_shape)
            for side in (observations, next_observations)
        )
        if not len(self._segments):
            self._segments = np.empty(len(self._numbers), object)
        if row % ROWS_PER_SEGMENT == 0 or not self._writers:
            for writer in self._writers:  # A bytearray holds spare room.
                writer.segment.data = bytes(writer.segment.data)
            self._writers = [SegmentWriter(key=frames[-1]) for frames in before]
        for env, writer in enumerate(self._writers):
            slot = row * self._n_envs + env
            self._numbers[slot] = writer.add(before[env]), writer.add(after[env])
            self._segments[slot] = writer.segment

    def read(self, slots: np.ndarray, next_slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        before, after = self._segments[slots].tolist(), self._segments[next_slots].tolist()
        # A return mostly ends in the segment where it starts, and key frames are the slowest to decode.
        keys = {segment: segment.piece(0, self._frames_shape[1]) for segment in {*before, *after}}
        return self._decode(before, self._numbers[slots, 0], keys), self._decode(
            after, self._numbers[next_slots, 1], keys
        )

    def _decode(self, segments: list[Segment], stacks: np.ndarray, keys: dict[Segment, Any]) -> np.ndarray:
        size, numbers = self._frames_shape[1], stacks.tolist()
        changes = bytearray().join(
            [segment.piece(number, size) for segment, stack in zip(segments, numbers, strict=True) for number in stack]
        )
        frames = np.frombuffer(changes, np.uint8).reshape(len(segments), *self._frames_shape)
        frames ^= np.frombuffer(b"".join(map(keys.__getitem__, segments)), np.uint8).reshape(len(segments), 1, size)
        return frames.reshape(len(segments), *self._shape)

    def state(self, n_rows: int) -> dict[str, Any]:
        n_slots = n_rows * self._n_envs
        index_of: dict[Segment, int] = {}
        indices = [index_of.setdefault(segment, len(index_of)) for segment in self._segments[:n_slots]]
        return {
            "segments": [(segment.data, segment.bounds) for segment in index_of],
            "segment_indices": np.array(indices, np.int32),
            "piece_numbers": self._numbers[:n_slots],
        }

    def restore(self, state: dict[str, Any]) -> None:
        n_slots = len(state["piece_numbers"])
        self._numbers[:n_slots] = state["piece_numbers"]
        self._segments = np.empty(len(self._numbers), object)
        self._segments[:n_slots] = np.array([Segment(*saved) for saved in state["segments"]])[state["segment_indices"]]
