"""Primitives are defined for every input, and TOSA's operators are not.

Where the bounds of an operand do not prove it safe, a guard makes it so. The codes stay the same.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from requant import prims
from requant.formats.tosa.profile import MAX_SHIFT, MIN_SHIFT
from requant.ir import Array, DType, Graph, Node, Rewriter, Value, rebuild
from requant.lowering.fixed_point import shift_ties_away
from requant.lowering.term import Term
from requant.numerics.rounding import Rounding
from requant.prims import Function
from requant.prims.bounds import Bounds, Interval, unwrapped_bounds, value_bounds
from requant.targets.tosa.legalize.rules import SHIFTS, standing_for


def guard_ranges(graph: Graph) -> Graph:
    bounds = value_bounds(graph)

    def visit(node: Node, b: Rewriter) -> Value:
        guard = _GUARDS.get(type(node.op))
        found = guard and guard(node, bounds, *(Term(b, b.mapped(each)) for each in node.inputs))
        return standing_for(node.output, found.value(), b) if found else b.reconnect(node).output

    return rebuild(graph, visit)


def _combine(node: Node, bounds: Bounds, a: Term, b: Term) -> Term | None:
    low, high = bounds[node.inputs[1]]
    if node.op.function in SHIFTS and not 0 <= low <= high < a.dtype.bits:
        return a.apply(node.op, b & (a.dtype.bits - 1))
    if node.op.function is Function.DIVIDE and low <= 0 <= high:
        undefined = b.equals(0)
        return a.divide(b.unless(undefined, 1)).unless(undefined, 0)
    return None


def _rescale(node: Node, bounds: Bounds, x: Term, *_: Term) -> Term | None:
    """With 32-bit multipliers, the operand must lie within 2**(shift - 1) of its zero point."""
    op: prims.Rescale = node.op
    factors, shifts = (value.array.astype(np.int64) for value in node.inputs[1:])
    shifts = np.where(factors == 0, MAX_SHIFT, shifts)

    def rescaled(x: Term, op: prims.Rescale, factors: Array, shifts: Array, bits: int) -> Term:
        return x.apply(
            op, x.constant(factors, DType(f"int{bits}")), x.constant(shifts, DType.INT32)
        )

    if x.dtype is DType.INT64:
        return rescaled(x, op, factors, shifts, 16) if factors.max() < 2**15 else None
    limits = 2 ** np.clip(shifts - 1, 0, 31)
    steps = bounds[node.input].moved(-op.x_zero)
    if shifts.min() >= MIN_SHIFT and steps.within(Interval(-limits.min(), limits.min() - 1)):
        return rescaled(x, op, factors, shifts, 32)
    result = unwrapped_bounds(node, bounds)
    short = _shortened(factors, shifts)
    if short and op.rounding is Rounding.SINGLE and result and result.fits(DType.INT32):
        return rescaled(x, op, *short, 16)
    x, op = x.centred(op.x_zero), replace(op, x_zero=0)
    if op.to.bits <= 16 and np.all((factors >= 2**19) | (limits == 2**31)):
        # At either limit the result is about half a multiplier, and has long since saturated.
        return rescaled(x.maximum(-limits).minimum(limits - 1), op, factors, shifts, 32)
    return _by_multiplying(x, op, factors, shifts)


def _shortened(factors: Array, shifts: Array) -> tuple[Array, Array] | None:
    """The same ratios with 16-bit multipliers, which take any operand, if no bit is lost."""
    excess = np.maximum(np.frexp(factors)[1] - 15, 0)
    exact = np.all(factors % 2**excess == 0) and np.all(shifts - excess >= MIN_SHIFT)
    return (factors >> excess, shifts - excess) if exact else None


def _by_multiplying(x: Term, op: prims.Rescale, factors: Array, shifts: Array) -> Term:
    """TFLite's own steps: a shift left, a product of fractions, and a rounding shift right."""
    left, right = np.maximum(31 - shifts, 0), np.maximum(shifts - 31, 0)
    product = (x << left if left.any() else x).times_fraction(factors)
    if right.any():
        product = shift_ties_away(product, x.like(right))
    return product.offset(op.zero).saturate(op.to)


_GUARDS: dict[type, Callable[..., Term | None]] = {prims.Combine: _combine, prims.Rescale: _rescale}
