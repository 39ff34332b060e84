"""Convolutions, over one or two spatial dimensions."""

from dataclasses import replace

import numpy as np

from requant import ops
from requant.formats.onnx.call import Call, known_values, reads
from requant.formats.onnx.operators.sliding import (
    as_picture,
    auto_pad,
    explicit_window,
    from_picture,
    pair,
    sliding_window,
    spatial,
)
from requant.ir import Quantization, Value, expect
from requant.numerics.windows import Pair, Window


@reads("Conv")
def convolution(n: Call) -> Value:
    x, filters, groups = as_picture(n, n.x), _filters(n), n.attribute("group", 1)
    expect(filters.shape[1] * groups == x.shape[3], "its weights do not fit its input's channels")
    window = sliding_window(n, n.operand(1).shape[2:])
    if groups > 1 and filters.shape[1] == 1:
        op, weights = ops.DepthwiseConv2D(window), n.transpose(filters, (1, 2, 3, 0))
        return from_picture(n, n.emit(op, x, weights, *_bias(n)))
    weights = n.transpose(filters, (0, 2, 3, 1))
    return from_picture(n, n.emit(ops.Conv2D(window), x, weights, *_bias(n)))


@reads("ConvTranspose")
def transposed_convolution(n: Call) -> Value:
    x, filters, groups = as_picture(n, n.x), _filters(n), n.attribute("group", 1)
    if groups != 1:
        filters = _ungrouped(n, filters, groups)
    window, size = _output_geometry(n, explicit_window(n, n.operand(1).shape[2:]), x)
    weights = n.transpose(filters, (1, 2, 3, 0))
    return from_picture(n, n.emit(ops.TransposeConv2D(window, size), x, weights, *_bias(n)))


def _filters(n: Call) -> Value:
    weights = n.operand(1)
    expect(weights.rank == n.x.rank, "its weights and its input differ in rank")
    return n.reshape(weights, (*weights.shape[:2], *pair(weights.shape[2:], 1)))


def _bias(n: Call) -> list[Value]:
    """A bias's scale follows from the others, so a trained grid on it is only applied."""
    bias = n.optional(2)
    if bias is None:
        return []
    data = known_values(bias) if bias.producer else None
    return [bias if data is None else n.b.constant(data, name=bias.name)]


def _output_geometry(n: Call, window: Window, x: Value) -> tuple[Window, Pair]:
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


def _ungrouped(n: Call, filters: Value, groups: int) -> Value:
    """[in, out / groups, height, width] as [in, out, height, width], zero between the groups."""
    inputs, outputs, *kernel = filters.shape
    expect(groups > 0 and inputs % groups == 0, "its channels do not divide into groups")
    shape = (inputs, outputs * groups, *kernel)
    n.b.allot(filters.dtype, shape)
    dense = np.zeros((groups, inputs // groups, groups, outputs, *kernel), np.float32)
    diagonal = np.arange(groups)
    dense[diagonal, :, diagonal] = n.constant(1).reshape(groups, -1, outputs, *kernel)
    weights = n.b.constant(dense.reshape(shape), name=filters.name)
    if filters.producer is None:
        return weights
    snap: ops.FakeQuant = filters.producer.op
    grid = snap.grid
    if grid.axis == 1:
        grid = Quantization(grid.scales * groups, grid.zero_points * groups, 1)
    return n.b.add(replace(snap, grid=grid), weights)
