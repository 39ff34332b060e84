"""Recovering the operators that exporters spell out, in the forms that quantize best."""

import math

from requant import ops
from requant.formats.onnx.call import known_number
from requant.formats.onnx.curves import compose_erf, recognize_curve
from requant.ir import Graph, Node, Op, Rewriter, Value, apply_rules, rewrite
from requant.ops.shapes import broadcast
from requant.passes.layout import transposed
from requant.passes.layout.orders import inverse, moved


def recover_patterns(graph: Graph) -> Graph:
    rules = [
        broadcast_implicitly,
        keep_reduced_axes,
        sum_to_mean,
        recognize_curve,
        recognize_softmax,
        multiply_by_inverse_root,
        centre_before_squaring,
    ]
    return apply_rules(apply_rules(graph, rules), [compose_erf])


def _made_by(value: Value, kind: type[Op]) -> Node | None:
    node = value.producer
    return node if node and isinstance(node.op, kind) else None


@rewrite(ops.Binary)
def broadcast_implicitly(node: Node, b: Rewriter) -> Value | None:
    for index, operand in enumerate(node.inputs):
        if expansion := _made_by(operand, ops.Broadcast):
            operands = list(node.inputs)
            operands[index] = expansion.input
            if broadcast(*(x.shape for x in operands)) == node.output.shape:
                return b.add(node.op, *operands)
    return None


@rewrite(ops.Reshape)
def keep_reduced_axes(node: Node, b: Rewriter) -> Value | None:
    """A reduction whose axes a reshape puts back."""
    reduction = _made_by(node.input, ops.Reduction)
    if reduction is None:
        return None
    keeping = type(reduction.op)(reduction.op.axes, keep_dims=True)
    fits = keeping.shape(reduction.input.shape) == node.output.shape
    return b.add(keeping, reduction.input) if fits else None


@rewrite(ops.Mul, ops.Div)
def sum_to_mean(node: Node, b: Rewriter) -> Value | None:
    is_product = isinstance(node.op, ops.Mul)
    for x, other in (node.inputs, node.inputs[::-1])[: 1 + is_product]:
        total, number = _made_by(x, ops.Sum), known_number(other)
        if total and number and x.type == node.output.type and x.dtype.is_float:
            count = total.input.type.size / x.type.size
            if math.isclose(number, 1 / count if is_product else count, rel_tol=1e-6):
                return b.add(ops.Mean(total.op.axes, total.op.keep_dims), total.input)
    return None


@rewrite(ops.Div)
def recognize_softmax(node: Node, b: Rewriter) -> Value | None:
    powers, divisor = node.inputs
    exp, total = _made_by(powers, ops.Exp), _made_by(divisor, ops.Sum)
    if not exp or not total or total.input is not powers:
        return None
    axes = total.op.axes
    if len(axes) != 1 or not total.op.keep_dims:
        return None
    x = exp.input
    if shift := _made_by(x, ops.Sub):
        scores, peak = shift.inputs
        if scores.shape == x.shape and peak.shape == divisor.shape:  # constant along the axis
            x = scores
    order = moved(x.rank, axes[0], x.rank - 1)
    return transposed(b, b.add(ops.Softmax(), transposed(b, x, order)), inverse(order))


@rewrite(ops.Div)
def multiply_by_inverse_root(node: Node, b: Rewriter) -> Value | None:
    """Targets have integer kernels for x * rsqrt(y) that they lack for x / sqrt(y)."""
    x, divisor = node.inputs
    root = _made_by(divisor, ops.Sqrt)
    if root is None:
        return None
    inverse_root = b.add(ops.Rsqrt(), root.input)
    is_reciprocal = known_number(x) == 1 and divisor.shape == node.output.shape
    return inverse_root if is_reciprocal else b.add(ops.Mul(), x, inverse_root)


@rewrite(ops.Sub)
def centre_before_squaring(node: Node, b: Rewriter) -> Value | None:
    """A variance as mean(x^2) - mean(x)^2 is a small difference of large, rounded numbers."""
    mean_square, squared = _made_by(node.inputs[0], ops.Mean), _base_of_square(node.inputs[1])
    mean = squared and _made_by(squared, ops.Mean)
    if not mean_square or not mean or mean.op != mean_square.op or not mean.input.dtype.is_float:
        return None
    x = mean.input
    if _base_of_square(mean_square.input) is not x:
        return None
    centre = mean.output if mean.op.keep_dims else b.add(ops.Mean(mean.op.axes, True), x)
    centred = b.add(ops.Sub(), x, centre)
    return b.add(mean.op, b.add(ops.Mul(), centred, centred))


def _base_of_square(value: Value) -> Value | None:
    product = _made_by(value, ops.Mul)
    return product.input if product and product.inputs[0] is product.inputs[1] else None
