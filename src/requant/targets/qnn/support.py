"""Which layers the provider takes."""

from collections.abc import Callable

import numpy as np

from requant import ops
from requant.ir import DType, Graph, Node, Op, Value
from requant.support.errors import Refusal
from requant.targets.qnn.operators import OPERATORS

NO_FLOAT = "the HTP has no float32, and would compute it in float16 or not at all"

_MAX_RANK = 5  # Between the ports, axes are merged.
_RESPELLED = (ops.Rsqrt, ops.SquaredDifference, ops.BatchShuffle)
_TAKE_PLAIN_VALUES = (ops.Movement, ops.Compare)

_LIMITS: tuple[tuple[type[Op], Callable[[Node], object], str], ...] = (
    (
        ops.Weighted,
        lambda node: not all(operand.is_constant for operand in node.inputs[1:]),
        "its weights and its bias must be constant",
    ),
    (
        ops.Pad,
        lambda node: not all(fill.is_constant for fill in node.inputs[1:]),
        "its fill value must be constant",
    ),
    (ops.Gather, lambda node: node.op.batch_dims, "its indices cannot differ over the batch"),
    (ops.Softmax, lambda node: node.op.beta <= 0, "its beta must be positive"),
    (
        ops.ResizeBilinear,
        lambda node: node.op.align_corners and node.op.half_pixel,
        "it cannot both align corners and centre pixels",
    ),
)


def declined(node: Node) -> str | None:
    """Why the provider cannot take a layer, however it is quantized."""
    if OPERATORS.find(node.op) is None and not isinstance(node.op, _RESPELLED):
        return "requant has no Q/DQ form of it"
    limits = (why for kind, holds, why in _LIMITS if isinstance(node.op, kind) and holds(node))
    return next(limits, None)


def casts_plain_values(node: Node) -> bool:
    """The one layer that may give floats: the provider joins it to the quantize that follows."""
    return isinstance(node.op, ops.Cast) and not (
        node.input.is_quantized or node.input.dtype.is_float
    )


def refusals(graph: Graph) -> list[Refusal]:
    reasons = ((node, declined(node) or _type_flaw(node)) for node in graph.nodes)
    layers = [Refusal(node.layer, node.op.name, reason) for node, reason in reasons if reason]
    return layers + [
        Refusal(port, "port", f"tensors have at most {_MAX_RANK} axes")
        for port, value in (*graph.inputs.items(), *graph.outputs.items())
        if value.rank > _MAX_RANK
    ]


def _type_flaw(node: Node) -> str | None:
    if isinstance(node.op, ops.Quantize | ops.Dequantize):
        has_codes = any(value.is_quantized for value in node.inputs + node.outputs)
        return None if has_codes else NO_FLOAT
    if casts_plain_values(node):
        return None
    if any(value.dtype.is_float for value in node.inputs + node.outputs):
        return NO_FLOAT
    if isinstance(node.op, ops.Cast):
        return "it casts codes, not their values"
    if not node.input.is_quantized and not isinstance(node.op, _TAKE_PLAIN_VALUES):
        return f"it computes on plain {node.input.dtype}"
    if isinstance(node.op, ops.Weighted):
        return _parameters_flaw(*node.inputs[1:])
    grids = (value.quantization for value in node.inputs + node.outputs if value.is_quantized)
    if any(grid.axis is not None for grid in grids):
        return "only weights can have a scale per channel"
    return None


def _parameters_flaw(weights: Value, bias: Value | None = None) -> str | None:
    if not weights.is_quantized or weights.dtype.bits > 8:
        return f"its weights are {weights.dtype}, and must be codes of 4 or 8 bits"
    if bias is not None and np.abs(bias.array).max() > DType.INT32.highest:
        return "its bias does not fit int32"
    return None
