"""XNNPACK's kernels for 8-bit codes. It works out every ratio of scales in float32."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from requant import ops, prims
from requant.ir import Array, DType, Node, Registry, Value
from requant.lowering.arithmetic import Arithmetic, Fault, Machine, Override
from requant.lowering.arithmetics.xnnpack_limits import float32_ratio
from requant.lowering.movement import Blend
from requant.lowering.pointwise import real_values
from requant.lowering.reduction import reduced_count, sum_of_codes
from requant.lowering.registry import require, require_codes
from requant.lowering.scaling import checked, multiplier, quantize_by_product, rescale, to_codes
from requant.lowering.term import Term
from requant.numerics import tables
from requant.numerics.rounding import Rounding, multiply_add, to_significand


def xnnpack_kernels(machine: Machine) -> Arithmetic:
    policies = partial(_rescale, machine), partial(_tabulate, machine), _activate
    inexact = _inexact_on_arm if machine is Machine.ARM64 else Registry[Fault]()
    return Arithmetic("xnnpack", *policies, (_overrides,), approximations=inexact, machine=machine)


_inexact_on_arm: Registry[Fault] = Registry()


@_inexact_on_arm.register(ops.Weighted)
def _distance_on_small_cores(node: Node) -> str | None:
    """There the uint8 kernels requantize in 16 bits."""
    if node.input.dtype is DType.UINT8:
        return "one code in a fifth of the values, on a processor with only Cortex-A53s or A55s"
    return None


def _rescale(machine: Machine, node: Node, sums: Term, _: float) -> Term:
    in_integers = machine is Machine.ARM64 and node.input.dtype is DType.UINT8
    return _requantize(node, sums, in_integers=in_integers)


def _requantize(node: Node, products: Term, *, in_integers: bool) -> Term:
    """In float32; or with the same ratio in integers, as some of NEON's kernels do."""
    output = node.output
    ratio = checked(float32_ratio(output, *node.inputs[:2]))
    rounding = Rounding.SINGLE if in_integers else Rounding.FLOAT32
    by = multiplier(ratio) if in_integers else to_significand(ratio)
    return rescale(products, by, prims.Rescale(rounding, output.dtype, zero=output.zero_point))


def _activate(codes: Term, clamp: ops.Clamp, output: Value) -> Term:
    """The bounds are rounded after the zero point is added, ties to even."""
    require(output.scale > 0, "its output has a scale of zero")
    bounds = np.array([clamp.low, clamp.high], np.float32) / output.scale + output.zero_point
    low, high = np.rint(bounds.clip(output.dtype.lowest, output.dtype.highest))
    return codes.clip(int(low), int(high))


def _tabulate(machine: Machine, node: Node, x: Term, function: tables.RealFunction) -> Term:
    source, output = node.input, node.output
    require_codes(source, output)
    reals, zero = function(real_values(source)), np.float32(output.zero_point)
    codes = multiply_add(reals, _inverse_scale(output), zero, fused=machine.fuses)
    codes = np.rint(codes).clip(x.dtype.lowest, x.dtype.highest)
    return x.look_up(codes.astype(x.dtype.numpy))


def _inverse_scale(output: Value) -> Array:
    inverse = float32_ratio(output)
    require(np.isfinite(inverse), "its output's scale is zero, or nearly")
    return inverse


_overrides: Registry[Override] = Registry()


@_overrides.register(ops.Logistic)
def _logistic(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    def function(v: Array) -> Array:
        power = np.exp(v.clip(-100, 100), dtype=np.float64)
        return np.asarray(power / (1 + power), np.float32)

    return arithmetic.tabulate(node, x, function)


@_overrides.register(ops.Add, ops.Sub)
def _add(node: Node[ops.Add | ops.Sub], _: Arithmetic, a: Term, b: Term) -> Term:
    """One weighted sum and one shift, ties up. The larger weight has 21 bits."""
    (left, right), output = node.inputs, node.output
    require_codes(left, right, output)
    ratios = [float(float32_ratio(output, operand)) for operand in node.inputs]
    shift = 21 - math.frexp(max(ratios))[1]
    p, q = (round(math.ldexp(ratio, shift)) for ratio in ratios)
    q = -q if isinstance(node.op, ops.Sub) else q
    constant = 2 ** (shift - 1) - p * left.zero_point - q * right.zero_point
    total = a.to(DType.INT32) * p + b.to(DType.INT32) * q + constant
    return _activate(to_codes(total >> shift, output), node.op.activation, output)


@_overrides.register(ops.Mul)
def _multiply(node: Node[ops.Mul], arithmetic: Arithmetic, a: Term, b: Term) -> Term:
    """XNNPACK rewrites a tensor times itself as a square, which is a table."""
    (left, right), output = node.inputs, node.output
    require_codes(left, right, output)
    if left is right:
        codes = arithmetic.tabulate(node, a, np.square)
    else:
        product = a.centred(left.zero_point) * b.centred(right.zero_point)
        codes = _requantize(node, product, in_integers=arithmetic.machine is Machine.ARM64)
    return _activate(codes, node.op.activation, output)


@_overrides.register(ops.Quantize)
def _quantize(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    """The XNNPACK in LiteRT's build for Windows gives the multiplier all 15 bits of an int16."""
    if x.dtype.is_float:
        return quantize_by_product(x, node.output)
    if arithmetic.machine is not Machine.WINDOWS:
        return _short_rescale(node)(x)
    _, exponent = math.frexp(float32_ratio(node.output, node.input))
    return _short_rescale(node, bits=15 - max(exponent, 0))(x)


@_overrides.register(ops.LeakyRelu)
def _leaky_relu(node: Node[ops.LeakyRelu], _: Arithmetic, x: Term) -> Term:
    kept, leaked = _short_rescale(node), _short_rescale(node, node.op.slope)
    zero = node.input.zero_point
    return x.tabulate(lambda codes: kept(codes).where(codes >= zero, leaked(codes)))


def _short_rescale(node: Node, slope: float = 1, bits: int = 8) -> Callable[[Term], Term]:
    """A rescale whose multiplier has only so many fraction bits, ties up."""
    source, output = node.input, node.output
    require_codes(source, output)
    factor = np.rint(float32_ratio(output, source) * np.float32(slope) * 2**bits)
    half = 2 ** (bits - 1)
    return lambda x: to_codes((x.centred(source.zero_point) * factor + half) >> bits, output)


@_overrides.register(ops.Sum, ops.Mean)
def _sum_or_mean(node: Node[ops.Sum | ops.Mean], arithmetic: Arithmetic, x: Term) -> Term:
    """The codes are summed as they are. Both zero points go into one float32 addend."""
    source, output, fused = node.input, node.output, arithmetic.machine.fuses
    total, count = sum_of_codes(node, x), reduced_count(node)
    ratio = checked(float32_ratio(output, source)).astype(np.float32)
    if isinstance(node.op, ops.Mean):
        ratio = ratio * (1 / np.float32(count))
    zeros = np.float32(-count * source.zero_point)
    addend = multiply_add(zeros, ratio, np.float32(output.zero_point), fused=fused)
    codes = total.to(DType.FLOAT32).multiply_add(ratio, addend, fused=fused).round_to_even()
    return codes.saturate(output.dtype).reshape(output.shape)


_SHARE_BITS = 11


@_overrides.register(ops.ResizeBilinear)
def _bilinear(node: Node[ops.ResizeBilinear], arithmetic: Arithmetic, x: Term) -> Term:
    """It rounds once, ties up, so blending one axis after the other changes nothing."""
    rows, columns = (_blend(node, axis, arithmetic.machine) for axis in (1, 2))
    total = rows.apply(columns.apply(x, 2**_SHARE_BITS), 2**_SHARE_BITS)
    return total.shift_ties_up(2 * _SHARE_BITS).to(x.dtype)


def _blend(node: Node[ops.ResizeBilinear], axis: int, machine: Machine) -> Blend:
    op = node.op
    length, resized = node.input.shape[axis], node.output.shape[axis]
    corners = op.align_corners and resized > 1
    step = np.float32(length - corners) / np.float32(resized - corners)
    first = step / 2 - 0.5 if op.half_pixel and not op.align_corners else np.float32(0)
    positions = multiply_add(np.arange(resized, dtype=np.float32), step, first, fused=machine.fuses)
    before, share = np.divmod(positions.clip(0, length - 1), 1)
    return Blend(axis, before, np.minimum(before + 1, length - 1), np.rint(share * 2**_SHARE_BITS))
