"""The steps of a rescale: the cheapest of four forms that its constants and bounds allow."""

from dataclasses import replace

import numpy as np

from requant import prims
from requant.ir import Array, DType, Node
from requant.numerics.rounding import Rounding
from requant.plan.draft import KernelBuilder
from requant.plan.kernels import F64, I32, I64, Opcode
from requant.plan.terms import Expr, apply, clamped, convert, lanes_for, materialize
from requant.prims.bounds import Interval

_FLOAT_LIMIT = 2**62


def rescale(kernel: KernelBuilder, node: Node, x: Expr, floor: int) -> Expr:
    """`floor` is the least code that matters: a clamp raises all those below it."""
    op: prims.Rescale = node.op
    multipliers, shifts = (operand.array.astype(np.int64) for operand in node.inputs[1:])
    x = x.plus(-op.x_zero)
    limits = Interval.of_type(op.to)
    if op.rounding is Rounding.FLOAT64:
        ratios = np.ldexp(multipliers.astype(np.float64), -shifts.astype(np.int32))
        real = convert(kernel, materialize(kernel, x), F64)
        scaled = apply(kernel, Opcode.MULTIPLY, real, ratios)
        return round_to(kernel, scaled, limits.moved(-op.zero)).plus(op.zero)
    twice = (shifts > 31) & (op.rounding is Rounding.DOUBLE)
    # The two roundings differ from one only below zero, where a ReLU hides it.
    leans = twice & (floor < op.zero) & (x.bounds.low < 0)
    result = (
        _exactly(x, multipliers, shifts)
        or _in_high_halves(kernel, x, multipliers, shifts, twice, leans)
        or _in_full(kernel, x, multipliers, shifts, twice)
    )
    return clamped(kernel, result.plus(op.zero), limits)


def round_to(kernel: KernelBuilder, step: int, limits: Interval) -> Expr:
    """The nearest integer within `limits` to a float64."""
    limits = limits.clipped(-_FLOAT_LIMIT, _FLOAT_LIMIT)
    step = apply(kernel, Opcode.MAXIMUM, step, float(limits.low))
    step = apply(kernel, Opcode.MINIMUM, step, float(limits.high))
    return Expr(kernel.step(Opcode.ROUND, lanes_for(limits), step), limits)


def _exactly(x: Expr, multipliers: Array, shifts: Array) -> Expr | None:
    """Where the shift drops only zeros, nothing is left to round, nor yet to compute."""
    if multipliers.size > 1 or not isinstance(x.offset, int):
        return None
    product, shift = x.times(multipliers.item()), shifts.item()
    if (product.scale | int(product.offset)) % 2**shift or not product.bounds.fits(DType.INT64):
        return None
    bounds = Interval(*(end >> shift for end in product.bounds))
    return replace(x, bounds=bounds, scale=product.scale >> shift, offset=product.offset >> shift)


def _in_high_halves(
    kernel: KernelBuilder, x: Expr, multipliers: Array, shifts: Array, twice: Array, leans: Array
) -> Expr | None:
    """With a shift of 32 or more, only the high half of each product matters.

    A smaller shift is made up to 32 by raising the multiplier as far as it goes, and then x.
    """
    if multipliers.min() < 0 or multipliers.max() >= 2**31:
        return None
    lacking = np.maximum(32 - shifts, 0)
    raised = np.minimum(lacking, 31 - np.frexp(multipliers)[1])
    lifts = lacking - raised
    if not x.times(1 << int(lifts.max())).bounds.fits(DType.INT32):
        return None
    bounds = _rounded_bounds(x.bounds, multipliers, shifts)
    multipliers, shifts = multipliers << raised, shifts + lacking
    nudges = _nudges(shifts, twice)
    if not leans.any() and not lifts.any() and x.without_offset().bounds.fits(DType.INT32):
        nudges, x = nudges + x.offset * multipliers, x.without_offset()
    step = materialize(kernel, x, I32)
    if lifts.any():
        step = apply(kernel, Opcode.SHIFT_LEFT, step, lifts)
    operands = [multipliers, nudges, *([leans * 2**31] if leans.any() else [])]
    constants = (kernel.constant(each, I64, evens_first=True) for each in operands)
    high = kernel.step(Opcode.MULTIPLY_HIGH, I32, step, *constants)
    return Expr(apply(kernel, Opcode.SHIFT_RIGHT, high, shifts - 32), bounds)


def _in_full(
    kernel: KernelBuilder, x: Expr, multipliers: Array, shifts: Array, twice: Array
) -> Expr:
    """`numerics.rounding.rescale`, step for step."""
    wide = convert(kernel, materialize(kernel, x), I64)
    product = apply(kernel, Opcode.MULTIPLY, wide, multipliers)
    total = apply(kernel, Opcode.ADD, product, _nudges(shifts, twice))
    if twice.any():
        signs = apply(kernel, Opcode.SHIFT_RIGHT, product, 63)
        lean = apply(kernel, Opcode.AND, signs, twice * 2**31)
        total = kernel.step(Opcode.SUBTRACT, I64, total, lean)
    wraps = x.bounds.magnitude * int(np.abs(multipliers).max()) >= 2**62
    limit = 2 ** (63 - int(shifts.min()))
    bounds = Interval(-limit, limit) if wraps else _rounded_bounds(x.bounds, multipliers, shifts)
    step = apply(kernel, Opcode.SHIFT_RIGHT, total, shifts)
    return Expr(convert(kernel, step, lanes_for(bounds)), bounds)


def _nudges(shifts: Array, twice: Array) -> Array:
    """A half for the whole shift, and one for the first 31 bits where those are rounded too."""
    return np.asarray((1 << (shifts - 1)) + twice * 2**30)


def _rounded_bounds(x: Interval, multipliers: Array, shifts: Array) -> Interval:
    """Wide enough for any rounding, and for the error of the floats that work it out."""
    ratio = float(np.ldexp(np.abs(multipliers), -shifts.astype(np.int32)).max())
    magnitude = int(x.magnitude * ratio * (1 + 2**-40)) + 2
    return Interval(-magnitude, magnitude)
