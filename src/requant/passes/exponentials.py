"""Activation functions that are spelled with e^x, though they stay small where it is huge.

The largest e^x would set a scale on which all that matters rounds to zero.
"""

from requant import ops
from requant.ir import Builder, Node, Rewriter, Value, rewrite
from requant.passes.matching import fusable, is_float, made_by, scalar, variable_and_constant

_ABOVE = (ops.Relation.GREATER, ops.Relation.GREATER_EQUAL)
_BELOW = (ops.Relation.LESS, ops.Relation.LESS_EQUAL)


def _exponent(value: Value) -> Value | None:
    """x, if `value` is 1 + e^x in float."""
    total = made_by(value, ops.Add)
    if not total or total.op != ops.Add() or not (operands := variable_and_constant(total)):
        return None
    exp = made_by(operands[0], ops.Exp)
    return exp.input if exp and is_float(exp) and scalar(operands[1]) == 1 else None


def softplus(b: Builder, x: Value) -> Value:
    """log(1 + e^x) as max(x, 0) - log(logistic(|x|)), whose logarithm sees only 0.5 to 1."""
    bend = b.add(ops.Log(), b.add(ops.Logistic(), b.add(ops.Abs(), x)))
    return b.add(ops.Sub(), b.add(ops.RELU, x), bend)


@rewrite(ops.Log)
def bound_softplus(node: Node, b: Rewriter) -> Value | None:
    x = _exponent(node.input)
    return softplus(b, x) if x else None


@rewrite(ops.Div)
def recognize_logistic(node: Node, b: Rewriter) -> Value | None:
    """y / (1 + e^x) is y * logistic(-x)."""
    dividend, divisor = node.inputs
    if not (x := _exponent(divisor)):
        return None
    negation = made_by(x, ops.Neg)
    opposite = negation.input if negation else b.add(ops.Mul(), x, b.constant(-1.0))
    return b.add(ops.Mul(node.op.activation), dividend, b.add(ops.Logistic(), opposite))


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
    value = b.add(ops.Clamp(high=threshold), x)
    for step in (exp, *reversed(steps)):
        b.layer = step.layer
        value = b.add(step.op, *(each if each.is_constant else value for each in step.inputs))
    b.layer, operands[lower] = node.layer, value
    return b.add(node.op, *operands)


EXPONENTIAL_RULES = (bound_softplus, recognize_logistic, bound_unselected_exp)
