"""Which layers the library can take, and how a graph is brought into the forms that it can."""

from collections.abc import Iterator
from dataclasses import replace

from requant import ops
from requant.ir import DType, Graph, Node, Op, Rewriter, Value, apply_rules, rewrite
from requant.ir.rewrite import Replacement
from requant.legalize.ranks import RANK_RULES
from requant.passes import set_io_types
from requant.passes.movement import drop_empty_parts, merge_reshapes
from requant.support.errors import ModelError, Refusal
from requant.targets.hexagon.operators import OPERATORS
from requant.targets.hexagon.traps import TRAPS

_COMPOSED = (ops.FullyConnected, ops.SquaredDifference, ops.Prelu)


def declined(node: Node) -> str | None:
    """Why the library cannot take a layer, however it is quantized."""
    if OPERATORS.find(node.op) is None and not isinstance(node.op, _COMPOSED):
        return "the library has no 8-bit kernel for it that is known to work"
    return next((trap.why for trap in TRAPS if not trap.remedy and trap.holds(node)), None)


def with_uint8_ports(graph: Graph) -> Graph:
    graph = replace(graph, open_batch=frozenset())
    try:
        return set_io_types(graph, DType.UINT8, DType.UINT8)
    except ModelError:
        return graph  # The layer beside the port will be refused, with a better reason.


def fit(graph: Graph) -> Graph:
    """The graph with every trap remedied that can be."""
    rules = (drop_empty_parts, *RANK_RULES, merge_reshapes, _remedy)
    return apply_rules(with_uint8_ports(graph), rules)


def refusals_left(fitted: Graph) -> list[Refusal]:
    reasons = ((node, _unfit(node) or _trapped(node)) for node in fitted.nodes)
    found = [Refusal(node.layer, node.op.name, reason) for node, reason in reasons if reason]
    return list(dict.fromkeys([*found, *_idle_ports(fitted)]))


@rewrite(Op)
def _remedy(node: Node, b: Rewriter) -> Replacement | None:
    trap = None if _unfit(node) else next((trap for trap in TRAPS if trap.holds(node)), None)
    return trap.remedy(node, b) if trap and trap.remedy else None


def _trapped(node: Node) -> str | None:
    return next((trap.why for trap in TRAPS if trap.holds(node)), None)


def _idle_ports(graph: Graph) -> Iterator[Refusal]:
    """Ports of the wrong type that no layer reads or writes, and is refused for."""
    for port, value in (*graph.inputs.items(), *graph.outputs.items()):
        if not value.producer and not graph.users[value] and (flaw := _codes_flaw(value)):
            yield Refusal(port, "port", flaw)


def _unfit(node: Node) -> str | None:
    """What no remedy can help."""
    if isinstance(node.op, ops.Reshape) and node.input.producer and not node.input.is_quantized:
        return None  # of indices, or of a result whose own layer is refused
    data = node.inputs[:1] if isinstance(node.op, ops.Weighted | ops.Gather) else node.inputs
    results = () if isinstance(node.op, ops.ArgExtreme) else node.outputs
    flaws = map(_codes_flaw, (*data, *results))
    return declined(node) or next(filter(None, flaws), None) or _weights_flaw(node)


def _codes_flaw(value: Value) -> str | None:
    if value.dtype not in (DType.INT8, DType.UINT8) or not value.is_quantized:
        return f"it works on {value.dtype}, and the library on 8-bit codes"
    if len(value.quantization.scales) > 1 or value.scale == 0:
        return f"{value.name} must have one scale, above zero"
    return None


def _weights_flaw(node: Node) -> str | None:
    if not isinstance(node.op, ops.Weighted):
        return None
    _, weights, *bias = node.inputs
    if not weights.is_quantized or weights.dtype.bits > 8:
        return f"its weights are {weights.dtype}, and must be 8-bit codes"
    if any(each.dtype is not DType.INT32 for each in bias):
        return "its bias must be int32"
    grid = weights.quantization
    if max(grid.scales) == 0:
        return "its largest weight scale is zero"
    if grid.axis not in (None, node.op.channel_axis) or len(set(grid.zero_points)) > 1:
        return "its weights must have one zero point, and scales by output channel"
    return None
