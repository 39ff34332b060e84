"""Keeping a model's batch dimension open, though the IR's shapes are static.

A reader folds shape arithmetic into attributes. Reading the model at two batch sizes shows which
attributes depend on the batch, and those are respelled so that they no longer do.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from requant.diagnostics import collect_remarks, warn
from requant.errors import ModelError
from requant.ir import Graph, Node, Op, Rewriter, ShapeError, Value, rebuild
from requant.ops import Broadcast, Opaque, Reshape, Slice, Span
from requant.passes.batch import PROBE_BATCH


class _FixedBatchError(Exception):
    """The argument says what ties the graph to one batch size."""


def read_with_open_batch(read_at: Callable[[int], Graph], ports: Iterable[str]) -> Graph:
    """`read_at(1)`, with the batch of `ports` left open. Where it cannot be, a warning says why.

    `read_at(batch)` reads the graph with that length as the first dimension of each of `ports`.
    """
    graph = read_at(1)
    open_ports = frozenset(ports) & graph.inputs.keys()
    if not open_ports:
        return graph
    try:
        with collect_remarks():  # the second reading has nothing new to say
            probe = read_at(PROBE_BATCH)
        return replace(_generalize(graph, probe), open_batch=open_ports)
    except (ModelError, _FixedBatchError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        warn(f"The open batch dimension is now fixed at 1 ({cause}). --input-shape sets another.")
        return graph


def _generalize(graph: Graph, probe: Graph) -> Graph:
    if len(graph.nodes) != len(probe.nodes):
        raise _FixedBatchError("the layers vary with it")
    twins = dict(zip(graph.nodes, probe.nodes, strict=True))

    def visit(node: Node, b: Rewriter) -> tuple[Value, ...]:
        op = _common_op(node, twins[node])
        if op is None or not _same_constants(node, twins[node]):
            raise _FixedBatchError(f"{node.layer} varies with it")
        if op is node.op:
            return b.reconnect(node).outputs
        types = [value.type for value in node.outputs]
        return b.add_many(op, *map(b.mapped, node.inputs), like=types)

    return rebuild(graph, visit)


def _common_op(node: Node, twin: Node) -> Op | None:
    """One operator that does the work of both nodes."""
    op: Op = node.op
    if type(op) is not type(twin.op):
        return None
    if op == twin.op or isinstance(op, Opaque):
        return op
    match twin.op:
        case Reshape() if node.output.rank == twin.output.rank:
            lengths = zip(node.output.shape, twin.output.shape, strict=True)
            op = Reshape(tuple(one if one == other else -1 for one, other in lengths))
        case Slice(spans=spans):
            op = Slice(tuple(map(_open_span, spans, twin.input.shape)))
        case Broadcast():
            pass
        case _:
            return None
    return op if _fits(op, node) and _fits(op, twin) else None


def _open_span(span: Span, length: int) -> Span:
    return Span() if span.indices(length) == range(length) else span


def _fits(op: Op, node: Node) -> bool:
    try:
        return op.shapes(node.input.shape) == (node.output.shape,)
    except ShapeError:
        return False


def _same_constants(node: Node, twin: Node) -> bool:
    constants, others = ([v.array for v in n.inputs if v.is_constant] for n in (node, twin))
    return len(constants) == len(others) and all(
        np.array_equal(one, other, equal_nan=True)
        for one, other in zip(constants, others, strict=True)
    )
