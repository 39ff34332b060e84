"""Recognizing the activations and other operators that exporters decompose.

The largest e^x would set a scale on which all that matters rounds to zero.

GELU has a dozen decompositions. So instead of matching each, we take any small subgraph of
arithmetic that depends on a single tensor, evaluate it, and compare it with the known curves.
"""

import math
from collections.abc import Iterator
from typing import TypeGuard

import numpy as np

from requant import ops
from requant.ir import Array, Builder, Node, Rewriter, Value, rewrite
from requant.ir.graph import OpT
from requant.ops.shapes import broadcast
from requant.passes.fusion import Affine, as_affine, without_factor
from requant.passes.layout import transposed
from requant.passes.layout.permutations import inverse, moved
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


_ABOVE = (ops.Relation.GREATER, ops.Relation.GREATER_EQUAL)
_BELOW = (ops.Relation.LESS, ops.Relation.LESS_EQUAL)


@rewrite(ops.Select)
def recognize_selected_prelu(node: Node, b: Rewriter) -> Value | None:
    """x where it is above zero, and elsewhere a constant times x, or zero."""
    *branches, condition = node.inputs
    test = made_by(condition, ops.Compare)
    if not test or test.op.relation not in _ABOVE + _BELOW:
        return None
    x, zero = sorted(test.inputs, key=lambda value: value.is_constant)
    is_above = (test.op.relation in _ABOVE) == (x is test.input)
    above, below = branches if is_above else reversed(branches)
    if scalar(zero) != 0 or above is not x or x.type != node.output.type:
        return None
    if scalar(below) == 0:
        return b.add(ops.RELU, x)
    line = as_affine(below.producer)
    if not line or line.x is not x or line.activation != ops.UNCLAMPED or line.offset.any():
        return None
    return _leaky(b, x, line.factor)


def _leaky(b: Rewriter, x: Value, slopes: Array) -> Value:
    if slopes.size == 1:
        return b.add(ops.LeakyRelu(float(np.float32(slopes.item()))), x)
    return b.add(ops.Prelu(), x, b.constant(slopes))


ACTIVATION_RULES = (
    recognize_hard_swish,
    drop_rounded_sixth,
    recognize_prelu,
    recognize_leaky_relu,
    recognize_selected_prelu,
)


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


_CURVES = (ops.Gelu(), ops.Gelu(approximate=True))
_FAR = np.geomspace(8, 1e6, 24)
_PROBES = np.concatenate([-_FAR, np.linspace(-8, 8, 257), _FAR])
_HEIGHTS = {curve: curve.evaluate(_PROBES) for curve in _CURVES}
_TOLERANCE = 2e-5  # passes constants cut to five digits; the two GELUs are 5e-4 apart
_LARGEST_SUBGRAPH = 12


@rewrite(ops.Mul, ops.Div, ops.Add)
def recognize_gelu(node: Node, b: Rewriter) -> Value | None:
    """A GELU, or a multiple of one: the factor may come later, or be folded elsewhere."""
    for x, steps in _subgraphs(node):
        is_bent = any(isinstance(step.op, ops.Pointwise) for step in steps)
        if x.type != node.output.type or not is_bent:
            continue
        heights = _evaluate(x, steps)
        factor = heights[-1] / _PROBES[-1]
        for curve, expected in _HEIGHTS.items():
            if factor and np.allclose(heights / factor, expected, _TOLERANCE, _TOLERANCE):
                if math.isclose(factor, 1, rel_tol=_TOLERANCE):
                    return b.add(curve, x)
                if len(steps) > 2:
                    return b.add(ops.Mul(), b.add(curve, x), b.constant(factor))
    return None


def _subgraphs(last: Node) -> Iterator[tuple[Value, list[Node]]]:
    """Each nearby tensor that alone determines `last`, with the nodes between, in order."""
    nearby, seen = [last.output], {last.output}
    for value in nearby:
        if len(nearby) <= _LARGEST_SUBGRAPH and value.producer and _is_step(value.producer):
            fresh = [x for x in dict.fromkeys(value.producer.inputs) if x not in seen]
            seen.update(fresh)
            nearby += [x for x in fresh if not x.is_constant]
    for x in nearby[1:]:
        steps: list[Node] = []
        if _collect(last.output, x, seen, steps):
            yield x, steps


def _collect(value: Value, x: Value, nearby: set[Value], steps: list[Node]) -> bool:
    node = value.producer
    if value is x or value.is_constant or node in steps:
        return True
    if node is None or value not in nearby or not _is_step(node):
        return False
    if not all(_collect(operand, x, nearby, steps) for operand in node.inputs):
        return False
    steps.append(node)
    return True


def _is_step(node: Node) -> bool:
    takes_numbers = all(x.type.size == 1 for x in node.inputs if x.is_constant)
    is_arithmetic = isinstance(node.op, ops.Pointwise | ops.BinaryArithmetic)
    return is_arithmetic and takes_numbers and is_float(node)


def _evaluate(x: Value, steps: list[Node]) -> Array:
    known = {x: _PROBES}
    with np.errstate(all="ignore"):
        for step in steps:
            operands = (v.array.ravel() if v.is_constant else known[v] for v in step.inputs)
            known[step.output] = step.op.evaluate(*operands)
    heights = np.broadcast_to(known[steps[-1].output], _PROBES.shape)
    return np.nan_to_num(heights, posinf=0, neginf=0)


def _is_bare(node: Node[OpT] | None) -> TypeGuard[Node[OpT]]:
    """Whether there is such a node, in float and with no activation fused into it."""
    if node is None or not is_float(node):
        return False
    return not isinstance(node.op, ops.BinaryArithmetic) or node.op.activation == ops.UNCLAMPED


@rewrite(ops.Binary)
def broadcast_implicitly(node: Node, b: Rewriter) -> Value | None:
    for index, operand in enumerate(node.inputs):
        expansion = made_by(operand, ops.Broadcast)
        if expansion and not operand.is_quantized:
            operands = list(node.inputs)
            operands[index] = expansion.input
            if broadcast(*(x.shape for x in operands)) == node.output.shape:
                return b.add(node.op, *operands, like=node.output.type)
    return None


@rewrite(ops.Reshape)
def keep_reduced_axes(node: Node, b: Rewriter) -> Value | None:
    """A reduction whose axes a reshape puts back."""
    reduction = made_by(node.input, ops.Reduction)
    if not _is_bare(reduction):
        return None
    keeping = type(reduction.op)(reduction.op.axes, keep_dims=True)
    fits = keeping.shape(reduction.input.shape) == node.output.shape
    return b.add(keeping, reduction.input) if fits else None


@rewrite(ops.Mul, ops.Div)
def sum_to_mean(node: Node, b: Rewriter) -> Value | None:
    is_product = isinstance(node.op, ops.Mul)
    for x, other in operand_orders(node):
        total, number = made_by(x, ops.Sum), scalar(other)
        if total and number and x.type == node.output.type and _is_bare(node):
            count = total.input.type.size / x.type.size
            if math.isclose(number, 1 / count if is_product else count, rel_tol=1e-6):
                return b.add(ops.Mean(total.op.axes, total.op.keep_dims), total.input)
    return None


@rewrite(ops.Div)
def recognize_softmax(node: Node, b: Rewriter) -> Value | None:
    powers, divisor = node.inputs
    exp, total = made_by(powers, ops.Exp), made_by(divisor, ops.Sum)
    if not exp or not total or total.input is not powers or not _is_bare(node):
        return None
    axes = total.op.axes
    if len(axes) != 1 or not total.op.keep_dims:
        return None
    x = exp.input
    if _is_bare(shift := made_by(x, ops.Sub)):
        scores, peak = shift.inputs
        if scores.shape == x.shape and peak.shape == divisor.shape:  # constant along the axis
            x = scores
    order = moved(x.rank, axes[0], x.rank - 1)
    return transposed(b, b.add(ops.Softmax(), transposed(b, x, order)), inverse(order))


@rewrite(ops.Div)
def multiply_by_inverse_root(node: Node, b: Rewriter) -> Value | None:
    """Targets have integer kernels for x * rsqrt(y) that they lack for x / sqrt(y)."""
    x, divisor = node.inputs
    root = made_by(divisor, ops.Sqrt)
    if root is None or not _is_bare(node):
        return None
    inverse_root = b.add(ops.Rsqrt(), root.input)
    is_reciprocal = scalar(x) == 1 and divisor.shape == node.output.shape
    return inverse_root if is_reciprocal else b.add(ops.Mul(), x, inverse_root)


@rewrite(ops.Sub)
def centre_before_squaring(node: Node, b: Rewriter) -> Value | None:
    """A variance as mean(x^2) - mean(x)^2 is a small difference of large, rounded numbers."""
    mean_square, squared = made_by(node.inputs[0], ops.Mean), _base_of_square(node.inputs[1])
    mean = made_by(squared, ops.Mean) if squared else None
    if not mean_square or not mean or mean.op != mean_square.op or not _is_bare(node):
        return None
    x = mean.input
    if _base_of_square(mean_square.input) is not x:
        return None
    centre = mean.output if mean.op.keep_dims else b.add(ops.Mean(mean.op.axes, True), x)
    centred = b.add(ops.Sub(), x, centre)
    return b.add(mean.op, b.add(ops.Mul(), centred, centred))


def _base_of_square(value: Value) -> Value | None:
    product = made_by(value, ops.Mul, ops.Square)
    return product.input if _is_bare(product) and len(set(product.inputs)) == 1 else None


PATTERN_RULES = (
    broadcast_implicitly,
    keep_reduced_axes,
    sum_to_mean,
    recognize_gelu,
    recognize_selected_prelu,
    recognize_softmax,
    multiply_by_inverse_root,
    centre_before_squaring,
)
