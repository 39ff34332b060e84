"""Functions of one quantized operand. On 8 bits, all but the ReLUs become one lookup."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from requant import ops, prims
from requant.ir import Array, DType, Node, Value
from requant.lowering.arithmetic import Arithmetic, Machine
from requant.lowering.fixed_point import inverse_sqrt, shift_ties_away
from requant.lowering.registry import (
    EIGHT_BITS,
    on_codes,
    refuse,
    require,
    require_codes,
)
from requant.lowering.scaling import activate, checked, multiplier, scale, to_codes
from requant.lowering.term import Term
from requant.numerics import tables
from requant.numerics.rounding import (
    Multiplier,
    multiply_add,
    round_half_away,
    to_short_multiplier,
)


@on_codes.register(ops.Pointwise)
def table_of_meaning(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    """What an operator gets unless it has a lowering of its own. Outside its domain it gives 0."""

    def function(v: Array) -> Array:
        reals = np.asarray(node.op.evaluate(v), np.float32)
        return np.where(np.isnan(reals), 0, reals)

    return arithmetic.tabulate(node, x, function)


on_codes.register(ops.Square)(refuse)


@on_codes.register(ops.Sqrt)
def sqrt(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    """The kernel works in float32 and truncates. It stops at a negative value; this gives 0."""
    require_codes(node.input, node.output)
    roots = np.sqrt(np.maximum(real_values(node.input), 0))
    steps = tables.truncate(roots / _output_scale(node), saturating=arithmetic.machine.saturates)
    return x.apply(prims.Lookup(), to_codes(x.constant(steps, DType.INT32), node.output))


@on_codes.register(ops.Exp)
def exp(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    return arithmetic.tabulate(node, x, tables.exp)


@on_codes.register(ops.Log)
def log(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    require_codes(node.input, node.output)
    lowest = real_values(node.output)[0]
    return arithmetic.tabulate(node, x, lambda v: np.where(v > 0, tables.log(v), lowest))


@on_codes.register(ops.Elu)
def elu(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    require_codes(node.input, types=EIGHT_BITS)
    return arithmetic.tabulate(node, x, lambda v: np.where(v < 0, tables.expm1(v), v))


@on_codes.register(ops.Gelu)
def gelu(node: Node[ops.Gelu], arithmetic: Arithmetic, x: Term) -> Term:
    def function(v: Array) -> Array:
        if node.op.approximate:
            cubic = multiply_add(0.044715 * v * v, v, v, fused=arithmetic.machine.fuses)
            gate = 1 + tables.tanh(math.sqrt(2 / math.pi) * cubic)
        else:
            gate = tables.erfc(v * -math.sqrt(1 / 2))
        return np.asarray(0.5 * v * gate)

    return arithmetic.tabulate(node, x, function)


def tabulate_every_code(
    node: Node, x: Term, function: tables.RealFunction, *, machine: Machine = Machine.X86_64
) -> Term:
    """TFLite's policy: `function` at each 8-bit code, or between 513 of the 16-bit ones."""
    if x.dtype is DType.INT16:
        return x.look_up(tables.expand(int16_table(node, function, fused=machine.fuses)))
    require_codes(node.input, node.output)
    steps = round_half_away(function(real_values(node.input)) * (1 / _output_scale(node)))
    # The kernel converts to int32 before it clamps. Only on Windows does an overflow show.
    saturating = machine is not Machine.WINDOWS
    codes = tables.truncate(steps + node.output.zero_point, saturating=saturating)
    return x.look_up(codes.clip(x.dtype.lowest, x.dtype.highest).astype(x.dtype.numpy))


def int16_table(node: Node, function: tables.RealFunction, *, fused: bool = False) -> Array:
    """The 513 samples of `function` between which the int16 kernels interpolate."""
    require_codes(node.input, node.output)
    reals = real_values(node.input)
    return tables.interpolated_table(
        function, reals[0], reals[-1], _output_scale(node), fused=fused
    )


def interpolate(x: Term, table: Array) -> Term:
    """An interpolated table's value at int16 codes, ties up, as int32."""
    return x.apply(prims.Interpolate(), x.like(table)).shift_ties_up(7)


def real_values(value: Value) -> Array:
    """What each code means."""
    return value.quantization.dequantize(tables.all_codes(value.dtype))


def _output_scale(node: Node) -> np.float32:
    scale = np.float32(node.output.scale)
    require(np.isfinite(1 / scale), "its output's scale is zero, or nearly")
    return scale


def _of_steps(node: Node, x: Term, formula: Callable[[Term], Term]) -> Term:
    """A formula that takes steps from real zero: tabulated for 8 bits, and computed for 16."""

    def of_codes(codes: Term) -> Term:
        return formula(codes.centred(node.input.zero_point))

    return x.tabulate(of_codes) if x.dtype in EIGHT_BITS else of_codes(x)


def _ratio(node: Node, slope: float = 1.0) -> Multiplier:
    return multiplier(node.input.scale * float(np.float32(slope)), node.output.scale)


@on_codes.register(ops.Clamp)
def clamp(node: Node[ops.Clamp], _: Arithmetic, x: Term) -> Term:
    source, output = node.input, node.output
    require_codes(source, output)
    if source.quantization == output.quantization:
        return activate(x, node.op, output)
    return activate(scale(x, _ratio(node), output, x_zero=source.zero_point), node.op, output)


@on_codes.register(ops.LeakyRelu)
def _leaky_relu(node: Node[ops.LeakyRelu], _: Arithmetic, x: Term) -> Term:
    return leaky_relu(node, x)


def leaky_relu(node: Node[ops.LeakyRelu], x: Term, *, negates_first: bool = False) -> Term:
    """A negative slope's sign comes before or after the rescale, which moves its ties."""
    require_codes(node.input, node.output)
    reach, slope = 2.0**x.dtype.bits, node.op.slope

    def formula(steps: Term) -> Term:
        kept = scale(steps, _ratio(node), reach=reach)
        leak = steps if slope >= 0 or not negates_first else -steps
        leaked = scale(leak, _ratio(node, abs(slope)), reach=reach)
        leaked = leaked if slope >= 0 or negates_first else -leaked
        return to_codes(kept.where(steps >= 0, leaked), node.output)

    return _of_steps(node, x, formula)


@on_codes.register(ops.Abs)
def absolute(node: Node, _: Arithmetic, x: Term) -> Term:
    require_codes(node.input, node.output)
    by, reach = _ratio(node), 2.0**x.dtype.bits
    return _of_steps(node, x, lambda steps: scale(abs(steps), by, node.output, reach=reach))


@on_codes.register(ops.HardSwish)
def hard_swish(node: Node, _: Arithmetic, x: Term) -> Term:
    return gated_product(node, x, np.float32)


def gated_product(
    node: Node, x: Term, precision: tables.Precision, *, on_neon: bool = False
) -> Term:
    """x times a gate that rises from 0 at -3 to 1 at 3, in 16-bit fixed point.

    The ratios of scales are worked out in `precision`. NEON rounds ties up, and truncates down.
    """
    require_codes(node.input, node.output, types=EIGHT_BITS)
    fine_scale = precision(node.input.scale) / 128
    to_output = to_short_multiplier(checked(fine_scale / node.output.scale, limit=1))
    to_gate = to_short_multiplier(checked(fine_scale / (3 / 32768), limit=2**15))
    require(15 <= to_output.shift <= 30, "its output's scale is too far from its input's")
    shift = Term.shift_ties_up if on_neon else shift_ties_away

    def formula(steps: Term) -> Term:
        fine = steps << 7
        gate = (_scale_int16(fine, to_gate, shift) + 2**15) >> 1
        product = gate * (fine * to_output.factor).shift_ties_up(15)
        product = product >> 15 if on_neon else product.divide(2**15)
        return to_codes(shift(product, int(to_output.shift) - 15), node.output)

    return _of_steps(node, x, formula)


def _scale_int16(x: Term, by: Multiplier, shift: Callable[[Term, int], Term]) -> Term:
    """A product that saturates to int16. One bit of a left shift waits until after it."""
    left = 15 - int(by.shift)
    if left <= 0:
        return shift((x * by.factor).shift_ties_up(15), -left)
    x = (x << (left - 1)).clip(-32768, 32767)
    return ((x * by.factor).shift_ties_up(15) << 1).clip(-32768, 32767)


@on_codes.register(ops.Rsqrt)
def rsqrt(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    """Zero gives the highest code. So do negative values here, at which the kernels stop."""
    if x.dtype is not DType.INT16:
        return rsqrt_by_newton(node, x)
    require_codes(node.input, node.output)
    highest = 32767 * _output_scale(node)
    return arithmetic.tabulate(node, x, lambda v: np.where(v > 0, 1 / np.sqrt(v), highest))


def rsqrt_by_newton(node: Node, x: Term) -> Term:
    source, output = node.input, node.output
    require_codes(source, output)
    extra = 20  # fraction bits between the two multiplications
    by = multiplier(1, math.sqrt(source.scale) * output.scale)
    require(by.shift + extra <= 62, "its output's scale is too coarse for any result")

    def formula(steps: Term) -> Term:
        factor, shift = inverse_sqrt(steps)
        root = (steps.like(1) << (extra - shift)).times_fraction(factor)
        codes = scale(root, Multiplier(by.factor, by.shift + extra), output)
        return codes.where(steps > 0, output.dtype.highest)

    return _of_steps(node, x, formula)


@on_codes.register(ops.Logistic, ops.Tanh)
def sigmoid(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    if x.dtype is DType.INT16:
        return x.tabulate(partial(sigmoid_int16, node))
    if isinstance(node.op, ops.Tanh):
        return arithmetic.tabulate(node, x, tables.tanh)
    return arithmetic.tabulate(node, x, lambda v: 1 / (1 + tables.exp(-v)))


def sigmoid_int16(node: Node, codes: Term) -> Term:
    require_codes(node.input, node.output)
    require(exponent_of(node.output.scale) == -15, "its output's scale must be 1/32768")
    formula = tanh_int16 if isinstance(node.op, ops.Tanh) else logistic_int16
    return formula(codes, node.input.scale)


def logistic_int16(codes: Term, scale: float) -> Term:
    x = _in_table_steps(codes, scale, exact_exponents=(-12,))
    upper = _sigmoid_at(abs(x), bits=9, beyond=0x7FFF << 10)
    return upper.where(x >= 0, 2**25 - 1 - upper).shift_ties_up(10).to(DType.INT16)


def tanh_int16(codes: Term, scale: float) -> Term:
    """tanh(x) is 2 * logistic(2 * x) - 1."""
    x = _in_table_steps(codes, scale, exact_exponents=(-12, -11))
    upper = _sigmoid_at(abs(x), bits=8, beyond=0xFFFF << 8) - 2**23
    return upper.where(x >= 0, -1 - upper).shift_ties_up(8).to(DType.INT16)


def exponent_of(scale: float) -> int | None:
    """The kernels take a scale for a power of two if its logarithm is within a thousandth."""
    logarithm = tables.log(np.array(scale, np.float32)) * (1 / np.float32(math.log(2)))
    nearest = np.round(logarithm)
    return int(nearest) if abs(logarithm - nearest) < 1e-3 else None


def _in_table_steps(codes: Term, scale: float, exact_exponents: tuple[int, ...]) -> Term:
    """Real values times 3 * 4096, by a 15-bit factor that is rounded down."""
    exponent = exponent_of(scale)
    if exponent is not None and exponent in exact_exponents:
        return codes.to(DType.INT32) * (3 << (exponent + 12))
    factor, shift = scale * 3 * 4096, 0
    while factor <= 32767 / 2 and shift <= 30:
        factor, shift = factor * 2, shift + 1
    require(1 <= factor < 2**31, "its input's scale is beyond the kernel's range")
    return (codes.to(DType.INT32) * int(factor)).shift_ties_up(shift)


def _sigmoid_at(x: Term, bits: int, beyond: int) -> Term:
    """The sigmoid table at x >= 0, whose lowest `bits` lie between entries, as do the result's."""
    table = tables.sigmoid_table()
    starts, rises = np.append(table[:-1] << bits, beyond), np.append(np.diff(table), 0)
    index = ((x >> bits).clip(0, 255) - 128).to(DType.INT8)
    rise = index.look_up(rises.astype(np.int32)) * (x & ((1 << bits) - 1))
    return index.look_up(starts.astype(np.int32)) + rise
