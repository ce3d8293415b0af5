"""Keeps a function's tapes, one for each shape of input."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from sb3_dqnplus.tape.recording import Tape

MOST_TAPES = 8


class Player:
    """Plays back `function`, which must do the same operations on the same weights whatever its tensors hold."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._tapes: dict[tuple, Tape] = {}

    def __call__(self, arrays: Sequence[np.ndarray], mode: Hashable = None) -> Any:
        """The outputs of the function, valid until the next call. Each `mode` may do other operations."""
        signature = (mode, *[(array.shape, array.dtype) for array in arrays])
        if (tape := self._tapes.get(signature)) is None:
            if len(self._tapes) == MOST_TAPES:
                self._tapes.popitem()
            tape = self._tapes[signature] = Tape(self._function, arrays)
        # Even the first result is played back, so that rounding does not depend on when a tape was recorded.
        return tape.play(arrays)
