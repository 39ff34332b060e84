"""Resizes: rows and columns are picked by constant indices, and blended by constant weights."""

from itertools import product
from typing import NamedTuple

import numpy as np

from requant import ops
from requant.ir import Array, DType, Node
from requant.lowering.arithmetic import Arithmetic
from requant.lowering.fixed_point import shift_ties_away
from requant.lowering.registry import on_anything, on_codes
from requant.lowering.term import Term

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

    def apply(self, x: Term) -> Term:
        """The result has ten more fraction bits."""
        first, second = (
            x.take(indices, self.axis).to(DType.INT32) * weights
            for indices, weights in self.shares(_ONE)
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
