"""The residual stream of a normalized network, with all else that lies between its products.

A transformer's residual sums hold a few values that dwarf the rest, its norms square them, and
most of its attention lies in probabilities under 1/256. But nearly all of its work is in products,
which can stay in 8 bits.
"""

from collections.abc import Iterable
from itertools import accumulate

from requant import ops
from requant.ir import Graph, Node
from requant.passes.matching import made_by
from requant.quantizer.costs import count_macs
from requant.quantizer.variances import variance_under

_MOST_WIDE_MACS = 0.1
"""The products that apply attention join the stream, up to this share of the multiply-adds."""
_CURVES = (ops.Gelu, ops.Logistic, ops.Tanh)
_BORDERS = (ops.Weighted, ops.BatchMatMul, ops.Stateful, ops.Nesting, ops.Conversion)


def find_residual_stream(graph: Graph) -> list[Node]:
    """In the graph's order. A graph that normalizes nothing has none."""
    stream = _region(graph, filter(variance_under, graph.nodes))
    if not stream:
        return []
    curves = _region(graph, (n for n in _beyond(graph, stream) if isinstance(n.op, _CURVES)))
    # In ConvNeXt a layer lies between the sums and the norm, so they are found from behind.
    sums = (node for node in _beyond(graph, curves) if isinstance(node.op, ops.Add))
    mixers = {node: softmax for node in graph.nodes if (softmax := _attention_of(node))}
    stream |= _region(graph, [*curves, *sums, *mixers.values()])
    allowed = _MOST_WIDE_MACS * sum(map(count_macs, graph.nodes))
    totals = accumulate(map(count_macs, mixers))
    stream.update(node for node, total in zip(mixers, totals, strict=True) if total <= allowed)
    return [node for node in graph.nodes if node in stream]


def _attention_of(node: Node) -> Node | None:
    """The softmax whose probabilities a product applies."""
    for x in node.inputs if isinstance(node.op, ops.BatchMatMul) else ():
        while move := made_by(x, ops.Reshape, ops.Transpose):
            x = move.input
        if softmax := made_by(x, ops.Softmax):
            return softmax
    return None


def _beyond(graph: Graph, region: set[Node]) -> set[Node]:
    """The regions that lie one product further on."""
    after = _readers(graph, _readers(graph, region) - region)
    return _region(graph, (node for node in after if not isinstance(node.op, _BORDERS)))


def _readers(graph: Graph, nodes: Iterable[Node]) -> set[Node]:
    return {reader for node in nodes for value in node.outputs for reader in graph.users[value]}


def _region(graph: Graph, seeds: Iterable[Node]) -> set[Node]:
    """All that real values join to the seeds, with no product between."""
    region = set(seeds)
    pending = list(region)
    while pending:
        node = pending.pop()
        for value in node.inputs + node.outputs:
            if value.is_constant or not value.dtype.is_float:
                continue
            for other in (value.producer, *graph.users[value]):
                if other and other not in region and not isinstance(other.op, _BORDERS):
                    region.add(other)
                    pending.append(other)
    return region
