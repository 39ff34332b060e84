"""How far quantized values are from float ones."""

import math
from dataclasses import dataclass

import numpy as np

from requant.ir import Array, TensorType

EXACT_DB = 200.0
"""What no error at all is reported as, since JSON has no infinity."""


@dataclass(frozen=True)
class Energy:
    """Sums of squares, of the reference and of the difference from it. They merge by addition."""

    signal: float = 0.0
    noise: float = 0.0

    @staticmethod
    def between(reference: Array, actual: Array) -> "Energy":
        wanted = reference.astype(np.float64).ravel()
        with np.errstate(invalid="ignore", over="ignore"):
            error = actual.ravel() - wanted
            return Energy(float(wanted @ wanted), float(error @ error))

    def __add__(self, other: "Energy") -> "Energy":
        return Energy(self.signal + other.signal, self.noise + other.noise)

    @property
    def sqnr_db(self) -> float:
        if self.noise == 0:
            return EXACT_DB
        if not (self.signal > 0 and math.isfinite(self.noise)):
            return -EXACT_DB
        return max(min(10 * math.log10(self.signal / self.noise), EXACT_DB), -EXACT_DB)


def real(values: Array, type: TensorType) -> Array:
    """The real values of a batch of a tensor."""
    return type.quantization.dequantize(values) if type.quantization else values


def stored(values: Array, type: TensorType) -> Array:
    """A batch of real values, as a tensor of this type holds them."""
    if type.quantization:
        return type.quantization.quantize(values, type.dtype)
    return values.astype(type.dtype.numpy, copy=False)
