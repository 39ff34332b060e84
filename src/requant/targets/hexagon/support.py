"""Which layers the library can take, and how a graph is brought into the forms that it can."""

from requant import ops
from requant.errors import Refusal
from requant.ir import DType, Graph, Node, Rewriter, Value, apply_rules, rewrite
from requant.ir.op import Op
from requant.ir.rewrite import Replacement
from requant.targets.hexagon.operators import OPERATORS
from requant.targets.hexagon.traps import TRAPS

_COMPOSED = (ops.FullyConnected, ops.SquaredDifference, ops.Prelu)


def declined(node: Node) -> str | None:
    """Why the library cannot take a layer, however it is quantized."""
    if OPERATORS.find(node.op) is None and not isinstance(node.op, _COMPOSED):
        return "the library has no 8-bit kernel for it that is known to work"
    return next((trap.why for trap in TRAPS if not trap.remedy and trap.holds(node)), None)


def avoid_traps(graph: Graph) -> Graph:
    return apply_rules(graph, [_remedy])


def leftover_refusals(graph: Graph) -> list[Refusal]:
    """The layers that still cannot be emitted after `avoid_traps`."""
    reasons = ((node, _unfit(node) or _trapped(node)) for node in graph.nodes)
    found = (Refusal(node.layer, node.op.name, reason) for node, reason in reasons if reason)
    return list(dict.fromkeys(found))


@rewrite(Op)
def _remedy(node: Node, b: Rewriter) -> Replacement | None:
    trap = None if _unfit(node) else next((trap for trap in TRAPS if trap.holds(node)), None)
    return trap.remedy(node, b) if trap and trap.remedy else None


def _trapped(node: Node) -> str | None:
    return next((trap.why for trap in TRAPS if trap.holds(node)), None)


def _unfit(node: Node) -> str | None:
    """What no remedy can help."""
    data = node.inputs[:1] if isinstance(node.op, ops.Weighted | ops.Gather) else node.inputs
    results = () if isinstance(node.op, ops.ArgExtreme) else node.outputs
    flaws = (activation_flaw(value) for value in (*data, *results))
    return declined(node) or next(filter(None, flaws), None) or _weights_flaw(node)


def activation_flaw(value: Value) -> str | None:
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
