"""Attention masks, which hide scores from a softmax by adding a huge negative number to them.

No integer range holds both the scores and -3.4e38. But a softmax ignores whatever lies well below
the largest score of its row, so a mask need only reach that far. The samples say how far that is.
"""

from collections.abc import Mapping

import numpy as np

from requant import ops
from requant.data import Samples
from requant.ir import Array, Graph, Node, Rewriter, Value, rebuild
from requant.runtime.litert import LiteRTRuntime
from requant.runtime.observers import Extremes, a_few, observe, reducing, tap
from requant.support.diagnostics import note, warn

_HUGE = 1e3
"""A constant of this size on the way into a softmax is a mask's. BERT's own is 1e4."""

_MARGIN = 16.0
"""A score this far below its row's largest gets a probability of 1e-7."""

_TOLERANCE = 1e-4
_ON_THE_WAY = (ops.Movement, ops.Add, ops.Sub, ops.Mul, ops.Select, ops.Minimum, ops.Maximum)


def tame_masks(graph: Graph, samples: Samples | None) -> Graph:
    """`graph` with masks just deep enough to give the same probabilities on the samples."""
    softmaxes, makers = _find_masks(graph)
    if samples is None or not softmaxes:
        return graph
    floors, depth = _measure(graph, softmaxes, samples)
    tamed = _with_depth(graph, makers, floors, depth)
    first = softmaxes[0].layer
    if not _agree(graph, tamed, softmaxes, samples):
        warn(f"A huge constant leads into {first}, but is no plain mask. It will cost resolution.")
        return graph
    note(f"The attention mask before {first} now reaches {-depth:.0f}, which hides as much.")
    return tamed


def _is_huge(value: Value) -> bool:
    return value.is_constant and value.dtype.is_float and bool((np.abs(value.array) >= _HUGE).any())


def _find_masks(graph: Graph) -> tuple[list[Node], set[Node]]:
    """The softmaxes that huge constants lead into, and the nodes that read those constants."""
    masked: set[Value] = set()
    for node in graph.nodes:
        is_on_the_way = isinstance(node.op, _ON_THE_WAY)
        if is_on_the_way and any(x in masked or _is_huge(x) for x in node.inputs):
            masked.update(node.outputs)
    softmaxes = [n for n in graph.nodes if n.op == ops.Softmax() and n.input in masked]
    leading = {node.input for node in softmaxes}
    makers = set()
    for node in reversed(graph.nodes):
        if not leading.isdisjoint(node.outputs):
            leading.update(masked.intersection(node.inputs))
            if any(map(_is_huge, node.inputs)):
                makers.add(node)
    return softmaxes, makers


def _is_open(scores: Array) -> Array:
    """Which rows have a score that is not masked."""
    return np.asarray(scores.max(-1) > -_HUGE / 2)


def _row_peaks(scores: Array) -> Extremes:
    peaks = scores.max(-1)[_is_open(scores)]
    return Extremes(float(peaks.min(initial=0)), float(peaks.max(initial=0)))


def _measure(
    graph: Graph, softmaxes: list[Node], samples: Samples
) -> tuple[dict[str, float], float]:
    """For each softmax's input the lowest score that matters, and a depth that passes them all."""
    reducers = dict.fromkeys((node.input.name for node in softmaxes), reducing(_row_peaks))
    peaks = observe(graph, a_few(samples), reducers, shard_size=1)
    floors = {name: each.low - _MARGIN for name, each in peaks.items()}
    top = max((each.high for each in peaks.values()), default=0.0)
    # Twice what is needed, since a score that is hidden may be higher than any that was seen.
    return floors, 2 * (top - min(floors.values()))


def _with_depth(
    graph: Graph, makers: set[Node], floors: Mapping[str, float], depth: float
) -> Graph:
    def visit(node: Node, b: Rewriter) -> tuple[Value, ...]:
        def tamed(x: Value) -> Value:
            if node not in makers or not _is_huge(x):
                return b.mapped(x)
            return b.constant(np.where(abs(x.array) < _HUGE, x.array, np.sign(x.array) * depth))

        op = node.op
        if op == ops.Add() and (floor := floors.get(node.output.name)) is not None:
            op = ops.Add(ops.Clamp(low=floor))  # The sum then spends no codes on the mask's depth.
        return b.add_many(op, *map(tamed, node.inputs), like=[y.type for y in node.outputs])

    return rebuild(graph, visit)


def _agree(graph: Graph, tamed: Graph, softmaxes: list[Node], samples: Samples) -> bool:
    pairs = [(node.input.name, node.output.name) for node in softmaxes]
    names = [name for pair in pairs for name in pair]
    runtimes = [LiteRTRuntime(tap(each, names)) for each in (graph, tamed)]
    runs = ([each.run(batch) for each in runtimes] for batch in a_few(samples).batches(1))
    return all(
        np.allclose(before[result][rows], after[result][rows], rtol=0, atol=_TOLERANCE)
        for before, after in runs
        for scores, result in pairs
        if (rows := _is_open(before[scores])).any()
    )
