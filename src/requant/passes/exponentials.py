"""Activation functions that are spelled with e^x, though they stay small where it is huge.

The largest e^x would set a scale on which all that matters rounds to zero.
"""

from requant import ops
from requant.ir import Builder, Node, Rewriter, Value, rewrite
from requant.passes.matching import fusable, is_float, made_by, scalar, variable_and_constant

_ABOVE = (ops.Relation.GREATER, ops.Relation.GREATER_EQUAL)
_BELOW = (ops.Relation.LESS, ops.Relation.LESS_EQUAL)


def softplus(b: Builder, x: Value) -> Value:
    """log(1 + e^x) as max(x, 0) - log(logistic(|x|)), whose logarithm sees only 0.5 to 1."""
    bend = b.add(ops.Log(), b.add(ops.Logistic(), b.add(ops.Abs(), x)))
    return b.add(ops.Sub(), b.add(ops.RELU, x), bend)


@rewrite(ops.Log)
def bound_softplus(node: Node, b: Rewriter) -> Value | None:
    total = fusable(node.input, b, ops.Add)
    operands = total and total.op == ops.Add() and variable_and_constant(total)
    if not operands or scalar(operands[1]) != 1 or not is_float(node):
        return None
    exp = made_by(operands[0], ops.Exp)
    return softplus(b, exp.input) if exp and is_float(exp) else None


@rewrite(ops.Select)
def bound_unselected_exp(node: Node, b: Rewriter) -> Value | None:
    """As in SELU: e^x need go no higher than the x at which the other branch takes over."""
    test = made_by(node.inputs[2], ops.Compare)
    if not test or test.op.relation not in _ABOVE + _BELOW:
        return None
    x, threshold = test.inputs[0], scalar(test.inputs[1])
    operands, lower = list(node.inputs), int(test.op.relation in _ABOVE)
    value, steps = operands[lower], []
    while step := fusable(value, b, ops.BinaryArithmetic):
        if not (found := variable_and_constant(step)):
            return None
        value = found[0]
        steps.append(step)
    exp = fusable(value, b, ops.Exp)
    if threshold is None or not exp or exp.input is not x:
        return None
    value = b.add(exp.op, b.add(ops.Clamp(high=threshold), x))
    for step in reversed(steps):
        value = b.add(step.op, *(each if each.is_constant else value for each in step.inputs))
    operands[lower] = value
    return b.add(node.op, *operands)


EXPONENTIAL_RULES = (bound_softplus, bound_unselected_exp)
