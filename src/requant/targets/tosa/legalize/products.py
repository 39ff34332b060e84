"""Convolutions, matrix products and pools in the forms and types that TOSA has."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from requant import ops, prims
from requant.formats.tosa.encode import out_padding
from requant.formats.tosa.profile import averages_exactly
from requant.ir import DType, Node, Rewriter, Rule, Value, rewrite
from requant.lowering.term import Term
from requant.numerics.windows import Window
from requant.targets.tosa.legalize.rules import along, concatenate, legalization, recentre


@legalization(prims.Product)
def accumulate_int16_in_48_bits(node: Node, x: Term, weights: Term, *bias: Term) -> Term | None:
    if x.dtype is not DType.INT16 or node.op.accumulator is DType.INT64:
        return None
    wide = replace(node.op, accumulator=DType.INT64)
    return recentre(x.apply(wide, weights, *(each.to(DType.INT64) for each in bias)), DType.INT32)


@legalization(prims.MatMul)
def multiply_like_types(node: Node, a: Term, b: Term) -> Term | None:
    if (a.dtype, b.dtype) != (DType.INT16, DType.INT8):
        return None
    return a.apply(replace(node.op, weight_zero=0), b.centred(node.op.weight_zero).to(a.dtype))


@legalization(prims.Conv, prims.DepthwiseConv, prims.WindowMax, prims.WindowAverage)
def end_with_the_last_window(node: Node, x: Term, *others: Term) -> Term | None:
    """Strides must divide the padded input exactly. What no window reaches is taken away."""
    window: Window = node.op.window
    padding = []
    for axis, (before, _) in enumerate(window.padding):
        end = (node.output.shape[1 + axis] - 1) * window.stride[axis] + window.reach[axis] - before
        if end <= 0:  # a convolution that reads nothing but padding along this axis
            amounts = tuple((before if each == 1 + axis else 0, 0) for each in range(4))
            x = x.apply(ops.Pad(amounts), x.like(node.op.x_zero))
            before, end = 0, end + before
        if end < x.shape[1 + axis]:
            x = along(x, 1 + axis, 0, end)
        padding.append((before, max(end - x.shape[1 + axis], 0)))
    exact = replace(window, padding=(padding[0], padding[1]))
    unchanged = exact == window and x.shape == node.input.shape
    return None if unchanged else x.apply(replace(node.op, window=exact), *others)


@legalization(prims.WindowAverage)
def divide_large_windows(node: Node, x: Term) -> Term | None:
    window: Window = node.op.window
    if averages_exactly(window, x.dtype) or x.dtype.bits > 16:
        return None
    ones = x.constant(np.ones((1, *window.kernel, x.shape[3])), DType.INT8)
    total = x.apply(
        prims.DepthwiseConv(window), ones, x.constant(np.zeros(x.shape[3]), DType.INT32)
    )
    counts = window.counts((x.shape[1], x.shape[2]))
    half = total.like(counts // 2).where(total >= 0, -(counts // 2))
    return (total + half).divide(counts).to(x.dtype)


def _groups(node: Node) -> int:
    if not isinstance(node.op, prims.Conv):
        return 1
    return node.input.shape[3] // node.inputs[1].shape[3]


@legalization(prims.Conv)
def groups_of_one_are_depthwise(node: Node, x: Term, weights: Term, bias: Term) -> Term | None:
    if _groups(node) == 1 or weights.shape[3] > 1:
        return None
    op = prims.DepthwiseConv(**vars(node.op))
    return x.apply(op, weights.transpose((3, 1, 2, 0)), bias)


def _group(x: Term, axis: int, index: int, groups: int) -> Term:
    size = x.shape[axis] // groups
    return along(x, axis, index * size, (index + 1) * size)


def _sums_by_group(conv: Node, like: Term) -> list[Term]:
    x, weights, bias = (Term(like.builder, value) for value in conv.inputs)
    n = _groups(conv)
    return [
        _group(x, 3, i, n).apply(conv.op, _group(weights, 0, i, n), _group(bias, 0, i, n))
        for i in range(n)
    ]


@legalization(prims.Rescale)
def rescale_each_group(node: Node, total: Term, *scales: Term) -> Term | None:
    """Groups are joined only after their rescales, as 48-bit sums cannot be concatenated."""
    conv = node.input.producer
    if conv is None or (n := _groups(conv)) == 1:
        return None
    parts = [
        part.apply(node.op, *(_group(each, 0, i, n) if each.shape else each for each in scales))
        for i, part in enumerate(_sums_by_group(conv, total))
    ]
    return concatenate(parts, 3)


@legalization(prims.Conv)
def convolve_each_group(node: Node, x: Term, *_: Term) -> Term | None:
    return concatenate(_sums_by_group(node, x), 3) if _groups(node) > 1 else None


@legalization(prims.TransposeConv)
def spread_dilated_taps(node: Node, x: Term, weights: Term, bias: Term) -> Term | None:
    window: Window = node.op.window
    if window.dilation == (1, 1):
        return None
    spread = np.full((weights.shape[0], *window.reach, weights.shape[3]), node.op.weight_zero)
    spread[:, :: window.dilation[0], :: window.dilation[1]] = weights.data
    dense = replace(window, kernel=window.reach, dilation=(1, 1))
    return x.apply(replace(node.op, window=dense), weights.like(spread), bias)


@legalization(prims.TransposeConv)
def cut_less_than_a_kernel(node: Node, x: Term, weights: Term, bias: Term) -> Term | None:
    """No edge of the result may lose a whole kernel's width. Empty taps widen the kernel."""
    window: Window = node.op.window
    edges = np.reshape(out_padding(node), (2, 2))
    if np.all(np.negative(window.kernel) < edges.T):
        return None
    amounts, padding = [], []
    for axis, (before, after) in enumerate(edges.tolist()):
        kernel = window.kernel[axis]
        ahead, behind = max(1 - after - kernel, 0), max(1 - before - kernel, 0)
        amounts.append((ahead, behind))
        padding.append((ahead - before, 0))
    wider = weights.apply(ops.Pad(((0, 0), *amounts, (0, 0))), weights.like(node.op.weight_zero))
    grown = Window(
        (wider.shape[1], wider.shape[2]), window.stride, padding=(padding[0], padding[1])
    )
    return x.apply(replace(node.op, window=grown), wider, bias)


def restore_int4(layers: Container[str]) -> Rule:
    """Primitives hold int4 weights in int8. TOSA packs them, where the data has 8 bits."""

    @rewrite(prims.Conv, prims.DepthwiseConv, prims.TransposeConv)
    def pack(node: Node, b: Rewriter) -> Value | None:
        x, weights, bias = node.inputs
        if node.layer not in layers or (x.dtype, weights.dtype) != (DType.INT8, DType.INT8):
            return None
        fits = weights.array.min() >= -7 and weights.array.max() <= 7  # TOSA's int4 has no -8
        packed = b.constant(weights.array, DType.INT4)
        return b.add(node.op, x, packed, bias) if fits and not node.op.weight_zero else None

    return pack


RULES = (
    accumulate_int16_in_48_bits,
    multiply_like_types,
    divide_large_windows,
    end_with_the_last_window,
    groups_of_one_are_depthwise,
    rescale_each_group,
    spread_dilated_taps,
    cut_less_than_a_kernel,
)
