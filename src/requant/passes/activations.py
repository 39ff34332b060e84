"""Activation functions that a framework has spelled out in arithmetic."""

import numpy as np

from requant import ops
from requant.ir import Array, Node, Rewriter, Value, rewrite
from requant.passes.affine import Affine, as_affine, without_factor
from requant.passes.matching import is_float, made_by, operand_orders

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
def recognize_hard_swish(node: Node, b: Rewriter) -> Value | None:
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
def recognize_prelu(node: Node, b: Rewriter) -> Value | None:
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
    """The constant c, if `value` is c * min(x, 0), be that spelled so or with relu(-x)."""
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
