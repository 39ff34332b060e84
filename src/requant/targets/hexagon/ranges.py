"""Hexagon NN's scales, a float32 minimum and maximum, and a supernode's weights on them."""

import math
from typing import NamedTuple, Self

import numpy as np

from requant.ir import Array, DType, Node, TensorType
from requant.numerics.rounding import round_half_away

STEPS = 255
_WHOLE_ENOUGH = 2**-14


class MinMax(NamedTuple):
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

    def holding_zero(self) -> "MinMax":
        """The library's widening, by the end that moves least, that makes real zero a code."""
        low, high = min(self.low, 0.0), max(self.high, 0.0)
        fraction, below = math.modf(-STEPS * low / (high - low))
        if not _WHOLE_ENOUGH < fraction < 1 - _WHOLE_ENOUGH:
            return MinMax(low, high)
        if below > 0 and (below > STEPS - 2 or (fraction - 1) * low >= fraction * high):
            return MinMax(low, low - STEPS * low / below)
        return MinMax(high * (below + 1) / (below + 1 - STEPS), high)


UNIT, SIGNED_UNIT = MinMax(0.0, 1.0), MinMax(-1.0, 1.0)


def unsigned(codes: Array) -> Array:
    """The uint8 twins of int8 codes, 128 higher."""
    return codes.view(np.uint8) ^ np.uint8(0x80) if codes.dtype == np.int8 else codes


MIN_CHANNEL_RATIO = 1 / 1024
"""The least channel scale, as a share of the largest. The kernels reject half of it."""

_BIAS_HEADROOM = 8


class Filters(NamedTuple):
    """A weight means its code in `range`, times its channel's scale."""

    codes: Array
    range: MinMax
    channel_scales: Array | None
    bias: Array
    bias_range: MinMax


def filters_of(node: Node) -> Filters:
    x, weights = node.inputs[:2]
    codes, bias = unsigned(weights.array), bias_codes(node)
    scales = np.array(weights.quantization.scales, np.float32)
    held_as = DType.of(weights.array)
    range = MinMax.around(scales.max(), weights.zero_point, held_as)
    if len(scales) == 1:
        return Filters(
            codes, range, None, bias, MinMax.around(x.scale * weights.scale, 0, DType.INT32)
        )

    # The bias joins after the channel scales, so it needs one step for all channels.
    real = bias.astype(np.float32) * np.float32(x.scale) * scales
    bound = _BIAS_HEADROOM * float(np.abs(real).max())
    if bound:
        bias = round_half_away(2**31 * (real / np.float32(bound)).astype(np.float64))
    return Filters(
        codes, range, scales / scales.max(), bias.astype(np.int32), MinMax(-bound, bound)
    )


def bias_codes(node: Node) -> Array:
    """The bias in steps of the accumulator; zeros for a layer without one."""
    if len(node.inputs) == 2:
        return np.zeros(node.output.shape[-1], np.int32)
    return node.inputs[2].array


def least_scales(node: Node, offset_limit: float) -> Array:
    """The smallest weight scales, no smaller than the present ones, that the kernels can use.

    Each accumulator starts at the distance from the output's minimum to the bias, which has to
    stay under `offset_limit` of its steps.
    """
    x, weights = node.inputs[:2]
    scales = np.array(weights.quantization.scales)
    distance = np.abs(bias_codes(node) * x.scale * scales - MinMax.of(node.output.type).low)
    needed = distance / (x.scale * offset_limit)
    least = np.maximum(scales, needed if len(scales) > 1 else needed.max()).astype(np.float32)
    return np.asarray(np.maximum(least, least.max() * np.float32(MIN_CHANNEL_RATIO)))
