"""The codes that each value of a graph of primitives can take, whatever the inputs are."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from requant import ops, prims
from requant.ir import Array, DType, Graph, Node, Registry, Value
from requant.numerics.rounding import Rounding
from requant.prims import Fold, Function


class CodeRange(NamedTuple):
    """Both ends are included."""

    low: int
    high: int

    @classmethod
    def of_type(cls, dtype: DType) -> "CodeRange":
        return cls(0, 1) if dtype is DType.BOOL else cls(dtype.lowest, dtype.highest)

    @classmethod
    def around(cls, *points: int) -> "CodeRange":
        return cls(int(min(points)), int(max(points)))

    def within(self, other: "CodeRange") -> bool:
        return other.low <= self.low and self.high <= other.high

    def fits(self, dtype: DType) -> bool:
        return self.within(CodeRange.of_type(dtype))

    def moved(self, offset: int) -> "CodeRange":
        return CodeRange(self.low + offset, self.high + offset)

    def times(self, factor: int) -> "CodeRange":
        return CodeRange.around(self.low * factor, self.high * factor)

    def clipped(self, low: int, high: int) -> "CodeRange":
        return CodeRange(*(min(max(end, low), high) for end in self))

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)


Bounds = Mapping[Value, CodeRange]


def value_bounds(graph: Graph) -> dict[Value, CodeRange]:
    """An interval for every value that is not float."""
    bounds = {value: _own_bounds(value) for value in graph.values() if not value.dtype.is_float}
    for node in graph.nodes:
        unwrapped = unwrapped_bounds(node, bounds)
        if unwrapped is None:
            continue
        if isinstance(node.op, prims.Rescale):
            unwrapped = unwrapped.clipped(*bounds[node.output])
        if unwrapped.fits(node.output.dtype):
            bounds[node.output] = unwrapped
    return bounds


def unwrapped_bounds(node: Node, bounds: Bounds) -> CodeRange | None:
    """A node's result before it wraps or saturates to its type, where anything is known of it."""
    rule = _RULES.find(node.op)
    integral = all(value in bounds for value in node.inputs + node.outputs)
    return rule(node, *(bounds[value] for value in node.inputs)) if rule and integral else None


def _own_bounds(value: Value) -> CodeRange:
    if value.is_constant and value.array.size:
        return CodeRange.around(value.array.min(), value.array.max())
    return CodeRange.of_type(value.dtype)


_RULES: Registry[Callable[..., CodeRange | None]] = Registry()


@_RULES.register(ops.Reshape, ops.Transpose, ops.Slice, ops.Tile, ops.Gather)
@_RULES.register(prims.WindowMax, prims.WindowAverage)
def _like_first(node: Node, x: CodeRange, *_: CodeRange) -> CodeRange:
    return x


@_RULES.register(ops.Concat, ops.Select)
def _like_any(node: Node, *operands: CodeRange) -> CodeRange:
    sources = operands[:2] if isinstance(node.op, ops.Select) else operands
    return CodeRange.around(*(end for source in sources for end in source))


@_RULES.register(ops.Pad)
def _pad(node: Node, x: CodeRange, fill: CodeRange | None = None) -> CodeRange | None:
    return CodeRange.around(*x, *fill) if fill else None


@_RULES.register(prims.Convert)
def _convert(node: Node, x: CodeRange) -> CodeRange | None:
    return None if node.output.dtype is DType.BOOL else x


@_RULES.register(prims.Clip)
def _clip(node: Node[prims.Clip], x: CodeRange) -> CodeRange:
    return x.clipped(node.op.low, node.op.high)


@_RULES.register(prims.Lookup)
def _lookup(node: Node, x: CodeRange, table: CodeRange) -> CodeRange:
    return table


@_RULES.register(prims.Interpolate)
def _interpolate(node: Node, x: CodeRange, table: CodeRange) -> CodeRange:
    return table.times(128)


@_RULES.register(prims.LeadingZeros)
def _leading_zeros(node: Node, x: CodeRange) -> CodeRange:
    if x.low < 0:
        return CodeRange(0, 32)
    return CodeRange(32 - x.high.bit_length(), 32 - x.low.bit_length())


@_RULES.register(prims.Reduce)
def _reduce(node: Node[prims.Reduce], x: CodeRange) -> CodeRange:
    length = node.input.shape[node.op.axis]
    if node.op.fold is Fold.ARGMAX:
        return CodeRange(0, length - 1)
    return x.times(length) if node.op.fold is Fold.SUM else x


@_RULES.register(prims.Rescale)
def _rescale(
    node: Node[prims.Rescale], x: CodeRange, by: CodeRange, _: CodeRange
) -> CodeRange | None:
    op = node.op
    if not op.rounding.is_float and x.moved(-op.x_zero).magnitude * by.magnitude >= 2**62:
        return None  # the product may wrap
    factors = np.stack([operand.array.ravel() for operand in node.inputs[1:]], axis=1)
    ratios = np.ldexp(factors[:, 0], -factors[:, 1].astype(np.int32), dtype=np.float64)
    extremes = factors[(ratios == ratios.min()) | (ratios == ratios.max())]
    ends = [
        (end - op.x_zero) * multiplier * 2 ** max(1 - shift, 0) >> max(shift - 1, 0)
        for multiplier, shift in extremes.tolist()
        for end in x
    ]
    # The ends are in halves, rounded down. Roundings but the single one may add or take a half.
    low, high = min(ends), max(ends)
    if op.rounding in (Rounding.DOUBLE, Rounding.FLOAT64):  # only away from zero
        low, high = low - (low < 0), high + (high > 0)
    elif op.rounding is not Rounding.SINGLE:
        slack = 1 + (max(-low, high) >> 22)  # float32 holds large results less exactly
        low, high = low - slack, high + slack
    return CodeRange((low + 1) >> 1, (high + 1) >> 1).moved(op.zero)


@_RULES.register(prims.Product)
def _product(
    node: Node[prims.Product], x: CodeRange, weights: CodeRange, *_: CodeRange
) -> CodeRange:
    op = node.op
    if not isinstance(op, prims.MatMul):
        lows, highs = channel_bounds(node, x)
        return CodeRange(int(lows.min()), int(highs.max()))
    data = CodeRange.around(0, *x.moved(-op.x_zero))
    terms = [a * b for a, b in product(data, weights.moved(-op.weight_zero))]
    depth = node.input.shape[-1]
    return CodeRange.around(*terms).times(depth)


def channel_bounds(node: Node[prims.Product], x: CodeRange) -> tuple[Array, Array]:
    """The lowest and the highest sum of each channel of a convolution, as Python's integers."""
    op = node.op
    data = CodeRange.around(0, *x.moved(-op.x_zero))  # padding is a factor of 0
    filters, bias = (operand.array for operand in node.inputs[1:])
    filters = np.subtract(filters, op.weight_zero, dtype=np.int32) if op.weight_zero else filters
    axes = (0, 1, 2) if isinstance(op, prims.DepthwiseConv) else (1, 2, 3)
    positive = np.maximum(filters, 0).sum(axes, np.int64)
    negative = filters.sum(axes, np.int64) - positive
    lows = positive * data.low + negative * data.high + bias.astype(object)
    highs = positive * data.high + negative * data.low + bias.astype(object)
    return lows, highs


_MONOTONIC: dict[Function, Callable[[int, int], int]] = {
    Function.ADD: lambda a, b: a + b,
    Function.SUBTRACT: lambda a, b: a - b,
    Function.MULTIPLY: lambda a, b: a * b,
    Function.HIGH_MULTIPLY: lambda a, b: (a * b + 2**30) >> 31,
    Function.MINIMUM: min,
    Function.MAXIMUM: max,
}
_SHIFTS: dict[Function, Callable[[int, int], int]] = {
    Function.SHIFT_LEFT: lambda a, b: a << b,
    Function.SHIFT_RIGHT: lambda a, b: a >> b,
    Function.ROUNDING_SHIFT_RIGHT: lambda a, b: (2 * a + (1 << b)) >> (b + 1),
}


@_RULES.register(prims.Combine)
def _combine(node: Node[prims.Combine], a: CodeRange, b: CodeRange) -> CodeRange | None:
    function = node.op.function
    if function is Function.DIVIDE:
        return CodeRange.around(0, *a) if b.low >= 0 else CodeRange(-a.magnitude, a.magnitude)
    if function is Function.AND and max(a.low, b.low) >= 0:
        return CodeRange(0, min(each.high for each in (a, b) if each.low >= 0))
    in_range = b.within(CodeRange(0, node.input.dtype.bits - 1))
    # Each of these is monotonic in either operand while the other is fixed, so corners bound it.
    compute = _MONOTONIC.get(function) or (_SHIFTS.get(function) if in_range else None)
    return CodeRange.around(*(compute(*corner) for corner in product(a, b))) if compute else None
