"""Pools, operators that collapse axes, and Softmax and its kin."""

import math
from typing import NamedTuple

import numpy as np

from requant import ops, prims
from requant.ir import Array, DType, Node
from requant.lowering import fixed_point
from requant.lowering.arithmetic import Arithmetic
from requant.lowering.integers import widened
from requant.lowering.pointwise import interpolate
from requant.lowering.registry import (
    EIGHT_BITS,
    on_anything,
    on_codes,
    on_integers,
    require,
    require_codes,
    require_fixed_output,
    require_same_scale,
)
from requant.lowering.scaling import multiplier, scale
from requant.lowering.term import Term
from requant.numerics import tables
from requant.numerics.rounding import Multiplier, to_multiplier
from requant.numerics.tables import Precision, interpolated_table
from requant.prims import Fold


@on_codes.register(ops.Pool)
def pool(node: Node[ops.Pool], arithmetic: Arithmetic, x: Term) -> Term:
    """The kernels work on the codes, whatever the scales and zero points."""
    require_codes(node.input, node.output)
    primitive = prims.WindowMax if isinstance(node.op, ops.MaxPool) else prims.WindowAverage
    codes = x.apply(primitive(node.op.window))
    return arithmetic.activate(codes, node.op.activation, node.output)


def _fold(x: Term, fold: Fold, axes: tuple[int, ...]) -> Term:
    require(x.dtype.is_integer, f"no runtime has a kernel for {x.dtype}")
    for axis in sorted(axes):
        if x.shape[axis] > 1:
            x = x.reduce(fold, axis)
    return x


def reduced_count(node: Node[ops.Reduction]) -> int:
    return math.prod(node.input.shape[axis] for axis in node.op.axes)


def sum_of_codes(node: Node[ops.Reduction], x: Term) -> Term:
    require_codes(node.input, node.output)
    return _fold(x.to(DType.INT32), Fold.SUM, node.op.axes)


@on_codes.register(ops.Sum, ops.Mean)
def sum_or_mean(node: Node[ops.Sum | ops.Mean], _: Arithmetic, x: Term) -> Term:
    source, output = node.input, node.output
    count = reduced_count(node)
    total = sum_of_codes(node, x).offset(-count * source.zero_point)
    by = multiplier(source.scale, output.scale)
    if isinstance(node.op, ops.Mean):
        # The division goes into the multiplier, which is rounded down for it.
        extra = min(count.bit_length() - 1, 62 - int(by.shift))
        by = Multiplier((by.factor << extra) // count, by.shift + extra)
    return scale(total, by, output, reach=count * 2.0**x.dtype.bits).reshape(output.shape)


@on_integers.register(ops.Sum, ops.Mean)
def plain_sum_or_mean(node: Node[ops.Sum | ops.Mean], _: Arithmetic, x: Term) -> Term:
    require(x.dtype.bits >= 32, f"no runtime has a kernel for plain {x.dtype}")
    if isinstance(node.op, ops.Sum):
        return _fold(x, Fold.SUM, node.op.axes).reshape(node.output.shape)
    total = _fold(x.to(DType.INT64), Fold.SUM, node.op.axes)
    return total.divide(reduced_count(node)).to(x.dtype).reshape(node.output.shape)


@on_anything.register(ops.ReduceMin, ops.ReduceMax)
def extreme(node: Node[ops.ReduceMin | ops.ReduceMax], _: Arithmetic, x: Term) -> Term:
    require_same_scale(node.output, node.input)
    fold = Fold.MIN if isinstance(node.op, ops.ReduceMin) else Fold.MAX
    return _fold(x, fold, node.op.axes).reshape(node.output.shape)


@on_anything.register(ops.TopK)
def top_k(node: Node[ops.TopK], _: Arithmetic, x: Term) -> Term:
    """One index at a time. A value that is taken falls below all codes."""
    require(x.dtype.bits <= 32, f"requant cannot rank {x.dtype}")
    left, places = x.to(DType.INT32), x.constant(np.arange(x.shape[-1]), DType.INT32)
    found = [left.reduce(Fold.ARGMAX)]
    while len(found) < node.op.count:
        left = left.unless(places.equals(found[-1]), DType.INT32.lowest)
        found.append(left.reduce(Fold.ARGMAX))
    return found[0].apply(ops.Concat(len(x.shape) - 1), *found[1:])


@on_anything.register(ops.ArgExtreme)
def index_of_extreme(node: Node[ops.ArgExtreme], _: Arithmetic, x: Term) -> Term:
    x = widened(x) if x.dtype is DType.BOOL else x
    if isinstance(node.op, ops.ArgMin):
        x = x ^ -1  # reverses the order, and cannot overflow as negation does
    return x.reduce(Fold.ARGMAX, node.op.axis).to(node.op.index_type).reshape(node.output.shape)


def below_maximum(x: Term) -> Term:
    return x.to(DType.INT32) - x.reduce(Fold.MAX).to(DType.INT32)


class Exponents(NamedTuple):
    """How the 8-bit kernels take steps below a row's maximum to Q5."""

    factor: int
    left: int

    @classmethod
    def of(cls, real_step: float) -> "Exponents":
        ratio = min(real_step * 2**26, 2**31 - 1)
        require(ratio > 1, "its input's scale, times beta, must be over 2**-26")
        factor, shift = to_multiplier(ratio)
        return cls(int(factor), 31 - int(shift))

    @property
    def lowest(self) -> int:
        """Steps below this would overflow. They count as minus infinity."""
        return -(31 * 2**26 >> self.left)

    def scaled(self, steps: Term) -> Term:
        return (steps.maximum(self.lowest) << self.left).times_fraction(self.factor)

    def powers(self, steps: Term) -> Term:
        """The exponentials in Q0, from a table of all 256."""

        def formula(index: Term) -> Term:
            steps = index.centred(127)
            return fixed_point.exp_of_negative(self.scaled(steps), 5).where(steps >= self.lowest, 0)

        return (steps + 127).to(DType.INT8).tabulate(formula)


def _sum_in_q12(powers: Term) -> Term:
    return powers.shift_ties_up(12).reduce(Fold.SUM)


@on_codes.register(ops.Softmax)
def softmax(node: Node[ops.Softmax], _: Arithmetic, x: Term) -> Term:
    if x.dtype is DType.INT16:
        return softmax_int16(node, x, np.float64)
    real_step, to = softmax_step(node), node.output.dtype
    require_fixed_output(node.output, 2**to.bits, to.lowest)
    powers = Exponents.of(real_step).powers(below_maximum(x))
    inverse, zeros = fixed_point.reciprocal(_sum_in_q12(powers))
    shift = 12 + 31 - to.bits - zeros
    # The kernels stop at a shift over 31. Every probability of such a row rounds to 0.
    shares = powers.times_fraction(inverse.unless(shift > 31, 0)).shift_ties_up(shift.minimum(31))
    return shares.offset(to.lowest).saturate(to)


def softmax_step(node: Node[ops.Softmax]) -> float:
    """What one code adds to an exponent, once the types have proved to fit."""
    require_codes(node.input)
    source, to = node.input.dtype, node.output.dtype
    require(to in (source, DType.INT16), f"no runtime has a kernel from {source} to {to}")
    return node.input.scale * float(np.float32(node.op.beta))


def softmax_int16(node: Node[ops.Softmax], x: Term, precision: Precision) -> Term:
    """By two interpolated tables, which are filled in `precision`."""
    real_step = softmax_step(node)
    require_fixed_output(node.output, 2**15, 0)
    exponentials, reciprocals = _softmax_tables(precision)
    by = multiplier(real_step, 10 / 65535)
    exponents = scale(below_maximum(x), by, reach=65535) + 32767
    powers = interpolate(exponents.saturate(DType.INT16), exponentials)
    total = powers.reduce(Fold.SUM)
    zeros = total.leading_zeros()
    excess = (total << (zeros - 1)).shift_ties_up(14) - (2**16 + 2**15)
    inverse = interpolate(excess.saturate(DType.INT16), reciprocals)
    return (powers * inverse).shift_ties_up(31 - zeros).clip(0, 32767).to(DType.INT16)


def _softmax_tables(real: Precision) -> tuple[Array, Array]:
    """exp(x) from -10 to 0, and 1 / (1 + x) from 0 to 1."""
    exp = tables.exp if real is np.float32 else np.exp
    unit = real(2) / 65535
    return (
        interpolated_table(exp, real(10) / 65535 * -65535, real(0), unit),
        interpolated_table(lambda x: 1 / (1 + x), real(0), real(1) / 65535 * 65535, unit),
    )


@on_codes.register(ops.LogSoftmax)
def log_softmax(node: Node, _: Arithmetic, x: Term) -> Term:
    require_codes(node.input, node.output, types=EIGHT_BITS)
    require_fixed_output(node.output, 16, 127)
    exponents = Exponents.of(node.input.scale)
    steps = below_maximum(x)
    logarithm = fixed_point.log(_sum_in_q12(exponents.powers(steps)))
    # The difference is under -16, and so the lowest code, long before it could overflow Q5.
    difference = exponents.scaled(steps).maximum(fixed_point.fixed(-17, 5)) - logarithm
    sixteenths = fixed_point.shift_ties_away(difference, 22).where(steps >= exponents.lowest, -256)
    return (sixteenths + x.dtype.highest).saturate(x.dtype)


@on_codes.register(ops.L2Normalize)
def l2_normalize(node: Node, _: Arithmetic, x: Term) -> Term:
    require_codes(node.input, node.output, types=EIGHT_BITS)
    require_fixed_output(node.output, 128, 0)
    steps = x.centred(node.input.zero_point)
    factor, shift = fixed_point.inverse_sqrt((steps * steps).reduce(Fold.SUM))
    # The uint8 kernel multiplies by 128 first. The int8 one takes that out of the shift.
    spent = shift.minimum(7 if x.dtype is DType.INT8 else 0)
    product = (steps << (7 - spent)).times_fraction(factor)
    result = fixed_point.shift_ties_away(product, shift - spent)
    return result.offset(x.dtype.lowest + 128).saturate(x.dtype)
