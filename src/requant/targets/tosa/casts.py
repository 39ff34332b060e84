"""Casts to float, as of a one-hot vector or of raw pixels, without the float."""

import numpy as np

from requant import ops, prims
from requant.ir import DType, Node, Rewriter, Value, rewrite
from requant.numerics.tables import all_codes


@rewrite(ops.Cast)
def select_one_or_zero(node: Node, b: Rewriter) -> Value | None:
    """For a float graph: a choice between two constants can be quantized."""
    if (node.input.dtype, node.output.dtype) != (DType.BOOL, DType.FLOAT32):
        return None
    return b.add(ops.Select(), b.constant(1.0), b.constant(0.0), node.input)


@rewrite(ops.Quantize)
def look_up_cast_codes(node: Node, b: Rewriter) -> Value | None:
    """For a quantized graph: a narrow integer that is cast and then quantized needs one table."""
    cast, grid = node.input.producer, node.output.type.quantization
    if cast is None or cast.op != ops.Cast(DType.FLOAT32) or grid is None or grid.axis is not None:
        return None
    x = cast.input
    if not x.dtype.is_integer or x.dtype.bits not in (8, 16):
        return None
    table = grid.quantize(all_codes(x.dtype).astype(np.float32), node.output.dtype)
    return b.add(prims.Lookup(), x, b.constant(table))
