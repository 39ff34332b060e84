"""RESCALE's demands on zero points, signs and multipliers."""

from dataclasses import replace

import numpy as np

from requant import prims
from requant.ir import DType, Graph, Node, apply_rules, rewrite
from requant.lowering.term import Term
from requant.numerics.rounding import Rounding
from requant.targets.tosa.legalize.rules import formula


@formula
def subtract_wide_zero_points(node: Node[prims.Rescale], x: Term, *scales: Term) -> Term:
    op = node.op
    return x.centred(op.x_zero).apply(replace(op, x_zero=0), *scales)


@formula
def add_wide_zero_points(node: Node[prims.Rescale], x: Term, *scales: Term) -> Term:
    op = node.op
    steps = x.apply(replace(op, to=DType.INT32, zero=0), *scales)
    low, high = max(op.to.lowest - op.zero, -(2**31)), min(op.to.highest - op.zero, 2**31 - 1)
    return steps.clip(low, high).offset(op.zero).to(op.to)


@formula
def move_signs_to_the_operand(
    node: Node[prims.Rescale], x: Term, multipliers: Term, shifts: Term
) -> Term:
    factors = node.inputs[1].array
    signed = x.centred(node.op.x_zero) * np.sign(factors)
    return signed.apply(replace(node.op, x_zero=0), abs(multipliers.to(DType.INT32)), shifts)


@formula
def round_once(node: Node[prims.Rescale], x: Term, *scales: Term) -> Term | None:
    is_double = node.op.rounding is Rounding.DOUBLE
    return x.apply(replace(node.op, rounding=Rounding.SINGLE), *scales) if is_double else None


def rounding_once(graph: Graph) -> Graph:
    """For hardware without the doubleround extension. Unlike the cures, it changes codes."""
    return apply_rules(graph, [rewrite(prims.Rescale)(round_once)])
