"""The clamp that a layer ends in, and when the ends of a type do its work."""

import numpy as np

from requant.ir import Node, Value
from requant.ops.pointwise import UNCLAMPED, Clamp

_FAR = 1e18


def activation_of(node: Node) -> Clamp:
    """The clamp that a node is, or ends in."""
    op = node.op
    return op if isinstance(op, Clamp) else getattr(op, "activation", UNCLAMPED)


def is_implied(clamp: Clamp, result: Value) -> bool:
    """Whether the result's codes end where the clamp does, or sooner."""
    if not result.is_quantized:
        return clamp == UNCLAMPED
    dtype, ends = result.dtype, np.clip([clamp.low, clamp.high], -_FAR, _FAR)
    return bool(result.quantization.quantize(ends, dtype).tolist() == [dtype.lowest, dtype.highest])
