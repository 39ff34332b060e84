"""Convolutions, matrix products and pools in the forms and types that TOSA has."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from requant import ops, prims
from requant.formats.tosa.encode import out_padding
from requant.ir import DType, Node, Rewriter, Rule, Value, is_a, rewrite
from requant.legalize.windows import picture_size
from requant.lowering.term import Term
from requant.numerics.windows import Window
from requant.targets.tosa.legalize.rules import along, concatenate, formula, recentre


@formula
def accumulate_int16_in_48_bits(
    node: Node[prims.Product], x: Term, weights: Term, *bias: Term
) -> Term:
    wide = replace(node.op, accumulator=DType.INT64)
    return recentre(x.apply(wide, weights, *(each.to(DType.INT64) for each in bias)), DType.INT32)


@formula
def multiply_like_types(node: Node[prims.MatMul], a: Term, b: Term) -> Term:
    return a.apply(replace(node.op, weight_zero=0), b.centred(node.op.weight_zero).to(a.dtype))


def _ends(node: Node[ops.Windowed]) -> list[int]:
    """Along each axis, where in the unpadded input the last window ends."""
    window, sizes = node.op.window, picture_size(node.output)
    axes = zip(sizes, window.stride, window.reach, window.padding, strict=True)
    return [(size - 1) * stride + reach - before for size, stride, reach, (before, _) in axes]


def leaves_a_remainder(node: Node[ops.Windowed]) -> bool:
    if isinstance(node.op, prims.TransposeConv):
        return False
    axes = zip(_ends(node), picture_size(node.input), node.op.window.padding, strict=True)
    return any(end <= 0 or end != length + after for end, length, (_, after) in axes)


@formula
def end_with_the_last_window(node: Node[ops.Windowed], x: Term, *others: Term) -> Term:
    """What no window reaches is taken away."""
    window, padding = node.op.window, []
    for axis, end in enumerate(_ends(node)):
        before = window.padding[axis][0]
        if end <= 0:  # a convolution that reads nothing but padding along this axis
            amounts = tuple((before if each == 1 + axis else 0, 0) for each in range(4))
            assert isinstance(node.op, prims.Product)
            x = x.apply(ops.Pad(amounts), x.like(node.op.x_zero))
            before, end = 0, end + before
        if end < x.shape[1 + axis]:
            x = along(x, 1 + axis, 0, end)
        padding.append((before, max(end - x.shape[1 + axis], 0)))
    exact = replace(window, padding=(padding[0], padding[1]))
    return x.apply(replace(node.op, window=exact), *others)


@formula
def divide_large_windows(node: Node[prims.WindowAverage], x: Term) -> Term:
    window = node.op.window
    ones = x.constant(np.ones((1, *window.kernel, x.shape[3])), DType.INT8)
    total = x.apply(
        prims.DepthwiseConv(window), ones, x.constant(np.zeros(x.shape[3]), DType.INT32)
    )
    counts = window.counts((x.shape[1], x.shape[2]))
    half = total.like(counts // 2).where(total >= 0, -(counts // 2))
    return (total + half).divide(counts).to(x.dtype)


def group_count(node: Node | None) -> int:
    if not is_a(node, prims.Conv):
        return 1
    return node.input.shape[3] // node.inputs[1].shape[3]


@formula
def groups_of_one_are_depthwise(node: Node[prims.Conv], x: Term, weights: Term, bias: Term) -> Term:
    op = prims.DepthwiseConv(**vars(node.op))
    return x.apply(op, weights.transpose((3, 1, 2, 0)), bias)


def _group(x: Term, axis: int, index: int, groups: int) -> Term:
    size = x.shape[axis] // groups
    return along(x, axis, index * size, (index + 1) * size)


def _sums_by_group(conv: Node, like: Term) -> list[Term]:
    x, weights, bias = (Term(like.builder, value) for value in conv.inputs)
    n = group_count(conv)
    return [
        _group(x, 3, i, n).apply(conv.op, _group(weights, 0, i, n), _group(bias, 0, i, n))
        for i in range(n)
    ]


@formula
def rescale_each_group(node: Node[prims.Rescale], total: Term, *scales: Term) -> Term:
    """Groups are joined only after their rescales, as 48-bit sums cannot be concatenated."""
    conv = node.input.producer
    assert conv is not None
    n = group_count(conv)
    parts = [
        part.apply(node.op, *(_group(each, 0, i, n) if each.shape else each for each in scales))
        for i, part in enumerate(_sums_by_group(conv, total))
    ]
    return concatenate(parts, 3)


@formula
def convolve_each_group(node: Node, x: Term, *_: Term) -> Term:
    return concatenate(_sums_by_group(node, x), 3)


@formula
def spread_dilated_taps(
    node: Node[prims.TransposeConv], x: Term, weights: Term, bias: Term
) -> Term:
    window = node.op.window
    spread = np.full((weights.shape[0], *window.reach, weights.shape[3]), node.op.weight_zero)
    spread[:, :: window.dilation[0], :: window.dilation[1]] = weights.data
    dense = replace(window, kernel=window.reach, dilation=(1, 1))
    return x.apply(replace(node.op, window=dense), weights.like(spread), bias)


def cuts_a_whole_kernel(node: Node[prims.TransposeConv]) -> bool:
    edges = np.reshape(out_padding(node), (2, 2))
    return bool(np.any(np.negative(node.op.window.kernel) >= edges.T))


@formula
def cut_less_than_a_kernel(
    node: Node[prims.TransposeConv], x: Term, weights: Term, bias: Term
) -> Term:
    """Empty taps widen the kernel."""
    window = node.op.window
    edges = np.reshape(out_padding(node), (2, 2))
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
    def pack(node: Node[prims.Product], b: Rewriter) -> Value | None:
        x, weights, bias = node.inputs
        if node.layer not in layers or (x.dtype, weights.dtype) != (DType.INT8, DType.INT8):
            return None
        fits = weights.array.min() >= -7 and weights.array.max() <= 7  # TOSA's int4 has no -8
        packed = b.constant(weights.array, DType.INT4)
        return b.add(node.op, x, packed, bias) if fits and not node.op.weight_zero else None

    return pack
