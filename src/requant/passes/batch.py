"""What becomes of a graph's shapes when its user resizes the open batch."""

from requant.ir import Graph, Node, Shape, ShapeError, Value
from requant.ops import Opaque

PROBE_BATCH = 13
"""The batch size to try a graph at. A model is unlikely to spell this number by chance."""


def with_batch(shape: Shape, batch: int) -> Shape:
    return (batch, *shape[1:])


def probe_shapes(graph: Graph) -> dict[Value, Shape] | None:
    """Every value's shape with the open batch at `PROBE_BATCH`, or None if the graph breaks."""
    shapes = {value: value.shape for value in graph.values()}
    for port in graph.open_batch:
        shapes[graph.inputs[port]] = with_batch(graph.inputs[port].shape, PROBE_BATCH)
    try:
        for node in graph.nodes:
            results = probe_results(node, tuple(shapes[value] for value in node.inputs))
            shapes.update(zip(node.outputs, results, strict=True))
    except ShapeError:
        return None
    return shapes


def probe_results(node: Node, operands: tuple[Shape, ...]) -> tuple[Shape, ...]:
    """The shapes of a node's results, given those of its operands at the probe batch."""
    declared = tuple(value.shape for value in node.outputs)
    if operands == tuple(value.shape for value in node.inputs):
        return declared
    if isinstance(node.op, Opaque):  # it has no shape rule, so the batch is taken to pass through
        return tuple(with_batch(s, PROBE_BATCH) if s[:1] == (1,) else s for s in declared)
    results: tuple[Shape, ...] = node.op.shapes(*operands)
    return results
