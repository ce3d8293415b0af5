"""`compile=True`."""

from collections.abc import Callable
from typing import Any

import torch as th


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` and its backward pass at the first call. On a GPU they are replayed as CUDA graphs."""
    optimized = th.compile(function, mode="reduce-overhead", dynamic=False)

    def call(*args: Any) -> Any:
        th.compiler.cudagraph_mark_step_begin()  # The last update's outputs may be overwritten.
        try:
            return optimized(*args)
        except th._dynamo.exc.BackendCompilerFailed as error:
            raise RuntimeError(
                "`compile=True` needs a working C++ compiler, and on a GPU also Triton. "
                f"Install them or pass `compile=False`. torch.compile failed with: {error.inner_exception}"
            ) from error

    return call
