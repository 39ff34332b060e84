"""Into codes, out of them, and from one scale to another: multipliers and fused activations."""

import numpy as np
import numpy.typing as npt

from requant import ops, prims
from requant.ir import Array, DType, Node, Value
from requant.lowering.arithmetic import Arithmetic
from requant.lowering.registry import CODE_TYPES, on_anything, require, require_one_scale
from requant.lowering.term import Term
from requant.numerics.rounding import Multiplier, Rounding, round_half_away, to_multiplier

_LARGEST_RATIO = 2**30 - 1


def checked(ratio: npt.ArrayLike, limit: float = _LARGEST_RATIO) -> Array:
    """Ratios of scales in float64, if a kernel can hold them."""
    ratios = np.asarray(ratio, np.float64)
    require(np.isfinite(ratios).all(), "it divides by a scale that is zero, or nearly")
    largest = np.abs(ratios).max()
    require(largest < limit, f"its scales are {largest:.3g} times apart; the limit is {limit:.3g}")
    return ratios


def multiplier(source: npt.ArrayLike, target: float = 1) -> Multiplier:
    """What takes steps of the size `source` to steps of the size `target`."""
    return to_multiplier(checked(np.divide(source, target)))


def rescale(x: Term, by: Multiplier, step: prims.Rescale) -> Term:
    integral = DType.INT16 if x.dtype is DType.INT64 else DType.INT32
    factors = x.constant(by.factor, DType.INT64 if step.rounding.is_float else integral)
    return x.apply(step, factors, x.constant(by.shift, DType.INT32))


def scale(
    x: Term,
    by: Multiplier,
    output: Value | None = None,
    *,
    x_zero: int = 0,
    reach: float | Array | None = None,
    rounding: Rounding = Rounding.DOUBLE,
) -> Term:
    """TFLite's MultiplyByQuantizedMultiplier of `x - x_zero`, as int32 or as codes of `output`.

    For a ratio of 1 or more the kernel first shifts left, in 32 bits. Where `reach`, a bound on
    the operand's size, cannot rule out that this wraps, the shift is a step of its own.
    """
    left = np.maximum(31 - by.shift, 0)
    reach = 2.0**x.dtype.bits if reach is None else reach
    if np.any((left > 0) & (reach * 2.0**left >= 2**31)):
        x, x_zero = x.centred(x_zero) << left, 0
        by = Multiplier(by.factor, by.shift + left)
    to, zero = (output.dtype, output.zero_point) if output else (DType.INT32, 0)
    return rescale(x, by, prims.Rescale(rounding, to, x_zero, zero))


def to_codes(steps: Term, output: Value) -> Term:
    """Steps from real zero, in int32, as codes of `output`."""
    return steps.offset(output.zero_point).saturate(output.dtype)


def activate(codes: Term, clamp: ops.Clamp, output: Value) -> Term:
    """`clamp`, on codes that have the scale and zero point of `output`."""
    if clamp == ops.UNCLAMPED:
        return codes
    require(output.scale > 0, "its output has a scale of zero")
    steps = round_half_away(np.array([clamp.low, clamp.high], np.float32) / output.scale)
    low, high = np.clip(steps + output.zero_point, output.dtype.lowest, output.dtype.highest)
    return codes.clip(int(low), int(high))


_PORT_TYPES = (*CODE_TYPES, DType.UINT16)
"""No TFLite kernel takes uint16, but the ports of 16-bit QNN models have it."""
_REQUANTIZABLE = (*_PORT_TYPES, DType.INT32)


@on_anything.register(ops.Quantize)
def _quantize(node: Node, _: Arithmetic, x: Term) -> Term:
    return quantize(node, x)


def quantize(node: Node, x: Term) -> Term:
    source, output = node.input, node.output
    if x.dtype is DType.FLOAT32:
        return from_float(x, output)
    fits = source.dtype in _REQUANTIZABLE and output.dtype in _REQUANTIZABLE
    require(fits, f"no runtime has a kernel from {source.dtype} to {output.dtype}")
    require_one_scale(source, output)
    by = multiplier(source.scale, output.scale)
    return scale(x, by, output, x_zero=source.zero_point)


def from_float(x: Term, output: Value, *, exactly: bool = False) -> Term:
    """A float32 division, then ties away. `exactly`, it is as if the division were in float64."""
    fits = output.is_quantized and output.dtype in _PORT_TYPES
    require(fits, f"no runtime has a kernel from float32 to {output.type}")
    scales, zero_points = output.quantization.broadcast(output.rank)
    require(scales.all(), "its output has a scale of zero")
    steps = x.divide(scales)
    if exactly:
        # A quotient that was rounded away from zero steps back, in case that made it a tie.
        excess = steps.multiply_add(scales, x * -1, fused=True)
        steps = (steps * (1 - 2**-24)).where(excess * steps > 0, steps)
    if not zero_points.any():
        return steps.to(output.dtype)
    return _moved_to_codes(steps.to(DType.INT32), zero_points, output.dtype)


def quantize_by_product(x: Term, output: Value) -> Term:
    """A float32 product with the scale's reciprocal, then ties to even."""
    inverse = 1 / np.float32(output.scale)
    require(np.isfinite(inverse), "its output has a scale of zero")
    return _moved_to_codes((x * float(inverse)).round_to_even(), output.zero_point, output.dtype)


def _moved_to_codes(steps: Term, zero_points: int | Array, dtype: DType) -> Term:
    """Bounded first, so that adding the zero point cannot wrap."""
    return (steps.clip(-(2**16), 2**16) + zero_points).saturate(dtype)


@on_anything.register(ops.Dequantize)
def dequantize(node: Node, _: Arithmetic, x: Term) -> Term:
    """float32 holds the steps exactly, so its product is the kernel's float64 one, rounded."""
    source = node.input
    fits = source.is_quantized and x.dtype in _PORT_TYPES
    require(fits, f"no runtime has a kernel from {source.type} to float32")
    scales, zero_points = source.quantization.broadcast(source.rank)
    steps = x.to(DType.INT32) - zero_points if zero_points.any() else x
    return steps.to(DType.FLOAT32) * scales
