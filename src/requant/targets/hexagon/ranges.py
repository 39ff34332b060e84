"""Hexagon NN's scales: a float32 minimum and maximum, over which the codes lie evenly."""

import math
from typing import NamedTuple, Self

import numpy as np

from requant.ir import Array, DType, TensorType

STEPS = 255
_WHOLE_ENOUGH = 2**-14


class Range(NamedTuple):
    """Unless a method says otherwise, the codes are 0 to 255."""

    low: float
    high: float

    @classmethod
    def around(cls, scale: float, zero_point: int, dtype: DType = DType.UINT8) -> Self:
        """The real values of the type's ends. An int8 code and its uint8 twin share a range."""
        steps = np.array([dtype.lowest - zero_point, dtype.highest - zero_point], np.float32)
        return cls(*(np.float32(scale) * steps).tolist())

    @classmethod
    def of(cls, type: TensorType) -> Self:
        assert type.quantization is not None
        return cls.around(type.quantization.scale, type.quantization.zero_point, type.dtype)

    @property
    def step(self) -> float:
        return (self.high - self.low) / STEPS

    @property
    def wide_step(self) -> float:
        """The step of int32 codes, whose zero is always 0."""
        return (self.high - self.low) / 2**32

    @property
    def zero(self) -> int:
        return min(max(math.floor(-self.low / self.step + 0.5), 0), STEPS)

    def decode(self, codes: Array) -> Array:
        return (codes.astype(np.float64) - self.zero) * self.step

    def encode(self, real: Array) -> Array:
        return np.asarray(np.clip((real - self.low) / self.step + 0.5, 0, STEPS), np.uint8)

    def holding_zero(self) -> "Range":
        """The library's widening, by the end that moves least, that makes real zero a code."""
        low, high = min(self.low, 0.0), max(self.high, 0.0)
        fraction, below = math.modf(-STEPS * low / (high - low))
        if not _WHOLE_ENOUGH < fraction < 1 - _WHOLE_ENOUGH:
            return Range(low, high)
        if below > 0 and (below > STEPS - 2 or (fraction - 1) * low >= fraction * high):
            return Range(low, low - STEPS * low / below)
        return Range(high * (below + 1) / (below + 1 - STEPS), high)


UNIT, SIGNED_UNIT = Range(0.0, 1.0), Range(-1.0, 1.0)


def unsigned(codes: Array) -> Array:
    """The uint8 twins of int8 codes, 128 higher."""
    return codes.view(np.uint8) ^ np.uint8(0x80) if codes.dtype == np.int8 else codes
