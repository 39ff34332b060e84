"""Functions of one operand that the kernels compute in float32, and so become tables."""

import math

import numpy as np

from requant import ops, prims
from requant.ir import Array, DType, Node, Value
from requant.lowering.arithmetic import Arithmetic
from requant.lowering.registry import EIGHT_BITS, on_codes, require, require_codes
from requant.lowering.scaling import to_codes
from requant.lowering.term import Term
from requant.numerics import tables
from requant.numerics import tables as libm
from requant.numerics.rounding import round_half_away


@on_codes.register(ops.Sqrt)
def sqrt(node: Node, _: Arithmetic, x: Term) -> Term:
    """The kernel works in float32 and truncates. It stops at a negative value; this gives 0."""
    require_codes(node.input, node.output)
    roots = np.sqrt(np.maximum(_real_values(node.input), 0))
    steps = tables.truncate(roots / _output_scale(node))
    return x.apply(prims.Lookup(), to_codes(x.constant(steps, DType.INT32), node.output))


@on_codes.register(ops.Exp)
def exp(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    return from_float(node, arithmetic, x, libm.exp)


@on_codes.register(ops.Log)
def log(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    require_codes(node.input, node.output)
    lowest = _real_values(node.output)[0]
    return from_float(node, arithmetic, x, lambda v: np.where(v > 0, libm.log(v), lowest))


@on_codes.register(ops.Elu)
def elu(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    def function(v: Array) -> Array:
        return np.where(v < 0, libm.expm1(v) if arithmetic.elu_by_expm1 else libm.exp(v) - 1, v)

    require_codes(node.input, types=EIGHT_BITS)
    return from_float(node, arithmetic, x, function)


@on_codes.register(ops.Gelu)
def gelu(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    def function(v: Array) -> Array:
        if node.op.approximate:
            gate = 1 + libm.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v))
        else:
            gate = libm.erfc(v * -math.sqrt(1 / 2))
        return np.asarray(0.5 * v * gate)

    return from_float(node, arithmetic, x, function)


def rsqrt_by_table(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    highest = 32767 * _output_scale(node)
    return from_float(node, arithmetic, x, lambda v: np.where(v > 0, 1 / np.sqrt(v), highest))


def from_float(node: Node, arithmetic: Arithmetic, x: Term, function: tables.RealFunction) -> Term:
    """A function by a table that is filled in float32: whole for 8 bits, interpolated for 16."""
    require_codes(node.input, node.output)
    reals, output_scale = _real_values(node.input), _output_scale(node)
    if x.dtype in EIGHT_BITS:
        steps = round_half_away(function(reals) * (1 / output_scale))
        codes = np.clip(steps + node.output.zero_point, x.dtype.lowest, x.dtype.highest)
        return x.look_up(codes.astype(x.dtype.numpy))
    table = tables.interpolated_table(function, reals[0], reals[-1], output_scale)
    if arithmetic.narrow:
        return interpolate(x, table).to(x.dtype)
    return x.look_up(tables.expand(table))


def interpolate(x: Term, table: Array) -> Term:
    """An interpolated table's value at int16 codes, ties up, as int32."""
    return x.apply(prims.Interpolate(), x.like(table)).shift_ties_up(7)


def _real_values(value: Value) -> Array:
    """What each code means."""
    return value.quantization.dequantize(tables.all_codes(value.dtype))


def _output_scale(node: Node) -> np.float32:
    scale = np.float32(node.output.scale)
    require(np.isfinite(1 / scale), "its output's scale is zero, or nearly")
    return scale
