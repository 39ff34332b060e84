"""What a graph holds: its ports, its operators, and what they cost."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from requant import ops
from requant.ir import Graph, Model, Node
from requant.passes.batch import open_shapes
from requant.quantizer.costs import count_macs
from requant.runtime.base import Ports


@dataclass(frozen=True)
class Port:
    """An input or an output. Real values are scale * (code - zero_point)."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    scale: float | None
    zero_point: int | None
    open_batch: bool = False


def describe_ports(types: Ports, open_batch: frozenset[str] = frozenset()) -> tuple[Port, ...]:
    ports = []
    for name, type in types.items():
        grid = type.quantization
        scale, zero = (grid.scale, grid.zero_point) if grid and grid.axis is None else (None, None)
        ports.append(Port(name, str(type.dtype), type.shape, scale, zero, name in open_batch))
    return tuple(ports)


@dataclass(frozen=True)
class Inventory:
    signature: str | None
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    operators: Mapping[str, int]
    has_codes: bool
    float_layers: tuple[str, ...]
    weight_bytes: int
    macs: int
    """Multiply-accumulates for one run."""
    state: Mapping[str, str]
    """For each input that is a state, the output that feeds it."""
    variables: tuple[Port, ...]
    """The states that the model keeps inside."""


def signature_keys(model: Model) -> list[str | None]:
    """The first signature of each graph."""
    keys = {each.graph: each.key for each in reversed(model.signatures)}
    return [keys.get(index) for index in range(len(model.graphs))]


def inventories(model: Model, written: Model | None = None) -> tuple[Inventory, ...]:
    """`written` has the ports of the file that the model became."""
    ends = (written or model).graphs
    return tuple(map(_take_inventory, model.graphs, ends, signature_keys(model)))


def _take_inventory(graph: Graph, ends: Graph, signature: str | None) -> Inventory:
    """The layers of `graph`, between the ports of `ends`."""
    varying = open_shapes(ends)
    open_outputs = frozenset(
        port for port, value in ends.outputs.items() if varying.get(value.name, ())[:1] == (-1,)
    )
    inputs, outputs = ends.public_types
    variables = {port: x for port, x in ends.input_types.items() if port not in inputs}
    nodes = list(ops.nested_nodes(graph))
    values = [value for each in ops.nested_graphs(graph) for value in each.values()]
    return Inventory(
        signature,
        describe_ports(inputs, ends.open_batch),
        describe_ports(outputs, open_outputs),
        dict(Counter(node.op.name for node in nodes).most_common()),
        has_codes(graph),
        tuple(dict.fromkeys(node.layer for node in nodes if computes_in_float(node))),
        sum(value.type.nbytes for value in values if value.is_constant),
        sum(map(count_macs, graph.nodes)),
        {state.input: state.output for state in ends.states if not state.is_variable},
        describe_ports(variables),
    )


def has_codes(graph: Graph) -> bool:
    return any(value.is_quantized and not value.is_constant for value in graph.values())


def computes_in_float(node: Node) -> bool:
    if isinstance(node.op, ops.Quantize | ops.Dequantize):
        return False
    return any(value.dtype.is_float for value in node.inputs + node.outputs)


def weight_bytes(node: Node) -> int:
    return sum(value.type.nbytes for value in node.inputs if value.is_constant)
