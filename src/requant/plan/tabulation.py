"""Replacing a long calculation on one 8-bit code, such as x * logistic(x), by a table."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from requant import ops, prims
from requant.ir import Array, Graph, Node, Rewriter, Value, rebuild
from requant.numerics.tables import all_codes

# Roughly, in vector operations for each register of results.
_COSTS = {prims.Lookup: 16, prims.Interpolate: 50, prims.Rescale: 9}


@dataclass(frozen=True)
class ByteFunction:
    """A value as a function of `source`, and what computing it so would cost."""

    source: Value
    table: Array
    cost: int = 0


def tabulate(graph: Graph) -> Graph:
    tabled = {
        value.producer: function
        for value, function in byte_functions(graph).items()
        if is_byte(value) and function.cost > _COSTS[prims.Lookup]
    }

    def visit(node: Node, b: Rewriter) -> Sequence[Value]:
        if node not in tabled:
            return b.reconnect(node).outputs
        source, table = b.mapped(tabled[node].source), b.constant(tabled[node].table)
        return [b.add(prims.Lookup(), source, table, like=node.output.type)]

    return rebuild(graph, visit) if tabled else graph


def byte_functions(graph: Graph) -> dict[Value, ByteFunction]:
    functions: dict[Value, ByteFunction] = {}
    for node in graph.nodes:
        if function := _function_of(node, functions):
            functions[node.output] = function
    return functions


def _function_of(node: Node, functions: dict[Value, ByteFunction]) -> ByteFunction | None:
    """None unless the node computes each value from the same place of one 8-bit tensor alone."""
    if not isinstance(node.op, prims.Elementwise | ops.Select):
        return None
    has_table = isinstance(node.op, prims.Lookup | prims.Interpolate)
    computed = [each for each in node.inputs if not each.is_constant]
    constants = [each for each in node.inputs if each.is_constant]
    if not computed or computed[0].shape != node.output.shape:
        return None
    if not has_table and any(each.array.size > 1 for each in constants):
        return None
    known = {each: functions.get(each) or _identity(each) for each in computed}
    operands = {value: function for value, function in known.items() if function}
    sources = {function.source for function in operands.values()}
    if len(operands) < len(known) or len(sources) > 1:
        return None
    arrays = (operands[x].table if x in operands else x.array.ravel() for x in node.inputs)
    table = np.asarray(node.op.evaluate(*arrays), node.output.dtype.numpy)
    cost = _COSTS.get(type(node.op), 1) + max(function.cost for function in operands.values())
    return ByteFunction(sources.pop(), table, cost)


def _identity(value: Value) -> ByteFunction | None:
    return ByteFunction(value, all_codes(value.dtype)) if is_byte(value) else None


def is_byte(value: Value) -> bool:
    return value.dtype.is_integer and value.dtype.bits == 8
