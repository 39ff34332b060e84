"""Activation functions that a framework has decomposed into arithmetic.

The largest e^x would set a scale on which all that matters rounds to zero.
"""

import numpy as np

from requant import ops
from requant.ir import Array, Builder, Node, Rewriter, Value, rewrite
from requant.passes.fusion import Affine, as_affine, without_factor
from requant.passes.matching import (
    fusable,
    is_float,
    made_by,
    operand_orders,
    scalar,
    variable_and_constant,
)

_SIXTH_TOLERANCE = 1e-4  # exporters write a sixth with as few as five digits
_LONGEST_RAMP = 2  # a multiplication and an addition


def _is_elementwise(node: Node) -> bool:
    return is_float(node) and all(value.shape == node.output.shape for value in node.inputs)


def _ramp(gate: Value, x: Value) -> Affine | None:
    """`gate` as a clamped affine function of `x`."""
    clamp = made_by(gate, ops.Clamp)
    ramp = Affine(clamp.input, activation=clamp.op) if clamp else as_affine(gate.producer)
    for _ in range(_LONGEST_RAMP):
        if ramp is None or ramp.x is x:
            break
        inner = as_affine(ramp.x.producer)
        ramp = ramp.after(inner) if inner and inner.activation == ops.UNCLAMPED else None
    return ramp if ramp and ramp.x is x else None


@rewrite(ops.Mul)
def recognize_hard_swish(node: Node[ops.Mul], b: Rewriter) -> Value | None:
    """x * relu6(x + 3), with constant factors anywhere in it."""
    if not _is_elementwise(node):
        return None
    for first, second in operand_orders(node):
        (x, x_factor), (gate, gate_factor) = without_factor(first), without_factor(second)
        ramp = _ramp(gate, x)
        if ramp and _is_hard_sigmoid(ramp):
            factor = np.array(x_factor * gate_factor * ramp.activation.high)
            swish = b.add(ops.HardSwish(), x)
            return Affine(swish, factor, activation=node.op.activation).build(b)
    return None


def _is_hard_sigmoid(ramp: Affine) -> bool:
    """Whether it rises from 0 at x = -3 to its top at x = 3."""
    height = ramp.activation.high
    return ramp.activation.low == 0 and all(
        np.allclose(data, height / parts, rtol=_SIXTH_TOLERANCE, atol=0)
        for data, parts in ((ramp.factor, 6), (ramp.offset, 2))
    )


@rewrite(ops.Mul)
def drop_rounded_sixth(node: Node, b: Rewriter) -> Value | None:
    """What is left after a hard swish of 6 * 0.16667."""
    x, factor = without_factor(node.output)
    is_left_over = x is not node.output and made_by(x, ops.HardSwish)
    return x if is_left_over and abs(factor - 1) < _SIXTH_TOLERANCE else None


@rewrite(ops.Add, ops.Sub)
def recognize_prelu(node: Node[ops.BinaryArithmetic], b: Rewriter) -> Value | None:
    """relu(x) plus a constant times the part of x below zero."""
    is_sum = isinstance(node.op, ops.Add)
    if not _is_elementwise(node) or node.op.activation != ops.UNCLAMPED:
        return None
    for above, below in operand_orders(node):
        relu = made_by(above, ops.Clamp)
        if not relu or relu.op != ops.RELU:
            continue
        if (slopes := _slopes_below_zero(below, relu.input)) is not None:
            return _leaky(b, relu.input, slopes if is_sum else -slopes)
    return None


def _slopes_below_zero(value: Value, x: Value) -> Array | None:
    """The constant c, if `value` is c * min(x, 0), be that written so or with relu(-x)."""
    scaled = as_affine(value.producer)
    if not scaled or scaled.activation != ops.UNCLAMPED or scaled.offset.any():
        return None
    part = _ramp(scaled.x, x)
    if not part or part.offset.any():
        return None
    is_negated = part.activation == ops.RELU and (part.factor < 0).all()
    is_plain = part.activation == ops.Clamp(high=0.0) and (part.factor > 0).all()
    return np.asarray(scaled.factor * part.factor) if is_negated or is_plain else None


@rewrite(ops.Maximum)
def recognize_leaky_relu(node: Node, b: Rewriter) -> Value | None:
    """max(x, c * x), for c below 1."""
    if not _is_elementwise(node):
        return None
    for x, other in operand_orders(node):
        source, slope = without_factor(other)
        if source is x and slope < 1:
            return _leaky(b, x, np.array(slope))
    return None


def _leaky(b: Rewriter, x: Value, slopes: Array) -> Value:
    if slopes.size == 1:
        return b.add(ops.LeakyRelu(float(np.float32(slopes.item()))), x)
    return b.add(ops.Prelu(), x, b.constant(slopes))


ACTIVATION_RULES = (recognize_hard_swish, drop_rounded_sixth, recognize_prelu, recognize_leaky_relu)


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
def recognize_logistic(node: Node[ops.Div], b: Rewriter) -> Value | None:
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
    for old in (exp, *reversed(steps)):
        b.layer = old.layer
        value = b.add(old.op, *(each if each.is_constant else value for each in old.inputs))
    b.layer, operands[lower] = node.layer, value
    return b.add(node.op, *operands)


EXPONENTIAL_RULES = (bound_softplus, recognize_logistic, bound_unselected_exp)
