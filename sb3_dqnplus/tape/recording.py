"""One run of a function, kept as a list of calls over fixed memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from sb3_dqnplus.tape.kernels import calls_for


class _Listener(TorchDispatchMode):
    """Hears every operation below autograd, those of a backward pass included."""

    def __init__(self) -> None:
        super().__init__()
        self.heard: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        output = op(*args, **(kwargs or {}))
        # `data` shares the memory and keeps it alive, and autograd never attaches a graph to it.
        self.heard.append((op, *tree_map_only(th.Tensor, lambda tensor: tensor.data, (args, kwargs or {}, output))))
        return output


class Tape:
    """Runs `function` on a copy of `arrays` while listening. `outputs` is what it returned."""

    def __init__(self, function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> None:
        self._inputs = [np.array(array, order="C") for array in arrays]
        # Playing draws random numbers anew, and they must not depend on whether a recording came first.
        with th.inference_mode(False), th.autocast("cpu", enabled=False), th.random.fork_rng([]):
            tensors = [th.from_numpy(array) for array in self._inputs]
            with _Listener() as listener:
                self.outputs = function(*tensors)
            self._calls = [call for operation in listener.heard for call in calls_for(*operation)]

    def play(self, arrays: Sequence[np.ndarray]) -> Any:
        """Overwrite `outputs` with the result for `arrays`, which must have the recorded shapes and types."""
        for recorded, array in zip(self._inputs, arrays, strict=True):
            recorded[...] = array
        for call in self._calls:
            call()
        return self.outputs
