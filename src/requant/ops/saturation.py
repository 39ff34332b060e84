"""When the ends of a type do the work of a clamp."""

import numpy as np

from requant.ir import Value
from requant.ops.pointwise import UNCLAMPED, Clamp

_FAR = 1e18


def is_implied(clamp: Clamp, result: Value) -> bool:
    """Whether the result's codes end where the clamp does, or sooner."""
    if not result.is_quantized:
        return clamp == UNCLAMPED
    dtype, ends = result.dtype, np.clip([clamp.low, clamp.high], -_FAR, _FAR)
    return bool(result.quantization.quantize(ends, dtype).tolist() == [dtype.lowest, dtype.highest])
