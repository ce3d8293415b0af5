"""A GPU's tape. Launching an update's kernels one by one takes several times as long as running them."""

from collections.abc import Callable
from typing import Any

import torch as th

type Tensors = dict[Any, th.Tensor]


class CudaGraph:
    """One run of `function` on `tensors`, kept as a graph of kernels over fixed memory. It is used as a `Tape` is."""

    def __init__(self, function: Callable[[Tensors], Any], tensors: Tensors, n_rows: int | None = None) -> None:
        device = next(iter(tensors.values())).device
        with th.inference_mode(False), th.cuda.device(device), th.random.fork_rng([device]):
            inputs = {name: each[th.arange(n_rows or len(each)) % len(each)] for name, each in tensors.items()}
            self._inputs, self._graph, stream = list(inputs.values()), th.cuda.CUDAGraph(), th.cuda.Stream()
            stream.wait_stream(th.cuda.current_stream())
            # Libraries set themselves up in a first run, which cannot be captured.
            with th.cuda.stream(stream), th.autocast("cuda", enabled=False):
                function(inputs)
            th.clear_autocast_cache()  # The graph must lower the weights itself.
            capture = th.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local")
            with capture, th.autocast("cuda", enabled=False):
                self._outputs = function(inputs)

    def play(self, tensors: Tensors) -> Any:
        for recorded, tensor in zip(self._inputs, tensors.values(), strict=True):
            recorded[: len(tensor)] = tensor
        self._graph.replay()
        return self._outputs


def detach_from_old_graphs(weights: list[Any]) -> None:
    """A result that a user still holds ties its weights' gradients to the default stream, which cannot be captured.

    Autograd forgets that tie when a weight changes its type.
    """
    for weight in weights:
        data, weight.grad = weight.data, None
        weight.data = data.new_empty(0, dtype=th.float64)
        weight.data = data
