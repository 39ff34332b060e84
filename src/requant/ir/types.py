"""The type of a tensor."""

import math
from dataclasses import dataclass

from requant.numerics.dtypes import DType, Shape
from requant.numerics.quantization import Quantization
from requant.support.limits import MAX_RANK, MAX_TENSOR_ELEMENTS


@dataclass(frozen=True)
class TensorType:
    """Shapes are always static: an open batch dimension is 1 here, and marked on the graph."""

    dtype: DType
    shape: Shape
    quantization: Quantization | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return -(-self.size * self.dtype.bits // 8)

    def flaw(self) -> str | None:
        """What makes this type impossible, if anything does."""
        if len(self.shape) > MAX_RANK:
            return f"its rank of {len(self.shape)} is over the limit of {MAX_RANK}"
        if any(length < 0 for length in self.shape):
            return f"its shape {list(self.shape)} has a negative length"
        if math.prod(max(length, 1) for length in self.shape) > MAX_TENSOR_ELEMENTS:
            return (
                f"its shape {list(self.shape)} is over the limit of {MAX_TENSOR_ELEMENTS:,} values"
            )
        return self._quantization_flaw(self.quantization) if self.quantization else None

    def _quantization_flaw(self, quantization: Quantization) -> str | None:
        axis, scales = quantization.axis, quantization.scales
        if not self.dtype.is_integer:
            return f"it is {self.dtype}, yet has a scale"
        if axis is not None and (axis < 0 or self.shape[axis : axis + 1] != (len(scales),)):
            return f"its {len(scales)} scales do not fit axis {axis} of {list(self.shape)}"
        if not quantization.has_sound_scales:
            return "it has a scale that is negative or not finite"
        least, greatest = quantization.zero_point_span
        if least < self.dtype.lowest or greatest > self.dtype.highest:
            return f"it has a zero point outside {self.dtype}"
        return None

    def __str__(self) -> str:
        text = f"{self.dtype}[{', '.join(map(str, self.shape))}]"
        return f"{text} ({self.quantization})" if self.quantization else text
