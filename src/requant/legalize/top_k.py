"""Ranking values on a runtime that can only find the largest."""

import numpy as np

from requant import ops
from requant.ir import DType, Node, Rewriter, Value


def top_k_by_arg_max(node: Node[ops.TopK], b: Rewriter) -> Value:
    """One index at a time. `ceiling` is the lowest value where one has been taken."""
    x, last = node.input, node.input.rank - 1
    limits = np.finfo(np.float32) if x.dtype.is_float else np.iinfo(x.dtype.numpy)
    lowest, ceiling = (
        b.constant(np.full(x.shape[-1], end), x.dtype, x.type.quantization)
        for end in (limits.min, limits.max)
    )
    equal, column = ops.Compare(ops.Relation.EQUAL), ops.Reshape((*x.shape[:-1], 1))
    places = b.constant(np.arange(x.shape[-1]), DType.INT32)
    found = [b.add(column, b.add(ops.ArgMax(last), x))]
    while len(found) < node.op.count:
        ceiling = b.add(ops.Select(), lowest, ceiling, b.add(equal, places, found[-1]))
        left = b.add(ops.Minimum(), x, ceiling)
        peak = b.add(ops.ReduceMax((last,), keep_dims=True), left)
        # The peak may be the lowest value too, and an index must still not come twice.
        is_peak = b.add(equal, _comparable(b, left), _comparable(b, peak))
        candidates = b.add(ops.Select(), ceiling, lowest, is_peak)
        found.append(b.add(column, b.add(ops.ArgMax(last), candidates)))
    return b.add(ops.Concat(last), *found)


def _comparable(b: Rewriter, x: Value) -> Value:
    """Codes as plain integers."""
    return b.add(ops.Cast(DType.INT32), x) if x.is_quantized else x
