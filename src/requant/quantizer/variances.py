"""Normalizations whose variance differs widely from row to row, as between a transformer's tokens.

The largest variance sets the scale of the squares and the step of the table for 1 / sqrt, which
leaves ordinary rows a code or two. So the work is done in two stages, which each see only the
square root of that spread:

    rough = 1 / sqrt(mean(x^2) + c)
    1 / sqrt(mean(x^2)) = rough / sqrt(mean((x * rough)^2))

That holds whatever `rough` is, so the second stage also undoes the first one's rounding.
"""

import math
from functools import partial
from typing import NamedTuple

from requant import ops
from requant.data import Samples
from requant.ir import Array, Graph, Node, Rewriter, Value, rebuild
from requant.passes.matching import is_float, made_by, operand_orders, scalar, variable_and_constant
from requant.runtime.observers import Extremes, a_few, observe, reducing
from requant.support.diagnostics import note

_WIDE_SPREAD = 16
"""From this ratio of the largest variance to the smallest, two stages are worth their cost."""

_LARGEST_FIRST_SPREAD = 64
_EPSILON_SHARE = 1e-3
"""Two stages change the variance by epsilon / c of itself, which must stay below this."""


class _Variance(NamedTuple):
    mean: Node
    square: Node
    epsilon: float


class _Stages(NamedTuple):
    """`evened` is x * rough, and rough * fine is the inverse deviation of x."""

    x: Value
    rough: Value
    evened: Value
    fine: Value


def steady_variances(graph: Graph, samples: Samples | None) -> Graph:
    """`graph` with two stages in each normalization that the samples show to need them."""
    variances = {node: found for node in graph.nodes if (found := variance_under(node))}
    if samples is None or not variances:
        return graph
    offsets = _offsets(graph, variances, samples)
    if not offsets:
        return graph
    note(f"{len(offsets)} normalizations take two stages, as their variances differ widely.")

    stages: dict[Value, _Stages] = {}

    def visit(node: Node, b: Rewriter) -> tuple[Value, ...]:
        if node in offsets:
            own = stages[node.output] = _in_two_stages(b, variances[node], offsets[node])
            return (b.add(ops.Mul(), own.rough, own.fine),)
        if isinstance(node.op, ops.Mul):
            # The stages' product has a wider range than either, so it is avoided where it can be.
            for x, factor in operand_orders(node):
                if factor in stages and stages[factor].x is b.mapped(x):
                    return (b.add(node.op, stages[factor].evened, stages[factor].fine),)
        return b.reconnect(node).outputs

    return rebuild(graph, visit)


def variance_under(node: Node) -> _Variance | None:
    """The parts of 1 / sqrt(mean(x^2) + epsilon), if `node` computes that."""
    if not isinstance(node.op, ops.Rsqrt) or not is_float(node):
        return None
    value, epsilon = node.input, 0.0
    total = made_by(value, ops.Add)
    if total and total.op == ops.Add() and (operands := variable_and_constant(total)):
        value, epsilon = operands[0], scalar(operands[1]) or math.inf
    if (clamp := made_by(value, ops.Clamp)) and clamp.op == ops.RELU:
        value = clamp.input
    mean = made_by(value, ops.Mean)
    if not mean or not mean.op.keep_dims:
        return None
    square = mean.input.producer
    return _Variance(mean, square, epsilon) if square and is_square(square) else None


def is_square(node: Node) -> bool:
    is_own_product = node.op == ops.Mul() and len(set(node.inputs)) == 1
    return is_own_product or isinstance(node.op, ops.Square | ops.SquaredDifference)


def _filled_rows(epsilon: float, variances: Array) -> Extremes:
    filled = variances[variances > 2 * epsilon]  # A row of zeros stays so at any scale.
    return Extremes(float(filled.min(initial=math.inf)), max(0.0, float(variances.max())))


def _offsets(graph: Graph, variances: dict[Node, _Variance], samples: Samples) -> dict[Node, float]:
    """For each normalization that needs it, the `c` that halves its spread."""
    reducers = {
        node.input.name: reducing(partial(_filled_rows, variance.epsilon))
        for node, variance in variances.items()
    }
    seen = observe(graph, a_few(samples), reducers, shard_size=1)
    offsets = {}
    for node, variance in variances.items():
        low, high = seen[node.input.name].low, seen[node.input.name].high
        if 0 <= low * _WIDE_SPREAD < high < math.inf:
            offset = max(math.sqrt(low * high), high / _LARGEST_FIRST_SPREAD)
            if abs(variance.epsilon) < _EPSILON_SHARE * offset:
                offsets[node] = offset
    return offsets


def _in_two_stages(b: Rewriter, variance: _Variance, offset: float) -> _Stages:
    def inverse_root(value: Value, added: float) -> Value:
        return b.add(ops.Rsqrt(), b.add(ops.Add(), value, b.constant(added)))

    x, *others = map(b.mapped, variance.square.inputs)
    if isinstance(variance.square.op, ops.SquaredDifference):
        x = b.add(ops.Sub(), x, *others)
    rough = inverse_root(b.mapped(variance.mean.output), offset)
    evened = b.add(ops.Mul(), x, rough)
    rest = b.add(variance.mean.op, b.add(ops.Mul(), evened, evened))
    return _Stages(x, rough, evened, inverse_root(rest, variance.epsilon / offset))
