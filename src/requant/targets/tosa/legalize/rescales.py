"""RESCALE's demands on zero points, signs and multipliers."""

from dataclasses import replace

import numpy as np

from requant import prims
from requant.ir import DType, Graph, Node, apply_rules
from requant.lowering.term import Term
from requant.numerics.rounding import Rounding
from requant.targets.tosa.legalize.rules import legalization

_MAY_HAVE_ZERO_POINTS = (DType.INT8, DType.UINT8, DType.UINT16)


@legalization(prims.Rescale)
def subtract_wide_zero_points(node: Node, x: Term, *scales: Term) -> Term | None:
    op: prims.Rescale = node.op
    if not op.x_zero or x.dtype in _MAY_HAVE_ZERO_POINTS:
        return None
    return x.centred(op.x_zero).apply(replace(op, x_zero=0), *scales)


@legalization(prims.Rescale)
def add_wide_zero_points(node: Node, x: Term, *scales: Term) -> Term | None:
    op: prims.Rescale = node.op
    if not op.zero or op.to in _MAY_HAVE_ZERO_POINTS:
        return None
    steps = x.apply(replace(op, to=DType.INT32, zero=0), *scales)
    low, high = max(op.to.lowest - op.zero, -(2**31)), min(op.to.highest - op.zero, 2**31 - 1)
    return steps.clip(low, high).offset(op.zero).to(op.to)


@legalization(prims.Rescale)
def move_signs_to_the_operand(node: Node, x: Term, multipliers: Term, shifts: Term) -> Term | None:
    factors = node.inputs[1].array
    if factors.min() >= 0 or x.dtype is DType.INT64:
        return None
    signed = x.centred(node.op.x_zero) * np.sign(factors)
    return signed.apply(replace(node.op, x_zero=0), abs(multipliers.to(DType.INT32)), shifts)


@legalization(prims.Rescale)
def round_once_where_it_is_the_same(node: Node, x: Term, *scales: Term) -> Term | None:
    """The second rounding comes only with a shift over 31. Without it no extension is needed."""
    if node.op.rounding is not Rounding.DOUBLE or node.inputs[2].array.max() > 31:
        return None
    return x.apply(replace(node.op, rounding=Rounding.SINGLE), *scales)


@legalization(prims.Rescale)
def _round_once(node: Node, x: Term, *scales: Term) -> Term | None:
    if node.op.rounding is not Rounding.DOUBLE:
        return None
    return x.apply(replace(node.op, rounding=Rounding.SINGLE), *scales)


def rounding_once(graph: Graph) -> Graph:
    """For hardware without the doubleround extension. Unlike the rules here, it changes codes."""
    return apply_rules(graph, [_round_once])


RULES = (
    subtract_wide_zero_points,
    add_wide_zero_points,
    move_signs_to_the_operand,
    round_once_where_it_is_the_same,
)
