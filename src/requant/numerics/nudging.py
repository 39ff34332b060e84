"""The grid that quantization-aware training derives from a range."""

import numpy as np
import numpy.typing as npt

from requant.numerics.quantization import Quantization
from requant.numerics.rounding import round_half_away


def nudged_grid(
    low: npt.ArrayLike, high: npt.ArrayLike, bits: int, narrow_range: bool, axis: int | None = None
) -> tuple[Quantization, int, int]:
    """The grid, lowest code and highest code of TensorFlow's FakeQuant kernels, made signed.

    The range keeps its width and shifts until zero is a code. The kernels work on unsigned codes
    in float32, and so does this, since the zero point often falls on a tie. A range without width
    holds only zero; any scale does that.
    """
    low, high = np.asarray(low, np.float32), np.asarray(high, np.float32)
    first, last, middle = int(narrow_range), 2**bits - 1, 2 ** (bits - 1)
    scales = (high - low) / np.float32(last - first)
    scales = np.maximum(scales, np.finfo(np.float32).tiny)
    with np.errstate(over="ignore"):
        zeros = round_half_away(np.clip(np.float32(first) - low / scales, first, last)) - middle
    if axis is None:
        grid = Quantization.per_tensor(scales.item(), zeros.item())
    else:
        grid = Quantization.per_channel(scales, axis, zeros)
    return grid, first - middle, last - middle
