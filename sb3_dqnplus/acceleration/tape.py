"""Records a small network's tensor operations once and plays them back, as a CUDA graph does on a GPU.

For a small MLP, torch's dispatch and autograd cost many times the arithmetic. Nothing here knows about DQN.
"""

from collections import deque
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from contextvars import copy_context
from itertools import starmap
from operator import attrgetter, call
from typing import Any, override

import numpy as np
import torch as th
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from sb3_dqnplus.acceleration.kernels import calls_for, may_use_blas_threads
from sb3_dqnplus.acceleration.threads import one_blas_thread

MOST_TAPES = 32
_layout = attrgetter("shape", "dtype")

type Arrays = dict[Any, Any]


class _Listener(TorchDispatchMode):
    """Hears every operation below autograd, those of a backward pass included."""

    def __init__(self) -> None:
        super().__init__()
        self.heard: list[Any] = []

    @override
    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        output = op(*args, **(kwargs or {}))
        # `data` shares the memory and keeps it alive, and autograd never attaches a graph to it.
        self.heard.append((op, *tree_map_only(th.Tensor, lambda tensor: tensor.data, (args, kwargs or {}, output))))
        return output


class Tape:
    """One run of `function` on tensors like `arrays`, kept as a list of calls over fixed memory.

    :param arrays: All NumPy's, or all torch's.
    :param n_rows: Leaves room for this many rows of NumPy arrays, if not just those of `arrays`.
    """

    def __init__(self, function: Callable[[Any], Any], arrays: Arrays, n_rows: int | None = None) -> None:
        self._takes_tensors = isinstance(next(iter(arrays.values())), th.Tensor)
        inputs = {
            name: np.resize(np.asarray(array), (n_rows or len(array), *array.shape[1:]))
            for name, array in arrays.items()
        }
        # Playing draws random numbers anew, and they must not depend on whether a recording came first.
        with th.inference_mode(False), th.autocast("cpu", enabled=False), th.random.fork_rng([]):
            tensors = {name: th.from_numpy(array) for name, array in inputs.items()}
            self._arrays, self._tensors = inputs, list(tensors.values())
            # oneDNN's LSTM is one operation with a costly start, where torch's own is a few cheap ones.
            with th.backends.mkldnn.flags(False, None, None, None), _Listener() as listener:
                self._outputs = function(tensors)
            self._calls = [each for operation in listener.heard for each in calls_for(*operation)]
        self._threads = one_blas_thread if any(starmap(may_use_blas_threads, listener.heard)) else nullcontext()
        with np.errstate(all="ignore"):  # As in torch, whatever the user has asked of NumPy.
            self._context = copy_context()

    def play(self, arrays: Arrays) -> Any:
        """What the function returns for `arrays`, valid until the next call. Any spare rows keep their old values."""
        if self._takes_tensors:
            th._foreach_copy_(self._tensors, [*arrays.values()])
        else:
            for name, array in arrays.items():
                self._arrays[name][: len(array)] = array
        with self._threads:
            self._context.run(deque, map(call, self._calls), 0)  # A loop that keeps no results.
        return self._outputs


class Tapes:
    """The tapes of one function, which must do the same operations on the same weights whatever its tensors hold."""

    def __init__(self) -> None:
        self._tapes: dict[tuple, Tape] = {}
        self._last: tuple[Any, Any] = None, None

    def find(
        self, function: Callable[[Any], Any], arrays: Arrays, n_rows: int | None = None, mode: Hashable = None
    ) -> Tape | None:
        """The tape for such inputs, or None if there is no room for another. Each `mode` may do other operations."""
        if (asked := (mode, n_rows, *arrays, *map(_layout, arrays.values()))) == self._last[0]:
            return self._last[1]
        first_axis = 0 if n_rows is None else 1
        signature = (mode, n_rows, *[(name, array.shape[first_axis:], array.dtype) for name, array in arrays.items()])
        if (tape := self._tapes.get(signature)) is None and len(self._tapes) < MOST_TAPES:
            # Even the first result is played back, so that rounding does not depend on when a tape was recorded.
            tape = self._tapes[signature] = Tape(function, arrays, n_rows)
        self._last = asked, tape
        return tape
