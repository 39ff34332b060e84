"""Recovering the operators that exporters spell out, in the forms that quantize best."""

import math
from typing import TypeGuard

from requant import ops
from requant.ir import Node, Rewriter, Value, rewrite
from requant.ops.shapes import broadcast
from requant.passes.curves import recognize_gelu
from requant.passes.layout import transposed
from requant.passes.layout.orders import inverse, moved
from requant.passes.matching import is_float, made_by, operand_orders, scalar


def _is_bare(node: Node | None) -> TypeGuard[Node]:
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
    mean = squared and made_by(squared, ops.Mean)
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


SPELLED_RULES = (
    broadcast_implicitly,
    keep_reduced_axes,
    sum_to_mean,
    recognize_gelu,
    recognize_softmax,
    multiply_by_inverse_root,
    centre_before_squaring,
)
