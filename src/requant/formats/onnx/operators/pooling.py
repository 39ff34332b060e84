"""Pools, over one or two spatial dimensions, and global ones over any number."""

import math
from dataclasses import replace

from requant import ops
from requant.formats.onnx.call import Call, reads
from requant.formats.onnx.operators.arithmetic import raised
from requant.formats.onnx.operators.sliding import as_picture, from_picture, sliding_window
from requant.formats.onnx.tensors import Declined
from requant.ir import Value
from requant.numerics.windows import NO_PADDING, Pair, Window


@reads("GlobalAveragePool", "GlobalMaxPool")
def global_pool(n: Call) -> Value:
    reduction = ops.Mean if n.kind == "GlobalAveragePool" else ops.ReduceMax
    return n.emit(reduction(tuple(range(2, n.x.rank)), keep_dims=True), n.x)


@reads("MaxPool")
def max_pool(n: Call) -> Value:
    x = as_picture(n, n.x)
    return from_picture(n, n.emit(ops.MaxPool(_with_ceiling(n, _window(n), x)), x))


@reads("AveragePool")
def average_pool(n: Call) -> Value:
    x = as_picture(n, n.x)
    return from_picture(n, _average(n, x, counts_padding=n.attribute("count_include_pad", 0)))


@reads("LpPool")
def lp_pool(n: Call) -> Value:
    x, power = as_picture(n, n.x), n.attribute("p", 2)
    window = _with_ceiling(n, _window(n), x)
    padded = _padded(n, raised(n, n.emit(ops.Abs(), x), power), window)
    means = n.emit(ops.AveragePool(window.valid()), padded)
    return from_picture(n, raised(n, n.scaled(means, math.prod(window.kernel)), 1 / power))


def _window(n: Call) -> Window:
    window = sliding_window(n, tuple(n.attribute("kernel_shape", ())))
    if window.reach != window.kernel:
        raise Declined("a dilated pool is not supported")
    return replace(window, dilation=(1, 1))


def _average(n: Call, x: Value, *, counts_padding: bool) -> Value:
    stated = _window(n)
    window = _with_ceiling(n, stated, x)
    if counts_padding:
        # What rounding up adds is never counted, so it alone stays the pool's own padding.
        rows, columns = (window.padding[i][1] - stated.padding[i][1] for i in (0, 1))
        x, window = _padded(n, x, stated), replace(window, padding=((0, rows), (0, columns)))
    return n.emit(ops.AveragePool(window), x)


def _padded(n: Call, x: Value, window: Window) -> Value:
    if window.padding == NO_PADDING:
        return x
    return n.emit(ops.Pad(((0, 0), *window.padding, (0, 0))), x)


def _with_ceiling(n: Call, window: Window, x: Value) -> Window:
    """In ceil mode a last, partial window counts, if it starts before the input's end."""
    if not n.attribute("ceil_mode"):
        return window

    def widened(axis: int) -> Pair:
        (before, after), stride = window.padding[axis], window.stride[axis]
        length = before + x.shape[1 + axis]
        last_start = -((window.kernel[axis] - length - after) // stride) * stride
        reaches = last_start + window.kernel[axis] - length
        return before, (reaches if last_start < length else after)

    return replace(window, padding=(widened(0), widened(1)))
