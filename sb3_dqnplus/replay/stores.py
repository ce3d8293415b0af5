"""Where observations are kept. A store holds, for each slot, the observation before and after its step."""

import math
from array import array
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from lz4 import block as lz4

STEPS_PER_SEGMENT = 64
# Below this many bytes, the bookkeeping for a frame costs about as much as compressing it saves.
SMALLEST_FRAME = 256
MOST_WRITERS = 4096
# From this size on, malloc returns freed memory to the system at once.
BYTES_PER_CHUNK = 2**25
MOST_FRAMES = 2**16 // (2 * STEPS_PER_SEGMENT)


class Store(Protocol):
    """Slots that each hold the observations before and after a step."""

    def write(self, slots: Any, streams: Sequence[Hashable], obs: np.ndarray, next_obs: np.ndarray) -> None:
        """Copy a step of each of `streams` into `slots`, which is a slice or an array."""

    def read(self, slots: np.ndarray, next_slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return new arrays of the observations before the steps of `slots` and after those of `next_slots`."""

    def bytes_per_slot(self, n_slots: int) -> float:
        """The memory that a slot takes, to judge by the first `n_slots`."""

    def state_dict(self, n_slots: int) -> dict[str, Any]:
        """Plain data, shared rather than copied, that covers the first `n_slots` slots."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def _n_frames(shape: tuple[int, ...], dtype: Any) -> int:
    """How many frames to compress an observation as: 0 unless it is an image or a stack of images."""
    n_frames = shape[0] if len(shape) > 2 else 1
    is_image = dtype == np.uint8 and n_frames <= MOST_FRAMES and math.prod(shape) >= n_frames * SMALLEST_FRAME
    return n_frames if is_image else 0


def plain_bytes(shape: tuple[int, ...], dtype: Any) -> int:
    """Of the observations before and after a step, uncompressed."""
    return 2 * math.prod(shape) * np.dtype(dtype).itemsize


def least_bytes(shape: tuple[int, ...], dtype: Any) -> int:
    """What a store takes for each slot, however well images compress."""
    n_frames = _n_frames(shape, dtype)
    return 8 + 4 * n_frames if n_frames else plain_bytes(shape, dtype)


def make_store(capacity: int, shape: tuple[int, ...], dtype: Any) -> Store:
    if n_frames := _n_frames(shape, dtype):
        return FrameStore(capacity, shape, n_frames)
    return ArrayStore(capacity, shape, dtype)


class ArrayStore:
    """Plain arrays, allocated at the first write."""

    def __init__(self, capacity: int, shape: tuple[int, ...], dtype: Any) -> None:
        self.slot_shape, self._shape, self._dtype = shape, (capacity, *shape), dtype
        self._loaded: list[tuple[int, int, np.ndarray]] = []

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        arrays = [np.zeros(self._shape, self._dtype) for _ in range(2)]
        # Only now has the unpickler let go of the chunks, so that each is freed as it is copied.
        while self._loaded:
            side, start, chunk = self._loaded.pop()
            arrays[side][start : start + len(chunk)] = chunk
        return arrays

    def write(self, slots: Any, streams: Sequence[Hashable], obs: np.ndarray, next_obs: np.ndarray) -> None:
        self._arrays[0][slots], self._arrays[1][slots] = obs, next_obs

    def read(self, slots: np.ndarray, next_slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        obs, next_obs = self._arrays
        return obs.take(slots, axis=0), next_obs.take(next_slots, axis=0)

    def bytes_per_slot(self, n_slots: int) -> float:
        return plain_bytes(self.slot_shape, self._dtype)

    def state_dict(self, n_slots: int) -> dict[str, Any]:
        length = BYTES_PER_CHUNK // max(math.prod(self.slot_shape) * np.dtype(self._dtype).itemsize, 1) + 1
        starts = range(0, n_slots, length)
        return {
            "chunks": [(side, at, self._arrays[side][:n_slots][at : at + length]) for side in (0, 1) for at in starts]
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).pop("_arrays", None)
        self._loaded = list(state["chunks"])


class Segment:
    """The distinct frames of one stream over some consecutive steps, each as the LZ4 of its XOR with a key frame.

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
        self.n_steps = 0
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

    A segment depends on no other, so it is freed as soon as its last step is overwritten.
    """

    def __init__(self, capacity: int, shape: tuple[int, ...], n_frames: int) -> None:
        self._shape, self._frames_shape = shape, (n_frames, math.prod(shape) // n_frames)
        self._numbers = np.zeros((capacity, 2, n_frames), np.uint16)
        self._segments = np.empty(0, object)  # The segment of each slot, allocated at the first write.
        self._writers: dict[Hashable, SegmentWriter] = {}

    def write(self, slots: Any, streams: Sequence[Hashable], obs: np.ndarray, next_obs: np.ndarray) -> None:
        sides = (np.ascontiguousarray(side, np.uint8).reshape(-1, *self._frames_shape) for side in (obs, next_obs))
        if not len(self._segments):
            self._segments = np.empty(len(self._numbers), object)
        numbers, segments = [], []
        for stream, frames, next_frames in zip(streams, *sides, strict=True):
            writer = self._writers.pop(stream, None) or SegmentWriter(key=frames[-1])
            numbers.append((writer.add(frames), writer.add(next_frames)))
            segments.append(writer.segment)
            writer.n_steps += 1
            if writer.n_steps < STEPS_PER_SEGMENT:
                self._writers[stream] = writer
            else:
                writer.segment.data = bytes(writer.segment.data)  # A bytearray holds spare room.
        self._numbers[slots], self._segments[slots] = numbers, segments
        # Streams that have gone quiet must not hold their segments for ever. The least recent comes first.
        while len(self._writers) > MOST_WRITERS:
            del self._writers[next(iter(self._writers))]

    def read(self, slots: np.ndarray, next_slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        segments, next_segments = self._segments[slots].tolist(), self._segments[next_slots].tolist()
        # A return mostly ends in the segment where it starts, and key frames are the slowest to decode.
        keys = {segment: segment.piece(0, self._frames_shape[1]) for segment in {*segments, *next_segments}}
        obs = self._decode(segments, self._numbers[slots, 0], keys)
        return obs, self._decode(next_segments, self._numbers[next_slots, 1], keys)

    def _decode(self, segments: list[Segment], stacks: np.ndarray, keys: dict[Segment, Any]) -> np.ndarray:
        size, numbers = self._frames_shape[1], stacks.tolist()
        changes = bytearray().join(
            [segment.piece(number, size) for segment, stack in zip(segments, numbers, strict=True) for number in stack]
        )
        frames = np.frombuffer(changes, np.uint8).reshape(len(segments), *self._frames_shape)
        frames ^= np.frombuffer(b"".join(map(keys.__getitem__, segments)), np.uint8).reshape(len(segments), 1, size)
        return frames.reshape(len(segments), *self._shape)

    def bytes_per_slot(self, n_slots: int) -> float:
        n_bytes = sum(len(segment.data) for segment in set(self._segments[:n_slots].tolist()))
        return least_bytes(self._shape, np.uint8) + n_bytes / n_slots

    def state_dict(self, n_slots: int) -> dict[str, Any]:
        index_of: dict[Segment, int] = {}
        indices = [index_of.setdefault(segment, len(index_of)) for segment in self._segments[:n_slots]]
        return {
            "segments": [(segment.data, segment.bounds) for segment in index_of],
            "segment_indices": np.array(indices, np.int32),
            "piece_numbers": self._numbers[:n_slots],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        n_slots = len(state["piece_numbers"])
        self._numbers[:n_slots] = state["piece_numbers"]
        self._segments = np.empty(len(self._numbers), object)
        self._segments[:n_slots] = np.array([Segment(*saved) for saved in state["segments"]])[state["segment_indices"]]
