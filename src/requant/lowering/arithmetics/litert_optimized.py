"""LiteRT's optimized builtin kernels, where they depart from the reference ones.

Many take whole vectors with NEON's instructions, which x86-64 imitates, and leave the last few
values to scalar code that rounds otherwise. So a result can depend on its place in the tensor.
The build for Windows has only the scalar code.
"""

import math
from functools import partial

import numpy as np

from requant import ops
from requant.ir import Array, DType, Node, Registry
from requant.lowering import fixed_point
from requant.lowering.arithmetic import Arithmetic, Fault, Machine, Override
from requant.lowering.arithmetics.litert_reference import LITERT_REFERENCE, reference_rescale
from requant.lowering.binary import aligned_sum, rescaled_sum, sum_headroom
from requant.lowering.linear import rescale_in_fixed_point, sum_ratio
from requant.lowering.pointwise import exponent_of, gated_product, leaky_relu, tabulate_every_code
from requant.lowering.reduction import below_maximum, reduced_count, softmax_step, sum_of_codes
from requant.lowering.registry import EIGHT_BITS, require, require_codes, require_fixed_output
from requant.lowering.scaling import (
    activate,
    checked,
    from_float,
    multiplier,
    quantize,
    quantize_by_product,
    scale,
    to_codes,
)
from requant.lowering.term import Term
from requant.numerics import tables
from requant.numerics.rounding import Rounding
from requant.prims import Fold


def optimized_kernels(machine: Machine) -> Arithmetic:
    return Arithmetic(
        "litert-optimized",
        partial(_rescale, machine),
        partial(tabulate_every_code, machine=machine),
        activate,
        overrides=(_overrides,),
        faults=LITERT_REFERENCE.faults,
        approximations=_approximations if machine.has_neon else Registry(),
        machine=machine,
    )


def _in_vectors(
    machine: Machine, lanes: int, vector: Term, scalar: Term, *, by_channel: bool = False
) -> Term:
    """`vector` as far as whole vectors reach, along the tensor or its channels; then `scalar`."""
    shape = vector.shape[-1:] if by_channel else vector.shape
    count = math.prod(shape)
    reached = count - count % lanes if machine.has_neon else 0
    if reached in (0, count):
        return vector if reached else scalar
    is_reached = (np.arange(count) < reached).reshape(shape)
    return vector.where(vector.constant(is_reached, DType.BOOL), scalar)


def _rescale(machine: Machine, node: Node, sums: Term, reach: float) -> Term:
    op, output = node.op, node.output
    if _takes_reference_kernel(node, sums):
        return reference_rescale(machine, node, sums, reach)
    if sums.dtype is DType.INT64:  # a dense layer without a bias sums in 32 bits
        sums = sums.to(DType.INT32)
    rounded = partial(scale, sums, multiplier(sum_ratio(node)), output, reach=reach)
    if isinstance(op, ops.Conv2D | ops.FullyConnected):
        return rounded(rounding=_matrix_rounding(machine, node))
    vector, scalar = rounded(rounding=Rounding.DOUBLE_UP), rescale_in_fixed_point(node, sums, reach)
    if output.dtype is DType.UINT8:
        return _in_vectors(machine, 16, vector, scalar)
    return _in_vectors(machine, 8, vector, scalar, by_channel=True)


def _takes_reference_kernel(node: Node, sums: Term) -> bool:
    if isinstance(node.op, ops.FullyConnected):
        return sums.dtype is DType.INT64 and len(node.inputs) == 3
    is_grouped = isinstance(node.op, ops.Conv2D) and node.input.shape[3] != node.inputs[1].shape[3]
    return sums.dtype is DType.INT64 or is_grouped or isinstance(node.op, ops.BatchMatMul)


def _matrix_rounding(machine: Machine, node: Node) -> Rounding:
    """The matrix library, ruy, rounds once, except in its AVX kernels, which Windows lacks.

    A single column goes to a kernel of LiteRT's own, for NEON.
    """
    if machine is Machine.X86_64 or (machine.has_neon and _is_matrix_times_vector(node)):
        return Rounding.DOUBLE_UP
    return Rounding.SINGLE


def _is_matrix_times_vector(node: Node) -> bool:
    channels, *others = node.inputs[1].shape
    is_large_enough = channels >= 4 and math.prod(others) >= 8
    return node.output.type.size == channels and is_large_enough and node.input.dtype in EIGHT_BITS


_overrides: Registry[Override] = Registry()


@_overrides.register(ops.Quantize)
def _quantize(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    source, output, machine = node.input, node.output, arithmetic.machine
    plain = quantize(node, x)
    if x.dtype.is_float and output.has_one_scale:
        scalar = from_float(x, output, exactly=True)
        return _in_vectors(machine, 8, quantize_by_product(x, output), scalar)
    if x.dtype not in EIGHT_BITS or output.dtype not in EIGHT_BITS:
        return plain
    by = multiplier(source.scale, output.scale)
    vector = scale(x, by, output, x_zero=source.zero_point, rounding=Rounding.DOUBLE_UP)
    return plain if by.shift <= 31 else _in_vectors(machine, 16, vector, plain)


@_overrides.register(ops.Add)
def _add(node: Node[ops.Add], arithmetic: Arithmetic, a: Term, b: Term) -> Term | None:
    """NEON brings the operands to one unit by a shift and then a product, which rounds once."""
    if a.shape != b.shape or a.dtype is DType.UINT8:
        return None
    scalar, by = aligned_sum(node, a, b)
    unit = 2 * max(each.scale for each in node.inputs)
    parts = []
    for x, source in zip((a, b), node.inputs, strict=True):
        factor, shift = multiplier(source.scale, unit)
        steps, left = x.centred(source.zero_point), sum_headroom(node) + 31 - int(shift)
        parts.append((steps << left if left >= 0 else steps >> -left).times_fraction(factor))
    return rescaled_sum(node, _in_vectors(arithmetic.machine, 16, parts[0] + parts[1], scalar), by)


_approximations: Registry[Fault] = Registry()


@_approximations.register(ops.Add)
def _distance_of_add(node: Node) -> str | None:
    """These vector kernels truncate 2**-20 of a step where the scalar ones round."""
    a, b = node.inputs
    truncates = a.dtype is DType.UINT8 or (a.dtype is DType.INT8 and a.shape != b.shape)
    return "one code, rarely" if truncates and a.is_quantized else None


@_overrides.register(ops.Sum)
def _sum(node: Node[ops.Sum], _: Arithmetic, x: Term) -> Term:
    """In float32, ties away. Only int16 comes here, so there are no zero points."""
    total = sum_of_codes(node, x).offset(-reduced_count(node) * node.input.zero_point)
    ratio = checked(np.float32(node.input.scale) / np.float32(node.output.scale))
    steps = (total.to(DType.FLOAT32) * ratio).to(DType.INT32)
    return to_codes(steps, node.output).reshape(node.output.shape)


@_overrides.register(ops.LeakyRelu)
def _leaky_relu(node: Node[ops.LeakyRelu], _: Arithmetic, x: Term) -> Term:
    return leaky_relu(node, x, negates_first=x.dtype is DType.INT16)


@_overrides.register(ops.HardSwish)
def _hard_swish(node: Node, arithmetic: Arithmetic, x: Term) -> Term | None:
    if arithmetic.machine is not Machine.ARM64:
        return None
    vector = gated_product(node, x, np.float32, on_neon=True)
    return _in_vectors(arithmetic.machine, 8, vector, gated_product(node, x, np.float32))


@_overrides.register(ops.Logistic, ops.Tanh)
def _sigmoid(node: Node, _: Arithmetic, x: Term) -> Term | None:
    """int16 codes that are Q3 already, or for tanh Q4, take gemmlowp's series in 16 bits."""
    require_codes(node.input, node.output)
    exponent, is_tanh = exponent_of(node.input.scale), isinstance(node.op, ops.Tanh)
    if x.dtype is not DType.INT16 or not (exponent == -12 or (exponent == -11 and is_tanh)):
        return None
    require(exponent_of(node.output.scale) == -15, "its output's scale must be 1/32768")
    series, left = fixed_point.tanh if is_tanh else fixed_point.logistic, exponent == -11
    return x.tabulate(lambda q: series(fixed_point.saturating_shift(q, 1) if left else q, 3))


def _exponentials(step: float) -> Array:
    """By how far a code lies below its row's maximum, the furthest first."""
    return tables.exp(np.float32(step) * np.arange(-255, 1, dtype=np.float32))


def _look_up_below_maximum(x: Term, table: Array) -> Term:
    return (below_maximum(x) + 127).to(DType.INT8).look_up(table)


@_overrides.register(ops.Softmax)
def _softmax(node: Node[ops.Softmax], arithmetic: Arithmetic, x: Term) -> Term | None:
    """In float32, from a table of exponentials."""
    if x.dtype is DType.INT16:
        return None
    output, table = node.output, _exponentials(softmax_step(node))
    require_fixed_output(output, 2**output.dtype.bits, output.dtype.lowest)
    if arithmetic.machine is Machine.ARM64 and output.dtype is x.dtype:
        return _softmax_in_integers(node, x, table)
    powers = _look_up_below_maximum(x, table)
    shares = powers * powers.like(1).divide(powers.reduce(Fold.SUM) * output.scale)
    if output.dtype is DType.UINT8:  # it adds a half and truncates, and heeds no zero point
        return (shares + 0.5 - 0.5).to(DType.UINT8)
    return to_codes(shares.to(DType.INT32), output)


def _softmax_in_integers(node: Node, x: Term, table: Array) -> Term:
    """The exponentials have 16 bits. The float32 reciprocal of their sum becomes a multiplier."""
    output = node.output
    require(2**-15 <= output.scale <= 1, "its output's scale is beyond the kernel's range")
    powers = _look_up_below_maximum(x, ((table * 65535).astype(np.float64) + 0.5).astype(np.int32))
    total = powers.reduce(Fold.SUM)
    # Without their exponents, the sum and the scale have a reciprocal from 1 to 4.
    (fraction, exponent), zeros = math.frexp(output.scale), total.leading_zeros()
    product = (total << (zeros - 1)).to(DType.FLOAT32) * math.ldexp(fraction, -31)
    inverse = product.like(2**28).divide(product).to(DType.INT32)
    room = inverse.leading_zeros() - 1
    shares = powers.times_fraction(inverse << room)
    return to_codes(shares.shift_ties_up((room - zeros + 29 + exponent).minimum(31)), output)


@_overrides.register(ops.LogSoftmax)
def _log_softmax(node: Node, arithmetic: Arithmetic, x: Term) -> Term:
    source, output, fused = node.input, node.output, arithmetic.machine.fuses
    require_codes(source, output, types=EIGHT_BITS)
    require_fixed_output(output, 16, 127)
    total = _look_up_below_maximum(x, _exponentials(source.scale)).reduce(Fold.SUM)
    largest = x.reduce(Fold.MAX).to(DType.FLOAT32)
    offset = largest.multiply_add(source.scale, _logarithm(total), fused=fused) * -16
    steps = x.to(DType.FLOAT32).multiply_add(source.scale * 16, offset, fused=fused)
    return to_codes(steps.round_to_even().maximum(-256), output)


def _logarithm(x: Term) -> Term:
    """Of float32 from 1 up, worked out to 39 fraction bits: a table, and a series from there."""
    bits = 39
    exponent = 31 - (x - 0.5).to(DType.INT32).leading_zeros()
    power = (exponent.like(1) << exponent).to(DType.FLOAT32)
    significand = (x.divide(power) * 2**23).to(DType.INT32)
    table = np.rint(np.ldexp(np.log1p(np.arange(256) / 256), bits)).astype(np.int64)
    start = ((significand >> 15) - 384).to(DType.INT8).look_up(table)
    rest = (significand & (2**15 - 1)).to(DType.INT64)
    t = (rest << bits).divide(significand.to(DType.INT64) - rest)
    square = t * t >> bits
    series = t - (square >> 1) + (square * t >> bits).divide(3) - (square * square >> (bits + 2))
    whole = exponent.to(DType.INT64) * round(math.ldexp(math.log(2), bits))
    return (whole + start + series).to(DType.FLOAT32) * 2.0**-bits
