"""Primitives are defined for every input, and TOSA's operators are not.

Where the bounds of an operand do not prove it safe, a guard makes it so. The codes stay the same.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from requant import prims
from requant.formats.tosa.profile import MAX_SHIFT, MIN_SHIFT
from requant.ir import Array, DType, Graph, Node, Rewriter, Value, rebuild
from requant.lowering.fixed_point import shift_ties_away
from requant.lowering.term import Term
from requant.numerics.rounding import Rounding
from requant.prims import Function
from requant.prims.bounds import Bounds, Interval, unwrapped_bounds, value_bounds
from requant.support import diagnostics
from requant.targets.tosa.legalize.rules import SHIFTS, standing_for


def guard_ranges(graph: Graph) -> Graph:
    bounds = value_bounds(graph)

    def visit(node: Node, b: Rewriter) -> Value:
        guard = _GUARDS.get(type(node.op))
        found = guard and guard(node, bounds, *(Term(b, b.mapped(each)) for each in node.inputs))
        return standing_for(node.output, found.value(), b) if found else b.reconnect(node).output

    return rebuild(graph, visit)


def _combine(node: Node[prims.Combine], bounds: Bounds, a: Term, b: Term) -> Term | None:
    low, high = bounds[node.inputs[1]]
    if node.op.function in SHIFTS and not 0 <= low <= high < a.dtype.bits:
        return a.apply(node.op, b & (a.dtype.bits - 1))
    if node.op.function is Function.DIVIDE and low <= 0 <= high:
        undefined = b.equals(0)
        return a.divide(b.unless(undefined, 1)).unless(undefined, 0)
    return None


class _Scaling(NamedTuple):
    """A rescale's multipliers and shifts, in int64."""

    factors: Array
    shifts: Array

    def apply(self, op: prims.Rescale, x: Term, width: DType = DType.INT32) -> Term:
        return x.apply(op, x.constant(self.factors, width), x.constant(self.shifts, DType.INT32))

    @property
    def limits(self) -> Array:
        """With 32-bit multipliers, the operand must lie less than this from its zero point."""
        return np.asarray(2 ** np.clip(self.shifts - 1, 0, 31))

    def takes(self, steps: Interval) -> bool:
        limit = self.limits.min()
        return self.shifts.min() >= MIN_SHIFT and steps.within(Interval(-limit, limit - 1))

    def saturates_within_limits(self, to: DType) -> bool:
        """At a limit the result is about half a multiplier, which may be far beyond `to`."""
        return to.bits <= 16 and bool(np.all((self.factors >= 2**19) | (self.limits == 2**31)))

    def shortened(self) -> "_Scaling | None":
        """The same ratios with 16-bit multipliers, which take any operand, if no bit is lost."""
        excess = np.maximum(np.frexp(self.factors)[1] - 15, 0)
        exact = np.all(self.factors % 2**excess == 0) and np.all(self.shifts - excess >= MIN_SHIFT)
        return _Scaling(self.factors >> excess, self.shifts - excess) if exact else None


def _rescale(node: Node[prims.Rescale], bounds: Bounds, x: Term, *_: Term) -> Term | None:
    """The plainest form that is defined for all of the operand's values."""
    op = node.op
    factors, shifts = (value.array.astype(np.int64) for value in node.inputs[1:])
    by = _Scaling(factors, np.where(factors == 0, MAX_SHIFT, shifts))
    if x.dtype is DType.INT64:
        return by.apply(op, x, DType.INT16) if factors.max() < 2**15 else None
    if by.takes(bounds[node.input].moved(-op.x_zero)):
        return by.apply(op, x)
    short, result = by.shortened(), unwrapped_bounds(node, bounds)
    if short and op.rounding is Rounding.SINGLE and result and result.fits(DType.INT32):
        return short.apply(op, x, DType.INT16)
    steps = x.centred(op.x_zero)
    if by.saturates_within_limits(op.to):
        return by.apply(replace(op, x_zero=0), steps.maximum(-by.limits).minimum(by.limits - 1))
    if op.rounding is Rounding.SINGLE and by.shifts.max() > 31:
        diagnostics.warn(f"{node.layer}: its rescale is undefined in TOSA on extreme inputs.")
        return by.apply(op, x)
    return _multiplied(steps, by).offset(op.zero).saturate(op.to)


def _multiplied(x: Term, by: _Scaling) -> Term:
    """TFLite's own steps: a shift left, a product of fractions, and a rounding shift right."""
    left, right = np.maximum(31 - by.shifts, 0), np.maximum(by.shifts - 31, 0)
    product = (x << left if left.any() else x).times_fraction(by.factors)
    return shift_ties_away(product, x.like(right)) if right.any() else product


_GUARDS: dict[type, Callable[..., Term | None]] = {prims.Combine: _combine, prims.Rescale: _rescale}
