"""Logistic and Tanh, whose outputs have fixed scales."""

import math
from functools import partial

import numpy as np

from requant import ops
from requant.ir import Array, DType, Node
from requant.lowering import fixed_point
from requant.lowering.arithmetic import Arithmetic
from requant.lowering.registry import on_codes, require, require_codes, require_fixed_output
from requant.lowering.tabulated import from_float
from requant.lowering.term import Term
from requant.numerics import tables as libm
from requant.numerics.rounding import to_multiplier
from requant.numerics.tables import sigmoid_table


@on_codes.register(ops.Logistic, ops.Tanh)
def sigmoid(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    require_codes(node.input, node.output)
    is_tanh = isinstance(node.op, ops.Tanh)
    if x.dtype is DType.INT16:
        require(_exponent_of(node.output.scale) == -15, "its output's scale must be 1/32768")
        formula = partial(_tanh_int16 if is_tanh else _logistic_int16, scale=node.input.scale)
        return formula(x) if arithmetic.narrow else x.tabulate(formula)
    if arithmetic.fixed_point_sigmoids:
        require_fixed_output(node.output, *((128, 0) if is_tanh else (256, -128)))
        return x.tabulate(partial(_by_series, node))
    return from_float(node, arithmetic, x, libm.tanh if is_tanh else _logistic_in_float)


def _logistic_in_float(x: Array) -> Array:
    return 1 / (1 + libm.exp(-x))


def _by_series(node: Node, codes: Term) -> Term:
    """Micro's int8 kernels. Steps that would overflow Q4 go straight to the end of the range."""
    by = to_multiplier(node.input.scale * 2**27)
    left = 31 - int(by.shift)
    require(by.factor and 0 <= left < 63, "its input's scale is beyond the kernel's range")
    radius = 15 * 2**27 >> left
    steps = codes.centred(node.input.zero_point)
    x = (steps << left).times_fraction(by.factor)
    if isinstance(node.op, ops.Tanh):
        result = fixed_point.shift_ties_away(fixed_point.tanh(x), 24)
    else:
        result = fixed_point.logistic(x).shift_ties_up(23) - 128
    return result.unless(steps >= radius, 127).where(steps > -radius, -128).saturate(DType.INT8)


def _logistic_int16(codes: Term, scale: float) -> Term:
    x = _in_table_steps(codes, scale, exact_exponents=(-12,))
    upper = _interpolate(abs(x), bits=9, beyond=0x7FFF << 10)
    return upper.where(x >= 0, 2**25 - 1 - upper).shift_ties_up(10).to(DType.INT16)


def _tanh_int16(codes: Term, scale: float) -> Term:
    """tanh(x) is 2 * logistic(2 * x) - 1."""
    x = _in_table_steps(codes, scale, exact_exponents=(-12, -11))
    upper = _interpolate(abs(x), bits=8, beyond=0xFFFF << 8) - 2**23
    return upper.where(x >= 0, -1 - upper).shift_ties_up(8).to(DType.INT16)


def _exponent_of(scale: float) -> int | None:
    """The kernels take a scale for a power of two if its logarithm is within a thousandth."""
    logarithm = libm.log(np.array(scale, np.float32)) * (1 / np.float32(math.log(2)))
    nearest = np.round(logarithm)
    return int(nearest) if abs(logarithm - nearest) < 1e-3 else None


def _in_table_steps(codes: Term, scale: float, exact_exponents: tuple[int, ...]) -> Term:
    """Real values times 3 * 4096, by a 15-bit factor that is rounded down."""
    exponent = _exponent_of(scale)
    if exponent is not None and exponent in exact_exponents:
        return codes.to(DType.INT32) * (3 << (exponent + 12))
    factor, shift = scale * 3 * 4096, 0
    while factor <= 32767 / 2 and shift <= 30:
        factor, shift = factor * 2, shift + 1
    require(1 <= factor < 2**31, "its input's scale is beyond the kernel's range")
    return (codes.to(DType.INT32) * int(factor)).shift_ties_up(shift)


def _interpolate(x: Term, bits: int, beyond: int) -> Term:
    """The sigmoid table at x >= 0, whose lowest `bits` lie between entries, as do the result's."""
    table = sigmoid_table()
    starts, rises = np.append(table[:-1] << bits, beyond), np.append(np.diff(table), 0)
    index = ((x >> bits).clip(0, 255) - 128).to(DType.INT8)
    rise = index.look_up(rises.astype(np.int32)) * (x & ((1 << bits) - 1))
    return index.look_up(starts.astype(np.int32)) + rise
