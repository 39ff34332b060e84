"""Warnings about real values that fill the range of a quantized input badly."""

import numpy as np

from requant.data import Samples
from requant.ir import Array
from requant.support.diagnostics import warn

_MOSTLY_CLIPPED = 0.5
_FEW_CODES = 4
CURE = "Check --mean and --std against the preprocessing that the model was trained with."


def check_codes(samples: Samples) -> None:
    for port, codes in samples.glimpse().items():
        column = samples.columns[port]
        if column.port.type.quantization and not column.holds_codes:
            _check_codes(port, codes)


def _check_codes(port: str, codes: Array) -> None:
    # The lowest code is often plain zero, and so is not counted.
    clipped = np.mean(codes == np.iinfo(codes.dtype).max)
    if clipped > _MOSTLY_CLIPPED:
        warn(f"{clipped:.0%} of the samples' values are beyond the range of {port}. {CURE}")
    elif codes.size > 256 and 0 < int(codes.max()) - int(codes.min()) < _FEW_CODES:
        warn(f"The samples span hardly any of the range of {port}. {CURE}")
