"""Convolutions and pools: their windows, and the way from NCHW to NHWC and back.

`volumes` enters these readers, for three spatial dimensions too.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from requant import ops
from requant.formats.importer import DeclinedError
from requant.formats.onnx.call import OnnxCall, known_values, reads
from requant.formats.onnx.operators.elementwise import raised
from requant.ir import Quantization, Shape, Value, expect, is_a
from requant.numerics.windows import NO_PADDING, Pair, Window
from requant.passes.layout import TO_NCHW, TO_NHWC
from requant.support.limits import MAX_TENSOR_ELEMENTS

Item = TypeVar("Item")


def as_picture(n: OnnxCall, x: Value) -> Value:
    """[batch, channels, *space] as NHWC. A sequence becomes a picture of one row."""
    expect(x.rank > 2, "its input needs a batch, channels and a length")
    if x.rank > 4:
        raise DeclinedError("it has too many spatial dimensions")
    if x.rank == 4:
        return n.transpose(x, TO_NHWC)
    batch, channels, length = x.shape
    return n.reshape(n.transpose(x, (0, 2, 1)), (batch, 1, length, channels))


def from_picture(n: OnnxCall, y: Value) -> Value:
    """The NHWC `y` in the form of the node's own input."""
    if n.x.rank == 4:
        return n.transpose(y, TO_NCHW)
    batch, _, length, channels = y.shape
    return n.transpose(n.reshape(y, (batch, length, channels)), (0, 2, 1))


def pair(values: Sequence[Item], filler: Item) -> tuple[Item, Item]:
    """An entry for the height and one for the width, from an entry for each spatial axis."""
    expect(1 <= len(values) <= 2, "it needs an entry for each spatial axis")
    return (filler, values[0]) if len(values) == 1 else (values[0], values[1])


def spatial(n: OnnxCall, name: str, default: int) -> Pair:
    count = n.x.rank - 2
    values = n.attribute(name) or [default] * count
    expect(len(values) == count, f"its {name} need {count} entries")
    return pair(values, default)


def auto_pad(n: OnnxCall) -> str:
    return n.choice("auto_pad", "", ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")) or "NOTSET"


def explicit_window(n: OnnxCall, kernel: Shape) -> Window:
    count = n.x.rank - 2
    pads = (auto_pad(n) == "NOTSET" and n.attribute("pads")) or [0] * (2 * count)
    expect(len(pads) == 2 * count and len(kernel) == count, "its window does not fit its input")
    padding = pair(list(zip(pads[:count], pads[count:], strict=True)), (0, 0))
    window = Window(pair(kernel, 1), spatial(n, "strides", 1), spatial(n, "dilations", 1), padding)
    is_modest = max(*window.stride, *window.reach, *map(max, padding)) <= MAX_TENSOR_ELEMENTS
    expect(window.is_sound and is_modest, f"the window ({window}) is impossible")
    return window


def sliding_window(n: OnnxCall, kernel: Shape) -> Window:
    window, mode = explicit_window(n, kernel), auto_pad(n)
    if mode.startswith("SAME"):
        window = window.same(pair(n.x.shape[2:], 1))
    if mode == "SAME_LOWER":
        (top, bottom), (left, right) = window.padding
        window = replace(window, padding=((bottom, top), (right, left)))
    return window


def convolution(n: OnnxCall) -> Value:
    x, filters, groups = as_picture(n, n.x), _filters(n), n.attribute("group", 1)
    expect(filters.shape[1] * groups == x.shape[3], "its weights do not fit its input's channels")
    window = sliding_window(n, n.operand(1).shape[2:])
    if groups > 1 and filters.shape[1] == 1:
        op, weights = ops.DepthwiseConv2D(window), n.transpose(filters, (1, 2, 3, 0))
        return from_picture(n, n.emit(op, x, weights, *_bias(n)))
    weights = n.transpose(filters, (0, 2, 3, 1))
    return from_picture(n, n.emit(ops.Conv2D(window), x, weights, *_bias(n)))


def transposed_convolution(n: OnnxCall) -> Value:
    x, filters, groups = as_picture(n, n.x), _filters(n), n.attribute("group", 1)
    if groups != 1:
        filters = _ungrouped(n, filters, groups)
    window, size = output_geometry(n, explicit_window(n, n.operand(1).shape[2:]), x)
    weights = n.transpose(filters, (1, 2, 3, 0))
    return from_picture(n, n.emit(ops.TransposeConv2D(window, size), x, weights, *_bias(n)))


def _filters(n: OnnxCall) -> Value:
    weights = n.operand(1)
    expect(weights.rank == n.x.rank, "its weights and its input differ in rank")
    return n.reshape(weights, (*weights.shape[:2], *pair(weights.shape[2:], 1)))


def _bias(n: OnnxCall) -> list[Value]:
    """A bias's scale follows from the others, so a trained grid on it is only applied."""
    bias = n.optional(2)
    if bias is None:
        return []
    data = known_values(bias) if bias.producer else None
    return [bias if data is None else n.b.constant(data, name=bias.name)]


def output_geometry(n: OnnxCall, window: Window, x: Value) -> tuple[Window, Pair]:
    extra = spatial(n, "output_padding", 0)
    whole = [(x.shape[1 + i] - 1) * window.stride[i] + window.reach[i] + extra[i] for i in (0, 1)]
    if stated := n.attribute("output_shape"):
        size = pair(stated[2 - n.x.rank :], 1)
    elif auto_pad(n).startswith("SAME"):
        size = (x.shape[1] * window.stride[0], x.shape[2] * window.stride[1])
    else:
        return window, (whole[0] - sum(window.padding[0]), whole[1] - sum(window.padding[1]))
    totals = [max(length - kept, 0) for length, kept in zip(whole, size, strict=True)]
    rows, columns = (_halves(total, more_after=auto_pad(n) == "SAME_UPPER") for total in totals)
    return replace(window, padding=(rows, columns)), size


def _halves(total: int, *, more_after: bool) -> Pair:
    less, more = total // 2, total - total // 2
    return (less, more) if more_after else (more, less)


def _ungrouped(n: OnnxCall, filters: Value, groups: int) -> Value:
    """[in, out / groups, height, width] as [in, out, height, width], zero between the groups."""
    inputs, outputs, *kernel = filters.shape
    expect(groups > 0 and inputs % groups == 0, "its channels do not divide into groups")
    shape = (inputs, outputs * groups, *kernel)
    n.b.allot(filters.dtype, shape)
    dense = np.zeros((groups, inputs // groups, groups, outputs, *kernel), np.float32)
    diagonal = np.arange(groups)
    dense[diagonal, :, diagonal] = n.constant(1).reshape(groups, -1, outputs, *kernel)
    weights = n.b.constant(dense.reshape(shape), name=filters.name)
    if not is_a(filters.producer, ops.FakeQuant):
        return weights
    snap = filters.producer.op
    grid = snap.grid
    if grid.axis == 1:
        grid = Quantization(grid.scales * groups, grid.zero_points * groups, 1)
    return n.b.add(replace(snap, grid=grid), weights)


@reads("GlobalAveragePool", "GlobalMaxPool")
def global_pool(n: OnnxCall) -> Value:
    reduction = ops.Mean if n.kind == "GlobalAveragePool" else ops.ReduceMax
    return n.emit(reduction(tuple(range(2, n.x.rank)), keep_dims=True), n.x)


def max_pool(n: OnnxCall) -> Value:
    x = as_picture(n, n.x)
    return from_picture(n, n.emit(ops.MaxPool(_with_ceiling(n, _window(n), x)), x))


def average_pool(n: OnnxCall) -> Value:
    x = as_picture(n, n.x)
    return from_picture(n, _average(n, x, counts_padding=n.attribute("count_include_pad", 0)))


def lp_pool(n: OnnxCall) -> Value:
    x, power = as_picture(n, n.x), n.attribute("p", 2)
    window = _with_ceiling(n, _window(n), x)
    padded = _padded(n, raised(n, n.emit(ops.Abs(), x), power), window)
    means = n.emit(ops.AveragePool(window.valid()), padded)
    return from_picture(n, raised(n, n.scaled(means, math.prod(window.kernel)), 1 / power))


def _window(n: OnnxCall) -> Window:
    window = sliding_window(n, tuple(n.attribute("kernel_shape", ())))
    if window.reach != window.kernel:
        raise DeclinedError("a dilated pool is not supported")
    return replace(window, dilation=(1, 1))


def _average(n: OnnxCall, x: Value, *, counts_padding: bool) -> Value:
    stated = _window(n)
    window = _with_ceiling(n, stated, x)
    if counts_padding:
        # What rounding up adds is never counted, so it alone stays the pool's own padding.
        rows, columns = (window.padding[i][1] - stated.padding[i][1] for i in (0, 1))
        x, window = _padded(n, x, stated), replace(window, padding=((0, rows), (0, columns)))
    return n.emit(ops.AveragePool(window), x)


def _padded(n: OnnxCall, x: Value, window: Window) -> Value:
    if window.padding == NO_PADDING:
        return x
    return n.emit(ops.Pad(((0, 0), *window.padding, (0, 0))), x)


def _with_ceiling(n: OnnxCall, window: Window, x: Value) -> Window:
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
