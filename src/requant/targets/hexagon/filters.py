"""A convolution's weights and bias, as a supernode takes them."""

from typing import NamedTuple

import numpy as np

from requant.ir import Array, DType, Node
from requant.numerics.rounding import round_half_away
from requant.targets.hexagon.ranges import Range, unsigned

MIN_CHANNEL_RATIO = 1 / 1024
"""The least channel scale, as a share of the largest. The kernels reject half of it."""

_BIAS_HEADROOM = 8


class Filters(NamedTuple):
    """A weight means its code in `range`, times its channel's scale."""

    codes: Array
    range: Range
    channel_scales: Array | None
    bias: Array
    bias_range: Range


def filters_of(node: Node) -> Filters:
    x, weights = node.inputs[:2]
    codes, bias = unsigned(weights.array), bias_codes(node)
    scales = np.array(weights.quantization.scales, np.float32)
    held_as = DType.of(weights.array)
    range = Range.around(scales.max(), weights.zero_point, held_as)
    if len(scales) == 1:
        return Filters(
            codes, range, None, bias, Range.around(x.scale * weights.scale, 0, DType.INT32)
        )

    # The bias joins after the channel scales, so it needs one step for all channels.
    real = bias.astype(np.float32) * np.float32(x.scale) * scales
    bound = _BIAS_HEADROOM * float(np.abs(real).max())
    if bound:
        bias = round_half_away(2**31 * (real / np.float32(bound)).astype(np.float64))
    return Filters(codes, range, scales / scales.max(), bias.astype(np.int32), Range(-bound, bound))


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
    distance = np.abs(bias_codes(node) * x.scale * scales - Range.of(node.output.type).low)
    needed = distance / (x.scale * offset_limit)
    least = np.maximum(scales, needed if len(scales) > 1 else needed.max()).astype(np.float32)
    return np.asarray(np.maximum(least, least.max() * np.float32(MIN_CHANNEL_RATIO)))
