"""Passes for what TOSA lacks: unsigned codes, and a result for every input."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from requant import ops, prims
from requant.formats.tosa.profile import MAX_SHIFT, MIN_SHIFT
from requant.ir import (
    Array,
    DType,
    Graph,
    Node,
    Op,
    Quantization,
    Rewriter,
    TensorType,
    Value,
    rebuild,
)
from requant.lowering.fixed_point import shift_ties_away
from requant.lowering.term import Term
from requant.numerics.rounding import Rounding
from requant.prims import Fold, Function
from requant.prims.bounds import Bounds, CodeRange, unwrapped_bounds, value_bounds
from requant.support import diagnostics
from requant.targets.tosa.formulas import SHIFTS, recentre, standing_for

_SIGNED = {DType.UINT8: DType.INT8, DType.UINT16: DType.INT16}


def to_signed(graph: Graph) -> Graph:
    """Hold each unsigned code as the signed one that is half the range lower.

    An unsigned port keeps its type, behind a RESCALE.
    """
    outputs = set(graph.outputs.values())

    @cache
    def signed(value: Value, b: Rewriter) -> Term:
        x = Term(b, b.mapped(value))
        return recentre(x, _SIGNED[x.dtype], x_zero=_offset(value)) if x.dtype in _SIGNED else x

    def visit(node: Node, b: Rewriter) -> Value:
        result = node.output
        if not any(map(_offset, (*node.inputs, result))):
            return b.reconnect(node).output
        codes = _on_signed(node, *(signed(value, b) for value in node.inputs))
        if result in outputs and _offset(result):
            unsigned = recentre(codes, result.dtype, zero=_offset(result))
            return standing_for(result, unsigned.value(), b)
        return standing_for(replace(result, type=_signed_type(result)), codes.value(), b)

    return rebuild(graph, visit)


def _offset(value: Value) -> int:
    return 2 ** (value.dtype.bits - 1) if value.dtype in _SIGNED else 0


def _signed_type(value: Value) -> TensorType:
    if value.dtype not in _SIGNED:
        return value.type
    old = value.type.quantization
    moved = old and Quantization(
        old.scales, tuple(zero - _offset(value) for zero in old.zero_points), old.axis
    )
    return TensorType(_SIGNED[value.dtype], value.shape, moved)


def _on_signed(node: Node, x: Term, *others: Term) -> Term:
    """The node's result, held signed, from operands that are."""
    if (op := _moved(node)) is not None:
        return x.apply(op, *others)
    if isinstance(node.op, ops.Gather):
        return x.apply(node.op, others[0].centred(-_offset(node.inputs[1])))
    # The rest depend on where code 0 is, so they get the true codes in a wider type.
    is_pool = isinstance(node.op, prims.WindowAverage) and x.dtype is DType.INT8
    wide = DType.INT16 if is_pool else DType.INT32
    x, *rest = (
        term.centred(-_offset(value)).to(wide) if _offset(value) else term
        for term, value in zip((x, *others), node.inputs, strict=True)
    )
    if isinstance(node.op, prims.Combine) and node.op.function in SHIFTS:
        rest = [rest[0] & (node.input.dtype.bits - 1)]
    if not _offset(node.output):
        return x.apply(node.op, *rest)
    result = x if isinstance(node.op, prims.Convert) else x.apply(node.op, *rest)
    return result.to(_SIGNED[node.output.dtype]) ^ -_offset(node.output)


def _moved(node: Node) -> Op | None:
    """The operator that does the same to signed codes, if there is one."""
    op, before, after = node.op, _offset(node.input), _offset(node.output)
    match op:
        case prims.Rescale():
            to = _SIGNED.get(op.to, op.to)
            return replace(op, to=to, x_zero=op.x_zero - before, zero=op.zero - after)
        case prims.Product():
            weight_zero = op.weight_zero - _offset(node.inputs[1])
            return replace(op, x_zero=op.x_zero - before, weight_zero=weight_zero)
        case prims.Clip():
            return prims.Clip(op.low - before, op.high - before)
        case ops.Gather() | prims.Reduce(fold=Fold.SUM):
            return None
        case ops.Movement() | ops.Select() | prims.Lookup() | prims.WindowMax() | prims.Reduce():
            return op
    return None


def guard_ranges(graph: Graph) -> Graph:
    """Where an operand's bounds do not prove an operator defined, a guard makes it so."""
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

    def takes(self, steps: CodeRange) -> bool:
        limit = self.limits.min()
        return self.shifts.min() >= MIN_SHIFT and steps.within(CodeRange(-limit, limit - 1))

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
