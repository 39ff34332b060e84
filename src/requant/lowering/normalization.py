"""Softmax and its kin: a sum along the last axis, and a fixed-point function of that sum."""

from typing import NamedTuple

import numpy as np

from requant import ops
from requant.ir import Array, DType, Node
from requant.lowering import fixed_point
from requant.lowering.arithmetic import Arithmetic, Precision
from requant.lowering.registry import (
    EIGHT_BITS,
    on_codes,
    require,
    require_codes,
    require_fixed_output,
)
from requant.lowering.scaling import multiplier, scale
from requant.lowering.tabulated import interpolate
from requant.lowering.term import Term
from requant.numerics import tables as libm
from requant.numerics.rounding import to_multiplier
from requant.numerics.tables import interpolated_table
from requant.prims import Fold


def _below_maximum(x: Term) -> Term:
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
def softmax(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    require_codes(node.input)
    to = node.output.dtype
    require(to in (x.dtype, DType.INT16), f"no runtime has a kernel from {x.dtype} to {to}")
    beta = float(np.float32(node.op.beta))
    if x.dtype is DType.INT16:
        require_fixed_output(node.output, 2**15, 0)
        return _softmax_int16(x, node.input.scale * beta, arithmetic)
    require_fixed_output(node.output, 2**to.bits, to.lowest)
    powers = Exponents.of(beta * node.input.scale).powers(_below_maximum(x))
    inverse, zeros = fixed_point.reciprocal(_sum_in_q12(powers))
    shift = 12 + 31 - to.bits - zeros
    # The kernels stop at a shift over 31. Every probability of such a row rounds to 0.
    shares = powers.times_fraction(inverse.unless(shift > 31, 0)).shift_ties_up(shift.minimum(31))
    return shares.offset(to.lowest).saturate(to)


def _softmax_int16(x: Term, real_step: float, arithmetic: Arithmetic) -> Term:
    exponentials, reciprocals = _softmax_tables(arithmetic.softmax_table_precision)
    by = multiplier(real_step, 10 / 65535)
    exponents = scale(_below_maximum(x), by, reach=65535) + 32767
    powers = interpolate(exponents.saturate(DType.INT16), exponentials)
    total = powers.reduce(Fold.SUM)
    zeros = total.leading_zeros()
    excess = (total << (zeros - 1)).shift_ties_up(14) - (2**16 + 2**15)
    inverse = interpolate(excess.saturate(DType.INT16), reciprocals)
    return (powers * inverse).shift_ties_up(31 - zeros).clip(0, 32767).to(DType.INT16)


def _softmax_tables(real: Precision) -> tuple[Array, Array]:
    """exp(x) from -10 to 0, and 1 / (1 + x) from 0 to 1."""
    exp = libm.exp if real is np.float32 else np.exp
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
    steps = _below_maximum(x)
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
