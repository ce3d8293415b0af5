"""Turns one recorded torch operation into calls that recompute its output in place.

Any operation can be repeated through torch. The common ones go through NumPy, whose calls cost a fraction as much.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch as th
from torch.utils._pytree import tree_map_only

aten = th.ops.aten
type Calls = list[Callable[[], Any]]

# Products of larger matrices are worth torch's threads.
LARGEST_NUMPY_MATRIX = 256 * 256
LARGEST_UNSHARED_PRODUCT = 2**18  # In multiplications, by OpenBLAS's own rule.
MOST_BLOCKS = 8
SHORTEST_ROW = 6
UNREDUCED = 0


def _spread(operand: Any, shape: tuple[int, ...]) -> Any:
    if np.size(operand) == 1:
        return operand.squeeze() if isinstance(operand, np.ndarray) else operand
    return (operand if operand.shape == shape else np.broadcast_to(operand, shape)).squeeze()


def _call(function: np.ufunc, out: np.ndarray, *operands: Any) -> Callable[[], Any]:
    """NumPy starts fastest on arrays of one shape with no spare axes, and runs fastest along a long last axis."""
    spread = [_spread(each, out.shape) for each in operands]
    out = out.squeeze()
    if (
        out.ndim == 2
        and out.shape[1] <= SHORTEST_ROW
        and not all(each.flags.c_contiguous for each in spread if np.ndim(each))
    ):
        return partial(function, *(each.T if np.ndim(each) else each for each in spread), out=out.T, order="C")
    return partial(function, *spread, out=out)


def _elementwise(function: np.ufunc) -> Callable[..., Calls]:
    return lambda out, *operands: [_call(function, out, *operands)]


def _fill(value: int) -> Callable[..., Calls]:
    return lambda out, *_: [partial(out.fill, value)]


def _mm(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> Calls:
    if max(out.size, left.size, right.size) <= LARGEST_NUMPY_MATRIX:
        return [partial(left.dot, right, out)]
    product, rows, matrix = map(th.from_numpy, (out, left, right))
    if len(rows) > 1:
        return [partial(th.mm, rows, matrix, out=product)]
    # Torch gives one row one thread, but shares out a batch of products: here, with blocks of the matrix's columns.
    n_blocks = math.gcd(out.size, MOST_BLOCKS)
    blocks = matrix.unflatten(1, (n_blocks, -1)).transpose(0, 1)
    return [partial(th.bmm, rows.expand(n_blocks, 1, -1), blocks, out=product.view(n_blocks, 1, -1))]


def _sum(out: np.ndarray, values: np.ndarray, axes: list[int] | None = None, keepdims: bool = False) -> Calls:
    if values.shape[2:] == (1,) and axes == [1]:  # The scalar head's axis of outputs.
        values = values[:, :, 0]
    if values.ndim == 2 and axes in ([0], [1]):  # As a product with ones: NumPy's reductions are slow to start.
        rows = values.T if axes == [0] else values
        return _mm(out.reshape(-1, 1), rows, np.ones((rows.shape[1], 1), values.dtype))
    return [partial(np.add.reduce, values, tuple(axes) if axes else None, None, out, keepdims)]


def _mean(out: np.ndarray, values: np.ndarray, *how: Any) -> Calls:
    return [*_sum(out, values, *how), _call(np.divide, out, out, np.array(values.size / out.size, out.dtype))]


def _places(index: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    """The positions that `gather` reads and `scatter` writes, for whatever `index` holds at the time."""
    places: list[Any] = list(np.indices(index.shape))
    places[axis] = index
    return tuple(places)


def _gather(out: np.ndarray, values: np.ndarray, axis: int, index: np.ndarray) -> Calls:
    places = _places(index, axis)
    return [lambda: out.__setitem__(..., values[places])]


def _scatter_add(out: np.ndarray, base: np.ndarray, axis: int, index: np.ndarray, values: np.ndarray) -> Calls:
    return [partial(out.__setitem__, ..., base), partial(np.add.at, out, _places(index, axis), values)]


def _dot(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> Calls | None:
    return [partial(left.dot, right, out)] if left.size <= LARGEST_NUMPY_MATRIX else None


def _huber_slope(out: np.ndarray, values: np.ndarray, targets: np.ndarray) -> Calls:
    low, high = np.full_like(out, -1), np.full_like(out, 1)
    clip = [partial(np.maximum, out, low, out=out), partial(np.minimum, out, high, out=out)]
    return [partial(np.subtract, values, targets, out), *clip]


def _huber(
    out: np.ndarray, values: np.ndarray, targets: np.ndarray, reduction: int = 1, beta: float = 1
) -> Calls | None:
    if reduction != UNREDUCED or beta != 1:
        return None
    slope = np.empty_like(out)
    return [*_huber_slope(slope, values, targets), lambda: np.multiply(slope, values - targets - slope / 2, out)]


def _huber_backward(
    out: np.ndarray, gradient: np.ndarray, values: np.ndarray, targets: np.ndarray, reduction: int, beta: float
) -> Calls | None:
    if reduction != UNREDUCED or beta != 1:
        return None
    return [*_huber_slope(out, values, targets), partial(np.multiply, out, gradient, out)]


def _mse(out: np.ndarray, values: np.ndarray, targets: np.ndarray, reduction: int = 1) -> Calls | None:
    if reduction != UNREDUCED:
        return None
    return [_call(np.subtract, out, values, targets), _call(np.square, out, out)]


def _mse_backward(
    out: np.ndarray, gradient: np.ndarray, values: np.ndarray, targets: np.ndarray, reduction: int
) -> Calls | None:
    if reduction != UNREDUCED:
        return None
    return [
        _call(np.subtract, out, values, targets),
        _call(np.add, out, out, out),
        _call(np.multiply, out, out, gradient),
    ]


def _clamp(out: np.ndarray, values: np.ndarray, low: Any = None, high: Any = None) -> Calls | None:
    if low is None or high is None:
        return None
    return [_call(np.maximum, out, values, low), _call(np.minimum, out, out, high)]


def _layer_norm(
    outputs: tuple[np.ndarray, ...], values: np.ndarray, _: Any, weight: Any, bias: Any, epsilon: float
) -> Calls | None:
    if values.ndim != 2 or weight is None or bias is None or weight.ndim != 1:
        return None
    out, mean, inverse_std = outputs
    share, epsilons, exponent = (np.array(value, out.dtype) for value in (1 / len(weight), epsilon, -0.5))
    return [
        *_mm(mean, values, np.full((len(weight), 1), share)),
        _call(np.subtract, out, values, mean),
        partial(np.vecdot, out, out, inverse_std[:, 0]),
        _call(np.multiply, inverse_std, inverse_std, share),
        _call(np.add, inverse_std, inverse_std, epsilons),
        _call(np.power, inverse_std, inverse_std, exponent),
        _call(np.multiply, out, out, inverse_std),
        _call(np.multiply, out, out, weight),
        _call(np.add, out, out, bias),
    ]


def _layer_norm_backward(
    outputs: tuple[Any, ...], gradient: np.ndarray, values: np.ndarray, *saved: Any
) -> Calls | None:
    _, mean, inverse_std, weight, _, are_wanted = saved
    if values.ndim != 2 or not all(are_wanted) or weight.ndim != 1:
        return None
    out, of_weight, of_bias = outputs
    normalized, slope, offset, shares = map(np.empty_like, (values, mean, mean, weight[:, None]))
    return [
        _call(np.divide, shares, weight[:, None], np.array(len(weight), weight.dtype)),
        _call(np.subtract, normalized, values, mean),
        _call(np.multiply, normalized, normalized, inverse_std),
        _call(np.multiply, out, gradient, normalized),
        *_sum(of_weight, out, [0]),
        *_sum(of_bias, gradient, [0]),
        # Normalizing discards a row's slope along itself and its mean, so its gradient has neither.
        *_mm(slope, out, shares),
        *_mm(offset, gradient, shares),
        _call(np.multiply, normalized, normalized, slope),
        _call(np.multiply, out, gradient, weight),
        _call(np.subtract, out, out, normalized),
        _call(np.subtract, out, out, offset),
        _call(np.multiply, out, out, inverse_std),
    ]


@lru_cache(16)
def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """NumPy compares with an array faster than with a number. Sharing one keeps it in the processor's cache."""
    return np.zeros(shape, dtype)


def _cat(out: np.ndarray, parts: list[np.ndarray], axis: int = 0) -> Calls:
    return [partial(np.concatenate, parts, axis, out)]


# Each takes NumPy views of the output and the arguments. It returns None to leave a case to torch.
KERNELS: dict[Any, Callable[..., Calls | None]] = {
    aten.abs.default: _elementwise(np.absolute),
    aten.add.Tensor: _elementwise(np.add),
    aten.div.Scalar: _elementwise(np.divide),
    aten.div.Tensor: _elementwise(np.divide),
    aten.clamp.Tensor: _clamp,
    aten.clamp.default: _clamp,
    aten.mul.Tensor: _elementwise(np.multiply),
    aten.neg.default: _elementwise(np.negative),
    aten.sqrt.default: _elementwise(np.sqrt),
    aten.sub.Tensor: _elementwise(np.subtract),
    aten.rsub.Scalar: lambda out, values, minuend: [partial(np.subtract, minuend, values, out)],
    aten.relu.default: lambda out, values: [partial(np.maximum, values, _zeros(values.shape, values.dtype), out=out)],
    aten.threshold_backward.default: lambda out, gradient, values, threshold: [
        partial(np.greater, values, np.array(threshold, values.dtype), out),
        partial(np.multiply, out, gradient, out),
    ],
    aten.native_layer_norm.default: _layer_norm,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten.mm.default: _mm,
    aten.addmm.default: lambda out, bias, left, right: [*_mm(out, left, right), _call(np.add, out, out, bias)],
    aten.sum.dim_IntList: _sum,
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.argmax.default: lambda out, values, axis, keep=False: [partial(values.argmax, axis, out, keepdims=keep)],
    aten.dot.default: _dot,
    aten.sum.default: _sum,
    aten.smooth_l1_loss.default: _huber,
    aten.smooth_l1_loss_backward.default: _huber_backward,
    aten.mse_loss.default: _mse,
    aten.mse_loss_backward.default: _mse_backward,
    aten.gather.default: _gather,
    aten.scatter_add.default: _scatter_add,
    aten.cat.default: _cat,
    aten.stack.default: lambda out, parts, axis=0: _cat(out, [np.expand_dims(part, axis) for part in parts], axis),
    aten._to_copy.default: lambda out, values: [partial(out.__setitem__, ..., values)],
    aten.ones_like.default: _fill(1),
    aten.new_zeros.default: _fill(0),
}
UNMARKED_VIEWS = {aten._unsafe_view.default, aten.unsafe_split.Tensor}
# These describe the output, which already exists.
OUTPUT_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format"}


def _tensors(output: Any) -> list[th.Tensor]:
    return [leaf for leaf in (output if isinstance(output, tuple | list) else [output]) if isinstance(leaf, th.Tensor)]


def may_use_blas_threads(op: Any, args: tuple, _: Any, output: Any) -> bool:
    return op in (aten.mm.default, aten.addmm.default) and len(args[-1]) * output.numel() > LARGEST_UNSHARED_PRODUCT


def calls_for(op: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> Calls:
    """What to call to bring `output` up to date after the contents of `args` have changed."""
    if op._schema.is_mutable:
        return [partial(op, *args, **kwargs)]
    outputs = _tensors(output)
    if not outputs or op.is_view or op in UNMARKED_VIEWS:  # A view follows its base by itself.
        return []
    if op in KERNELS and kwargs.keys() <= OUTPUT_OPTIONS:
        views = tree_map_only(th.Tensor, th.Tensor.numpy, (output, *args))
        if (calls := KERNELS[op](*views)) is not None:
            return calls
    if isinstance(output, th.Tensor):
        return [lambda: output.copy_(op(*args, **kwargs))]
    return [lambda: th._foreach_copy_(outputs, _tensors(op(*args, **kwargs)))]
