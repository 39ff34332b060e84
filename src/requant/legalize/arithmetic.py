"""Float operators from the few that every integer target has. They pass over integer nodes."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import wraps

import numpy as np

from requant import ops
from requant.ir import Node, Rewriter, Rule, Value
from requant.ir.graph import OpT
from requant.ir.rewrite import Replacement, Rewrite
from requant.legalize.movement import pooled_maximum
from requant.ops.pointwise import activation_of
from requant.passes.layout.permutations import stored_weights
from requant.passes.matching import is_float, made_by
from requant.support.diagnostics import note

_GELU_SATURATION = 4.0  # beyond it the gate is within 2e-5 of 0 or 1
_DEEPEST_SIGN_PROOF = 6


def _composes(op: type[OpT]) -> Callable[[Rewrite[OpT]], Rule]:
    """As `rewrite`, for float nodes only."""

    def declare(function: Rewrite[OpT]) -> Rule:
        @wraps(function)
        def apply(node: Node[OpT], b: Rewriter) -> Replacement | None:
            return function(node, b) if is_float(node) else None

        return Rule((op,), apply)

    return declare


def _times(b: Rewriter, x: Value, factor: float) -> Value:
    return b.add(ops.Mul(), x, b.constant(float(factor)))


def _plus(b: Rewriter, x: Value, offset: float, activation: ops.Clamp = ops.UNCLAMPED) -> Value:
    return b.add(ops.Add(activation), x, b.constant(float(offset)))


def _squared(b: Rewriter, x: Value) -> Value:
    return b.add(ops.Mul(), x, x)


@_composes(ops.Neg)
def neg_by_mul(node: Node, b: Rewriter) -> Value:
    return _times(b, node.input, -1)


@_composes(ops.Square)
def square_by_mul(node: Node, b: Rewriter) -> Value:
    return _squared(b, node.input)


@_composes(ops.SquaredDifference)
def squared_difference_by_mul(node: Node, b: Rewriter) -> Value:
    return _squared(b, b.add(ops.Sub(), *node.inputs))


@_composes(ops.HardSwish)
def hard_swish_by_mul(node: Node, b: Rewriter) -> Value:
    gate = _times(b, _plus(b, node.input, 3, ops.RELU6), 1 / 6)
    return b.add(ops.Mul(), node.input, gate)


@_composes(ops.Elu)
def elu_by_exp(node: Node, b: Rewriter) -> Value:
    """e^x - 1 lies above x everywhere, and is wanted only below zero."""
    curve = _plus(b, b.add(ops.Exp(), b.add(ops.Clamp(high=0.0), node.input)), -1)
    return b.add(ops.Maximum(), node.input, curve)


@_composes(ops.Gelu)
def gelu_by_logistic(node: Node[ops.Gelu], b: Rewriter) -> Value:
    """The tanh form, as (1 + tanh(u)) / 2 is logistic(2u). The clamp keeps the cubic in range."""
    if not node.op.approximate:
        note("GELU is computed in its tanh form, which is within 0.0005 of the exact one.")
    slope = 2 * math.sqrt(2 / math.pi)
    x = b.add(ops.Clamp(-_GELU_SATURATION, _GELU_SATURATION), node.input)
    growth = _plus(b, _times(b, _squared(b, x), 0.044715 * slope), slope)
    return b.add(ops.Mul(), node.input, b.add(ops.Logistic(), b.add(ops.Mul(), x, growth)))


@_composes(ops.Div)
def div_by_rsqrt(node: Node[ops.Div], b: Rewriter) -> Value:
    """1 / d is rsqrt(|d|) squared, with the sign of d."""
    (dividend, divisor), last = node.inputs, ops.Mul(node.op.activation)
    if root := made_by(divisor, ops.Sqrt):
        return b.add(last, dividend, b.add(ops.Rsqrt(), root.input))
    if _is_never_negative(divisor):
        return b.add(last, dividend, _squared(b, b.add(ops.Rsqrt(), divisor)))
    is_negative = b.add(ops.Compare(ops.Relation.LESS), divisor, b.constant(0.0))
    sign = b.add(ops.Select(), b.constant(-1.0), b.constant(1.0), is_negative)
    reciprocal = _squared(b, b.add(ops.Rsqrt(), b.add(ops.Abs(), divisor)))
    return b.add(last, dividend, b.add(ops.Mul(), reciprocal, sign))


_NEVER_NEGATIVE = (
    ops.Abs,
    ops.Exp,
    ops.Logistic,
    ops.Rsqrt,
    ops.Softmax,
    ops.Sqrt,
    ops.Square,
    ops.SquaredDifference,
)
_KEEP_SIGNS = (ops.Add, ops.Mul, ops.Div, ops.Movement, ops.Pool, ops.Reduction, ops.Resize)


def _is_never_negative(value: Value, depth: int = _DEEPEST_SIGN_PROOF) -> bool:
    node = value.producer
    if node is None or not depth:
        return value.is_constant and bool(np.all(value.array >= 0))
    clamp = activation_of(node)
    is_square = isinstance(node.op, ops.Mul) and node.inputs[0] is node.inputs[1]
    if clamp.low >= 0 or clamp.high < 0:
        return clamp.low >= 0
    if is_square or isinstance(node.op, _NEVER_NEGATIVE):
        return True
    is_narrow = isinstance(node.op, _KEEP_SIGNS) and len(node.inputs) <= 2
    return is_narrow and all(_is_never_negative(each, depth - 1) for each in node.inputs)


@_composes(ops.Softmax)
def softmax_without_beta(node: Node[ops.Softmax], b: Rewriter) -> Value | None:
    return None if node.op.beta == 1 else b.add(ops.Softmax(), _times(b, node.input, node.op.beta))


@_composes(ops.LogSoftmax)
def log_softmax_by_exp(node: Node, b: Rewriter) -> Value:
    last = (node.input.rank - 1,)
    shifted = b.add(ops.Sub(), node.input, b.add(ops.ReduceMax(last, True), node.input))
    total = b.add(ops.Sum(last, True), b.add(ops.Exp(), shifted))
    return b.add(ops.Sub(), shifted, b.add(ops.Log(), total))


@_composes(ops.L2Normalize)
def l2_normalize_by_rsqrt(node: Node, b: Rewriter) -> Value:
    x = node.input
    total = b.add(ops.Sum((x.rank - 1,), True), _squared(b, x))
    return b.add(ops.Mul(), x, b.add(ops.Rsqrt(), b.add(ops.Clamp(1e-12), total)))


@_composes(ops.ReduceMin)
def reduce_min_by_max(node: Node[ops.ReduceMin], b: Rewriter) -> Value:
    return _times(b, pooled_maximum(b, _times(b, node.input, -1), node.op), -1)


@_composes(ops.Weighted)
def add_computed_bias(node: Node[ops.Weighted], b: Rewriter) -> Value | None:
    """Integer kernels hold their bias on the accumulator's grid, where only a constant can be."""
    if len(node.inputs) < 3 or node.inputs[2].is_constant:
        return None
    product = b.add(replace(node.op, activation=ops.UNCLAMPED), *node.inputs[:2])
    return b.add(ops.Add(node.op.activation), product, node.inputs[2])


@_composes(ops.FullyConnected)
def fully_connected_by_matmul(node: Node[ops.FullyConnected], b: Rewriter) -> Value | None:
    """For weights that the graph computes."""
    x, weights, *bias = node.inputs
    if stored_weights(weights):
        return None
    rows = b.add(ops.Reshape((-1, weights.shape[1])), x)
    product = b.add(ops.BatchMatMul(transpose_b=True), rows, weights)
    if bias or node.op.activation != ops.UNCLAMPED:
        product = b.add(ops.Add(node.op.activation), product, *(bias or [b.constant(0.0)]))
    return b.add(ops.Reshape(node.output.shape), product)


@_composes(ops.Prelu)
def prelu_by_parts(node: Node, b: Rewriter) -> Value:
    x, slopes = node.inputs
    below = b.add(ops.Minimum(), x, b.constant(0.0))
    return b.add(ops.Add(), b.add(ops.RELU, x), b.add(ops.Mul(), below, slopes))


ARITHMETIC_RULES = (
    neg_by_mul,
    square_by_mul,
    squared_difference_by_mul,
    hard_swish_by_mul,
    elu_by_exp,
    gelu_by_logistic,
    div_by_rsqrt,
    softmax_without_beta,
    log_softmax_by_exp,
    l2_normalize_by_rsqrt,
    reduce_min_by_max,
    fully_connected_by_matmul,
    add_computed_bias,
)
