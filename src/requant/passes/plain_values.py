"""Types for values that are not quantities: indices, and bytes that are cast to float.

A web is a set of tensors that must share a type, as operators make them from one another. Each pass
retypes whole webs, and only those for which that changes no result.
"""

from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, replace

import numpy as np

from requant import ops
from requant.ir import (
    DType,
    Graph,
    Node,
    Quantization,
    Rewriter,
    TensorType,
    Value,
    is_a,
    keep_output_names,
    rebuild,
)
from requant.passes.io_types import BYTES, as_byte
from requant.support.diagnostics import note

_PICKING = (ops.Movement, ops.Select, ops.Minimum, ops.Maximum, ops.Clamp)
_NARROWABLE = (*_PICKING, ops.Compare, ops.Cast, ops.ArgExtreme, ops.ReduceMin, ops.ReduceMax)


@dataclass(frozen=True)
class _Web:
    values: Set[Value]
    nodes: Set[Node]
    """Those that read or write the values."""

    @property
    def has_int32_constants(self) -> bool:
        with np.errstate(invalid="ignore"):
            arrays = (value.array for value in self.values if value.is_constant)
            return all(np.array_equal(data, data.astype(np.int32)) for data in arrays)

    def is_only_cast(self, graph: Graph, to: Callable[[DType], bool], *through: type) -> bool:
        """Whether it comes from inputs, and leaves by casts after nothing but `through`."""
        casts = {n for n in self.nodes if is_a(n, ops.Cast) and to(n.op.to)}
        return (
            bool(casts)
            and all(cast.input in self.values for cast in casts)
            and all(isinstance(node.op, through) for node in self.nodes - casts)
            and self.values.isdisjoint(graph.outputs.values())
            and not self.values.isdisjoint(graph.inputs.values())
        )


def _webs(graph: Graph, dtype: DType) -> Iterator[_Web]:
    """Those of one plain type. A constant may be in several, as each can have a copy."""
    seen: set[Value] = set()
    for start in graph.values():
        if start in seen or start.is_constant or not _is_plain(start, dtype):
            continue
        values, nodes, pending = {start}, set[Node](), [start]
        while pending:
            value = pending.pop()
            for node in {*graph.users[value], *filter(None, [value.producer])} - nodes:
                nodes.add(node)
                found = {x for x in node.inputs + node.outputs if _is_plain(x, dtype)} - values
                values |= found
                pending += (x for x in found if not x.is_constant)
        seen |= values
        yield _Web(values, nodes)


def _is_plain(value: Value, dtype: DType) -> bool:
    return value.dtype is dtype and not value.is_quantized


def narrow_indices(graph: Graph) -> Graph:
    """int32 in place of int64, wherever no value can need more than those at the ports."""
    webs = [web for web in _webs(graph, DType.INT64) if _is_narrowable(web)]
    narrowed = _retyped(graph, webs, DType.INT32)
    _note_ports(graph, narrowed, "the target has no int64 indices")
    return narrowed


def _is_narrowable(web: _Web) -> bool:
    """Arithmetic could overflow, unless its results are places in a tensor."""
    has_places = any(
        (is_a(node, ops.Gather) and node.inputs[1] in web.values)
        or (is_a(node, ops.ArgExtreme) and node.output in web.values)
        for node in web.nodes
    )
    allowed = (*_NARROWABLE, ops.BinaryArithmetic, ops.Sum) if has_places else _NARROWABLE
    is_only_moved = not has_places and all(is_a(node, ops.Movement) for node in web.nodes)
    is_known = all(isinstance(node.op, allowed) for node in web.nodes)
    return is_known and web.has_int32_constants and not is_only_moved


def take_indices_as_integers(graph: Graph, quantities: Set[str]) -> Graph:
    """int32 for each float input that is only cast to indices. A scale would pick other rows.

    The inputs named in `quantities` are known to take fractions, and stay.
    """
    kept = {graph.inputs[port] for port in quantities}

    def is_index(dtype: DType) -> bool:
        return dtype in (DType.INT32, DType.INT64)

    webs = [
        web
        for web in _webs(graph, DType.FLOAT32)
        if web.is_only_cast(graph, is_index, *_PICKING, ops.Compare)
        and web.has_int32_constants
        and kept.isdisjoint(web.values)
    ]
    retyped = _retyped(graph, webs, DType.INT32)
    _note_ports(graph, retyped, "the model only casts it to indices")
    return retyped


def take_bytes_as_codes(graph: Graph) -> Graph:
    """An input of bytes that is only cast to float holds codes, with a scale of 1."""
    webs = [
        web
        for dtype in BYTES
        for web in _webs(graph, dtype)
        if web.is_only_cast(graph, lambda to: to is DType.FLOAT32, ops.Movement)
        and not any(is_a(n, ops.Gather) and n.inputs[1] in web.values for n in web.nodes)
    ]
    ports = {
        port: replace(x.type, quantization=Quantization.per_tensor(1))
        for port, x in graph.inputs.items()
        if any(x in web.values for web in webs)
    }
    return _retyped(graph, webs, DType.FLOAT32, ports)


def _retyped(
    graph: Graph, webs: list[_Web], dtype: DType, coded: Mapping[str, TensorType] | None = None
) -> Graph:
    """`graph` with `dtype` in those webs. Inputs that are `coded` are dequantized to it."""
    if not webs:
        return graph
    values = {value for web in webs for value in web.values}
    nodes = {node for web in webs for node in web.nodes}
    converted: dict[Value, Value] = {}

    def type_of(value: Value) -> TensorType:
        return TensorType(dtype, value.shape) if value in values else value.type

    def operand(value: Value, b: Rewriter) -> Value:
        x = b.mapped(value)
        if x.type == type_of(value):
            return x
        if value not in converted:
            converted[value] = b.constant(x.array, dtype) if x.is_constant else _dequantized(b, x)
        return converted[value]

    def visit(node: Node, b: Rewriter) -> tuple[Value, ...]:
        if node not in nodes:
            return b.reconnect(node).outputs
        op, types = node.op, [type_of(value) for value in node.outputs]
        operands = [operand(value, b) for value in node.inputs]
        if isinstance(op, ops.ArgExtreme):
            op = replace(op, index_type=types[0].dtype)
        elif isinstance(op, ops.Cast):
            if operands[0].type == types[0]:
                return (operands[0],)
            op = ops.Cast(types[0].dtype)
        return b.add_many(op, *operands, like=types)

    ports = {port: type_of(x) for port, x in graph.inputs.items() if x in values}
    return keep_output_names(rebuild(graph, visit, coded or ports), graph)


def _dequantized(b: Rewriter, codes: Value) -> Value:
    """By way of int8, the only type that every target makes from uint8."""
    if codes.dtype is DType.UINT8:
        codes = b.add(ops.Quantize(), codes, like=as_byte(codes.type, DType.INT8))
    return b.add(ops.Dequantize(), codes)


def _note_ports(old: Graph, new: Graph, why: str) -> None:
    sides = ("input", old.inputs, new.inputs), ("output", old.outputs, new.outputs)
    for role, before, after in sides:
        for port, value in after.items():
            if value.dtype is not before[port].dtype:
                note(f"The {role} {port} is now {value.dtype}, not {before[port].dtype}: {why}.")
