"""Keeping a batch open through work that knows only fixed shapes.

The work is done for two batch sizes. Where the two graphs differ only in one length of a reshape,
that length is whatever is left, and the graph serves any batch. Size 1 would not do for either:
axes of length 1 may be moved and dropped freely.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from requant import diagnostics
from requant.errors import ModelError
from requant.ir import Graph, Node, Op, Rewriter, Value, rebuild
from requant.ops import Reshape

_TRIAL_SIZES = (2, 3)


def for_any_batch(make: Callable[[int], Graph]) -> Graph:
    """The graph that `make` gives for a batch of 1, left open to other sizes where it can be."""
    try:
        first, second = map(make, _TRIAL_SIZES)
        if (general := _generalize(first, second)) is not None:
            return _resized(first, 1, general)
    except ModelError:
        pass  # The model may still work for a single sample. If not, it fails again below.
    graph = make(1)
    diagnostics.note("The batch is fixed at 1, as some of the model's layers depend on its size.")
    return replace(graph, open_batch=frozenset())


def keeping_batch_open(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    if not graph.open_batch:
        return transform(graph)
    return for_any_batch(lambda size: transform(_resized(graph, size, {})))


def _generalize(first: Graph, second: Graph) -> dict[Node, Op] | None:
    """For each node of `first`, an operator that serves both graphs."""
    if len(first.nodes) != len(second.nodes):
        return None
    twins = dict(zip(first.inputs.values(), second.inputs.values(), strict=True))

    def correspond(one: Value, other: Value) -> bool:
        if one.is_constant and other.is_constant:
            return one.data is other.data or np.array_equal(one.array, other.array, equal_nan=True)
        return twins.get(one) is other

    general = {}
    for one, other in zip(first.nodes, second.nodes, strict=True):
        op = _common_op(one.op, other.op)
        if op is None or len(one.inputs) != len(other.inputs):
            return None
        if not all(map(correspond, one.inputs, other.inputs)):
            return None
        general[one] = op
        twins.update(zip(one.outputs, other.outputs, strict=True))
    same_outputs = all(map(correspond, first.outputs.values(), second.outputs.values()))
    return general if same_outputs else None


def _common_op(one: Op, other: Op) -> Op | None:
    if isinstance(one, Reshape) and isinstance(other, Reshape) and len(one.to) == len(other.to):
        to = tuple(a if a == b else -1 for a, b in zip(one.to, other.to, strict=True))
        return Reshape(to) if to.count(-1) <= 1 else None
    return one if one == other else None


def _resized(graph: Graph, size: int, new_ops: dict[Node, Op]) -> Graph:
    def visit(node: Node, b: Rewriter) -> tuple[Value, ...]:
        like = [value.type for value in node.outputs]
        return b.add_many(new_ops.get(node, node.op), *map(b.mapped, node.inputs), like=like)

    opened = {port: graph.inputs[port].type for port in graph.open_batch}
    types = {port: replace(type, shape=(size, *type.shape[1:])) for port, type in opened.items()}
    return rebuild(graph, visit, types)
