"""Recognizing the operators that exporters decompose, in the forms that quantize best.

GELU has a dozen decompositions. So instead of matching each, we take any small subgraph of
arithmetic that depends on a single tensor, evaluate it, and compare it with the known curves.
"""

import math
from collections.abc import Iterator
from typing import TypeGuard

import numpy as np

from requant import ops
from requant.ir import Array, Node, Rewriter, Value, rewrite
from requant.ir.graph import OpT
from requant.ops.shapes import broadcast
from requant.passes.layout import transposed
from requant.passes.layout.permutations import inverse, moved
from requant.passes.matching import is_float, made_by, operand_orders, scalar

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


SPELLED_RULES = (
    broadcast_implicitly,
    keep_reduced_axes,
    sum_to_mean,
    recognize_gelu,
    recognize_softmax,
    multiply_by_inverse_root,
    centre_before_squaring,
)
