"""Cures for the primitives that are not one TOSA operator each. The codes stay."""

import math
from collections.abc import Container
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from requant import ops, prims
from requant.formats.tosa.encode import out_padding
from requant.formats.tosa.profile import MAX_TENSOR_LIST
from requant.ir import Array, DType, Graph, Node, Rewriter, Rule, Value, apply_rules, is_a, rewrite
from requant.legalize.movement import around
from requant.legalize.windows import picture_size
from requant.lowering.term import Term
from requant.numerics.rounding import Rounding
from requant.numerics.windows import Window
from requant.ops.shapes import with_length
from requant.prims import Fold, Function
from requant.targets.tosa.formulas import SHIFTS, concatenate, formula, recentre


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
            x = x.cut(1 + axis, 0, end)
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
    return x.cut(axis, index * size, (index + 1) * size)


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


_MOST_HEADROOM = 21  # RESCALE takes 9-bit differences only with a shift of 9 or more
_LOGICAL = (Function.AND, Function.OR, Function.XOR)


@formula
def equalize_ranks(node: Node, *operands: Term) -> Term:
    rank = node.output.rank
    x, *others = (each.reshape((1,) * (rank - len(each.shape)) + each.shape) for each in operands)
    return x.apply(node.op, *others)


def needs_int32(node: Node[prims.Combine]) -> bool:
    native = _LOGICAL if node.input.dtype is DType.BOOL else _LOGICAL + SHIFTS
    return node.input.dtype.bits < 32 and node.op.function not in native


@formula
def combine_in_int32(node: Node[prims.Combine], a: Term, b: Term) -> Term:
    return a.to(DType.INT32).apply(node.op, b.to(DType.INT32)).to(node.output.dtype)


@formula
def clip_int32_by_extremes(node: Node[prims.Clip], x: Term) -> Term:
    x = x.maximum(node.op.low) if node.op.low > x.dtype.lowest else x
    return x.minimum(node.op.high) if node.op.high < x.dtype.highest else x


@rewrite(prims.Convert)
@formula
def drop_idle_conversions(node: Node[prims.Convert], x: Term) -> Term | None:
    return x if x.dtype is node.op.to else None


@formula
def convert_by_rescale(node: Node[prims.Convert], x: Term) -> Term:
    return recentre(x, DType.INT32).to(node.op.to)


@formula
def sum_in_int32(node: Node, x: Term) -> Term:
    return x.to(DType.INT32).apply(node.op).to(x.dtype)


@formula
def argmax_of_matches(node: Node[prims.Reduce], x: Term) -> Term:
    return x.equals(x.reduce(Fold.MAX, node.op.axis)).to(DType.INT8).apply(node.op)


@rewrite(prims.Rescale)
@formula
def drop_rescales_by_one(node: Node[prims.Rescale], x: Term, *_: Term) -> Term | None:
    op = node.op
    multipliers, shifts = (value.array for value in node.inputs[1:])
    same = (op.to, op.zero, node.output.type) == (x.dtype, op.x_zero, node.input.type)
    return x if same and np.all(np.ldexp(multipliers.astype(np.float64), -shifts) == 1) else None


def _with_number(node: Node | None, function: Function) -> tuple[Value, int] | None:
    """The operands of `node`, if it combines a tensor with one constant by `function`."""
    if node is None or node.op != prims.Combine(function):
        return None
    x, other = node.inputs
    is_number = other.is_constant and other.type.size == 1 and x.shape == node.output.shape
    return (x, other.array.item()) if is_number else None


@rewrite(prims.Combine)
@formula
def widen_by_one_rescale(node: Node, x: Term, _: Term) -> Term | None:
    """Widening, centring and shifting int8 codes is one RESCALE, where it would be three steps."""
    if not (shifted := _with_number(node, Function.SHIFT_LEFT)):
        return None
    centred, left = shifted
    wide, offset = _with_number(centred.producer, Function.ADD) or (centred, 0)
    match wide.producer:
        case Node(op=prims.Convert(to=DType.INT32), inputs=(codes,)) if codes.dtype is DType.INT8:
            if 0 <= left <= _MOST_HEADROOM and -128 <= -offset <= 127:
                return recentre(Term(x.builder, codes), DType.INT32, x_zero=-offset, left=left)
    return None


@formula
def subtract_wide_zero_points(node: Node[prims.Rescale], x: Term, *scales: Term) -> Term:
    op = node.op
    return x.centred(op.x_zero).apply(replace(op, x_zero=0), *scales)


@formula
def add_wide_zero_points(node: Node[prims.Rescale], x: Term, *scales: Term) -> Term:
    op = node.op
    steps = x.apply(replace(op, to=DType.INT32, zero=0), *scales)
    low, high = max(op.to.lowest - op.zero, -(2**31)), min(op.to.highest - op.zero, 2**31 - 1)
    return steps.clip(low, high).offset(op.zero).to(op.to)


@formula
def move_signs_to_the_operand(
    node: Node[prims.Rescale], x: Term, multipliers: Term, shifts: Term
) -> Term:
    factors = node.inputs[1].array
    signed = x.centred(node.op.x_zero) * np.sign(factors)
    return signed.apply(replace(node.op, x_zero=0), abs(multipliers.to(DType.INT32)), shifts)


@formula
def round_once(node: Node[prims.Rescale], x: Term, *scales: Term) -> Term | None:
    is_double = node.op.rounding is Rounding.DOUBLE
    return x.apply(replace(node.op, rounding=Rounding.SINGLE), *scales) if is_double else None


def rounding_once(graph: Graph) -> Graph:
    """For hardware without the doubleround extension. Unlike the cures, it changes codes."""
    return apply_rules(graph, [rewrite(prims.Rescale)(round_once)])


# TOSA has two tables: 256 int8 entries, and 513 int16 ones that interpolate.


def slopes_fit(table: Array) -> bool:
    """Neighbours in an interpolated table may differ only by what int16 holds."""
    slopes = np.diff(table.astype(np.int64))
    return bool(DType.INT16.lowest <= slopes.min() and slopes.max() <= DType.INT16.highest)


@formula
def wide_entries_in_fields(node: Node, x: Term, table: Term) -> Term:
    """Each field of an entry's bits comes from an interpolated table, read exactly at its entries.

    Two fields of 16 bits serve unless one leaps from its lowest value to its highest.
    """
    entries = node.inputs[1].array.astype(np.int64)
    fields = _fields(entries, max(table.dtype.bits, 16), 16)
    if not all(slopes_fit(field) for field, _, _ in fields):
        fields = _fields(entries, table.dtype.bits, 11)
    position = x.to(DType.INT16) << 8
    parts = []
    for field, offset, lowest_bit in fields:
        found = position.apply(prims.Interpolate(), x.constant(field, DType.INT16))
        part = (found >> 7).offset(offset)
        parts.append(part << lowest_bit if lowest_bit else part)
    return reduce(add, parts).to(table.dtype)


def _fields(entries: Array, bits: int, width: int) -> list[tuple[Array, int, int]]:
    """For each field: its table, what was taken off to centre it, and its lowest bit."""
    fields = []
    for lowest_bit in range(0, bits, width):
        values, offset = entries >> lowest_bit, 0
        if lowest_bit + width < bits:  # all but the top field are unsigned
            values, offset = values % 2**width, 2 ** (width - 1)
        # Codes fall on every other entry. Midpoints between them halve the slopes.
        table = np.interp(np.arange(513) / 2, np.arange(256), values - offset)
        fields.append((np.floor(table), offset, lowest_bit))
    return fields


@formula
def gather_from_long_tables(node: Node, x: Term, table: Term) -> Term:
    return table.apply(ops.Gather(0), x.centred(DType.INT16.lowest))


@formula
def tabulate_steep_tables(node: Node[prims.Interpolate], x: Term, table: Term) -> Term:
    return x.tabulate(lambda codes: codes.apply(node.op, table))


@rewrite(ops.Reshape, ops.Pad, ops.Tile)
@formula
def drop_idle_moves(node: Node, x: Term, *_: Term) -> Term | None:
    return x if node.output.type == node.input.type else None


@rewrite(ops.Reshape)
@formula
def merge_reshapes(node: Node, x: Term) -> Term | None:
    match node.input.producer:
        case Node(op=ops.Reshape(), inputs=(source,)):
            return Term(x.builder, source).reshape(node.output.shape)
    return None


@rewrite(ops.Slice, ops.Transpose)
@formula
def drop_moves_of_scalars(node: Node, x: Term) -> Term | None:
    return None if x.shape else x


@formula
def fill_from_a_list(node: Node[ops.Pad], x: Term, fill: Term) -> Term:
    return x.apply(node.op, fill.reshape((1,)))


def has_odd_parts(node: Node) -> bool:
    count = sum(0 not in part.shape for part in node.inputs)
    return count > 0 and not 1 < count == len(node.inputs) <= MAX_TENSOR_LIST


@formula
def join_short_lists(node: Node[ops.Concat], *parts: Term) -> Term:
    kept = [part for part in parts if 0 not in part.shape]
    runs = [kept[i : i + MAX_TENSOR_LIST] for i in range(0, len(kept), MAX_TENSOR_LIST)]
    return concatenate([concatenate(run, node.op.axis) for run in runs], node.op.axis)


def has_steps(node: Node[ops.Slice]) -> bool:
    steps = [span.step for span in node.op.spans if span.step != 1]
    is_reversal = steps == [-1] and node.output.shape == node.input.shape
    return bool(steps) and 0 not in node.output.shape and not is_reversal


@formula
def slice_without_steps(node: Node[ops.Slice], x: Term) -> Term:
    """First the block that the slice spans, then each axis reversed and thinned out."""
    ranges = [span.indices(n) for span, n in zip(node.op.spans, x.shape, strict=True)]
    ends = [sorted((each[0], each[-1])) for each in ranges]
    block = ops.Slice(tuple(ops.Span(low, high + 1) for low, high in ends))
    x = x if block.shape(x.shape) == x.shape else x.apply(block)
    for axis, indices in enumerate(ranges):
        if len(indices) > 1 and indices.step < 0:
            x = x.cut(axis, None, None, -1)
        if len(indices) > 1 and abs(indices.step) > 1:
            x = _thin_out(x, axis, abs(indices.step))
    return x


def _thin_out(x: Term, axis: int, step: int) -> Term:
    """Every `step`th element, the first and the last among them."""
    outer, _, inner = around(x.shape, axis)
    rows = x.reshape((outer, x.shape[axis], inner))
    padded = rows.apply(ops.Pad(((0, 0), (0, step - 1), (0, 0))), x.like(0))
    count = padded.shape[1] // step
    kept = padded.reshape((outer, count, step * inner)).cut(2, 0, inner)
    return kept.reshape(with_length(x.shape, axis, count))


@rewrite(ops.Gather)
@formula
def tile_repeated_indices(node: Node[ops.Gather], x: Term, indices: Term) -> Term | None:
    """An enlargement by a whole factor needs no GATHER, which small NPUs lack."""
    axis = node.op.axis
    if indices.data is None or len(indices.shape) != 1 or node.op.batch_dims or 0 in x.shape:
        return None
    times = indices.shape[0] // x.shape[axis]
    if not np.array_equal(indices.data, np.arange(x.shape[axis]).repeat(times)):
        return None
    outer, _, inner = around(x.shape, axis)
    rows = x.reshape((outer * x.shape[axis], 1, inner))
    return rows.apply(ops.Tile((1, times, 1))).reshape(node.output.shape)


def picks_rows(node: Node) -> bool:
    x, indices = node.inputs
    has_form = node.op == ops.Gather(1, 1) and (x.rank, indices.rank) == (3, 2)
    return has_form and indices.dtype is DType.INT32 and x.dtype is not DType.BOOL


@formula
def gather_rows(node: Node[ops.Gather], x: Term, indices: Term) -> Term:
    op = node.op
    outer, _, inner = around(x.shape, op.axis)
    batch, picks = math.prod(x.shape[: op.batch_dims]), math.prod(indices.shape[op.batch_dims :])
    rows = x.reshape((outer, x.shape[op.axis], inner))
    rows = rows.to(DType.INT8) if x.dtype is DType.BOOL else rows
    chosen = indices.to(DType.INT32).reshape((batch, 1, picks))
    chosen = chosen.broadcast((batch, outer // max(batch, 1), picks)).reshape((outer, picks))
    return rows.apply(ops.Gather(1, 1), chosen).to(x.dtype).reshape(node.output.shape)
