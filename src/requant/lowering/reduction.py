"""Pools, and operators that collapse axes."""

import math

from requant import ops, prims
from requant.ir import DType, Node
from requant.lowering.arithmetic import Arithmetic
from requant.lowering.integers import widened
from requant.lowering.registry import (
    on_anything,
    on_codes,
    on_integers,
    require,
    require_codes,
    require_same_scale,
)
from requant.lowering.scaling import activate, multiplier, scale
from requant.lowering.term import Term
from requant.numerics.rounding import Multiplier
from requant.prims import Fold


@on_codes.register(ops.Pool)
def pool(node: Node, _: Arithmetic, x: Term) -> Term:
    """The kernels work on the codes, whatever the scales and zero points."""
    require_codes(node.input, node.output)
    primitive = prims.WindowMax if isinstance(node.op, ops.MaxPool) else prims.WindowAverage
    return activate(x.apply(primitive(node.op.window)), node.op.activation, node.output)


def _fold(x: Term, fold: Fold, axes: tuple[int, ...]) -> Term:
    require(x.dtype.is_integer, f"no runtime has a kernel for {x.dtype}")
    for axis in sorted(axes):
        if x.shape[axis] > 1:
            x = x.reduce(fold, axis)
    return x


def _count(node: Node) -> int:
    return math.prod(node.input.shape[axis] for axis in node.op.axes)


@on_codes.register(ops.Sum, ops.Mean)
def sum_or_mean(node: Node, _: Arithmetic, x: Term) -> Term:
    source, output = node.input, node.output
    require_codes(source, output)
    count = _count(node)
    total = _fold(x.to(DType.INT32), Fold.SUM, node.op.axes).offset(-count * source.zero_point)
    by = multiplier(source.scale, output.scale)
    if isinstance(node.op, ops.Mean):
        # The division goes into the multiplier, which is rounded down for it.
        extra = min(count.bit_length() - 1, 62 - int(by.shift))
        by = Multiplier((by.factor << extra) // count, by.shift + extra)
    return scale(total, by, output, reach=count * 2.0**x.dtype.bits).reshape(output.shape)


@on_integers.register(ops.Sum, ops.Mean)
def plain_sum_or_mean(node: Node, _: Arithmetic, x: Term) -> Term:
    require(x.dtype.bits >= 32, f"no runtime has a kernel for plain {x.dtype}")
    if isinstance(node.op, ops.Sum):
        return _fold(x, Fold.SUM, node.op.axes).reshape(node.output.shape)
    total = _fold(x.to(DType.INT64), Fold.SUM, node.op.axes)
    return total.divide(_count(node)).to(x.dtype).reshape(node.output.shape)


@on_anything.register(ops.ReduceMin, ops.ReduceMax)
def extreme(node: Node, _: Arithmetic, x: Term) -> Term:
    require_same_scale(node.output, node.input)
    fold = Fold.MIN if isinstance(node.op, ops.ReduceMin) else Fold.MAX
    return _fold(x, fold, node.op.axes).reshape(node.output.shape)


@on_anything.register(ops.ArgExtreme)
def index_of_extreme(node: Node, _: Arithmetic, x: Term) -> Term:
    x = widened(x) if x.dtype is DType.BOOL else x
    if isinstance(node.op, ops.ArgMin):
        x = x ^ -1  # reverses the order, and cannot overflow as negation does
    return x.reduce(Fold.ARGMAX, node.op.axis).to(node.op.index_type).reshape(node.output.shape)
