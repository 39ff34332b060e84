"""Operators that move or blend codes. With one old exception, the kernels pay no heed to scales."""

from functools import partial
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import numpy as np

from requant import ops
from requant.ir import Array, DType, Node, Value
from requant.lowering.arithmetic import Arithmetic
from requant.lowering.fixed_point import shift_ties_away
from requant.lowering.registry import (
    on_anything,
    on_codes,
    require_codes,
    require_one_scale,
    require_one_type,
    require_same_scale,
)
from requant.lowering.scaling import checked
from requant.lowering.term import Term
from requant.numerics.rounding import round_half_away
from requant.numerics.tables import all_codes
from requant.numerics.windows import Pair
from requant.ops.movement import Shuffle


@on_anything.register(ops.Reshape, ops.Transpose, ops.Slice, ops.Tile, ops.Gather)
def primitive(node: Node, _: Arithmetic, x: Term, *indices: Term) -> Term:
    return x.emit(node.op, *indices)


@on_anything.register(ops.Select)
def select(node: Node, _: Arithmetic, if_true: Term, if_false: Term, condition: Term) -> Term:
    require_one_type(if_true, if_false)
    return if_true.emit(node.op, if_false, condition)


@on_anything.register(ops.Concat)
def concat(node: Node, _: Arithmetic, *parts: Term) -> Term:
    require_one_type(*parts)
    output = node.output
    if output.dtype is DType.UINT8 and output.is_quantized:
        parts = tuple(map(partial(_rescale_part, output), node.inputs, parts))
    elif output.dtype is DType.INT8:
        require_same_scale(output, *node.inputs)
    return parts[0].emit(node.op, *parts[1:])


def _rescale_part(output: Value, source: Value, part: Term) -> Term:
    """The uint8 kernel brings each part to the output's scale, in float32."""
    if source.type.quantization in (None, output.quantization):
        return part
    require_codes(source, output)
    ratio = source.scale * (1 / np.float32(output.scale))
    checked(ratio, limit=2**22)
    steps = round_half_away(all_codes(DType.UINT8) * ratio + -source.zero_point * ratio)
    return part.look_up(np.clip(steps + output.zero_point, 0, 255).astype(np.uint8))


@on_anything.register(ops.Pad)
def pad(node: Node[ops.Pad], _: Arithmetic, x: Term, fill: Term | None = None) -> Term:
    if fill is None:
        return _pad_with_zero(x, node.op.amounts, node.output)
    require_one_type(x, fill)
    require_same_scale(node.output, node.inputs[1])
    return x.emit(node.op, fill)


def _pad_with_zero(x: Term, amounts: tuple[Pair, ...], output: Value) -> Term:
    if output.is_quantized:
        require_one_scale(output)
    return x.apply(ops.Pad(amounts), x.like(output.zero_point if output.is_quantized else 0))


@on_anything.register(ops.MirrorPad)
def mirror_pad(node: Node[ops.MirrorPad], _: Arithmetic, x: Term) -> Term:
    for axis, amounts in enumerate(node.op.amounts):
        along_axis = ops.MirrorPad((amounts,), node.op.repeat_edge)
        x = x.take(along_axis.evaluate(np.arange(x.shape[axis])), axis)
    return x


@on_anything.register(ops.Split)
def split(node: Node[ops.Split], _: Arithmetic, x: Term) -> list[Term]:
    bounds = pairwise(accumulate(node.op.lengths, initial=0))
    return [x.cut(node.op.axis, start, stop) for start, stop in bounds]


@on_anything.register(ops.Broadcast)
def broadcast(node: Node, _: Arithmetic, x: Term) -> Term:
    return x.broadcast(node.output.shape)


def _shuffled(x: Term, shuffle: Shuffle) -> Term:
    return x.reshape(shuffle.split).transpose(shuffle.order).reshape(shuffle.merged)


@on_anything.register(ops.SpaceToDepth, ops.DepthToSpace)
def depth_shuffle(node: Node[ops.SpaceToDepth | ops.DepthToSpace], _: Arithmetic, x: Term) -> Term:
    return _shuffled(x, node.op.shuffle(x.shape))


@on_anything.register(ops.SpaceToBatch)
def space_to_batch(node: Node[ops.SpaceToBatch], _: Arithmetic, x: Term) -> Term:
    if np.any(node.op.margins):
        x = _pad_with_zero(x, node.op.amounts, node.output)
    return _shuffled(x, node.op.shuffle(x.shape))


@on_anything.register(ops.BatchToSpace)
def batch_to_space(node: Node[ops.BatchToSpace], _: Arithmetic, x: Term) -> Term:
    whole = _shuffled(x, node.op.shuffle(x.shape))
    spans = tuple(ops.Span(before, -after or None) for before, after in node.op.amounts)
    return whole.apply(ops.Slice(spans)) if np.any(node.op.margins) else whole


_BITS = 10
_ONE = 1 << _BITS


@on_anything.register(ops.ResizeNearest)
def nearest(node: Node[ops.ResizeNearest], _: Arithmetic, x: Term) -> Term:
    for axis in (2, 1):
        x = x.take(node.op.sources(x.shape[axis], node.output.shape[axis]), axis)
    return x


class Blend(NamedTuple):
    """For each output pixel along `axis`: the two that it lies between, and the second's share."""

    axis: int
    before: Array
    after: Array
    share: Array

    def shares(self, whole: int) -> list[tuple[Array, Array]]:
        """Both neighbours' indices, each with weights that broadcast against a picture."""
        share = self.share.reshape(-1, *[1] * (3 - self.axis))
        return [(self.before, whole - share), (self.after, share)]

    def apply(self, x: Term, whole: int = _ONE) -> Term:
        """The result is in the unit of the shares, of which `whole` make one."""
        first, second = (
            x.take(indices, self.axis).to(DType.INT32) * weights
            for indices, weights in self.shares(whole)
        )
        return first + second


@on_codes.register(ops.ResizeBilinear)
def bilinear(node: Node[ops.ResizeBilinear], _: Arithmetic, x: Term) -> Term:
    """The kernel rounds once, ties away, so blending one axis after the other changes nothing."""
    if x.dtype is DType.UINT8:
        return _bilinear_in_float(node, x)
    rows, columns = (_integer_blend(node, axis) for axis in (1, 2))
    wide = columns.apply(x)
    if x.dtype is DType.INT8:
        return shift_ties_away(rows.apply(wide), 2 * _BITS).to(x.dtype)
    # 16-bit codes with 20 fraction bits overflow int32, so the lowest ten bits travel apart.
    high, low = rows.apply(wide >> _BITS), rows.apply(wide & (_ONE - 1))
    sign = (high + (low >> _BITS)) >> 31
    return (high + ((low + sign) >> _BITS)).shift_ties_up(_BITS).to(x.dtype)


def _positions(node: Node[ops.ResizeBilinear], axis: int) -> Array:
    """In 1,024ths of a pixel, from a stride that is itself rounded to those."""
    op = node.op
    length, resized = node.input.shape[axis], node.output.shape[axis]
    corners = op.align_corners and resized > 1
    stride = (_ONE * (length - corners) + (resized - corners) // 2) // (resized - corners)
    return np.arange(resized) * stride + (stride // 2 - _ONE // 2 if op.half_pixel else 0)


def reads_past_the_edge(node: Node[ops.ResizeBilinear]) -> bool:
    """Whether the integer kernel's rounded stride adds up to a pixel beyond the input."""
    return any(_positions(node, axis)[-1] >= node.input.shape[axis] * _ONE for axis in (1, 2))


def overrun_fault(node: Node[ops.ResizeBilinear]) -> str | None:
    if node.input.dtype is not DType.UINT8 and reads_past_the_edge(node):
        return "the integer kernel reads past the edge of a picture that is enlarged so much"
    return None


def _integer_blend(node: Node[ops.ResizeBilinear], axis: int) -> Blend:
    last = node.input.shape[axis] - 1
    before, share = np.divmod(np.clip(_positions(node, axis), 0, last * _ONE), _ONE)
    return Blend(axis, before, np.minimum(before + 1, last), share)


def _bilinear_in_float(node: Node[ops.ResizeBilinear], x: Term) -> Term:
    """The uint8 kernel sums four float32 products in this order, adds a half and truncates."""
    rows, columns = (_float_blend(node, axis) for axis in (1, 2))
    corners = [
        x.take(row, 1).take(column, 2).to(DType.FLOAT32) * row_share * column_share
        for (column, column_share), (row, row_share) in product(columns.shares(1), rows.shares(1))
    ]
    # The sum may round on gaining the half. Losing it again is exact, and the conversion rounds.
    return (sum(corners[1:], corners[0]) + 0.5 - 0.5).to(DType.UINT8)


def _float_blend(node: Node[ops.ResizeBilinear], axis: int) -> Blend:
    op = node.op
    length = node.input.shape[axis]
    positions = op.positions(length, node.output.shape[axis]) - np.float32(op.half_pixel / 2)
    before, after = np.clip([np.floor(positions), np.ceil(positions)], 0, length - 1)
    return Blend(axis, before, after, positions - before)
