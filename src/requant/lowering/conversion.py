"""Into codes, out of them, and from one scale to another."""

from requant import ops
from requant.ir import DType, Node, Value
from requant.lowering.arithmetic import Arithmetic
from requant.lowering.registry import CODE_TYPES, on_anything, require, require_one_scale
from requant.lowering.scaling import multiplier, scale
from requant.lowering.term import Term

_PORT_TYPES = (*CODE_TYPES, DType.UINT16)
"""No TFLite kernel takes uint16, but the ports of 16-bit QNN models have it."""
_REQUANTIZABLE = (*_PORT_TYPES, DType.INT32)


@on_anything.register(ops.Quantize)
def quantize(node: Node, _: Arithmetic, x: Term) -> Term:
    source, output = node.input, node.output
    if x.dtype is DType.FLOAT32:
        return _from_float(x, output)
    fits = source.dtype in _REQUANTIZABLE and output.dtype in _REQUANTIZABLE
    require(fits, f"no runtime has a kernel from {source.dtype} to {output.dtype}")
    require_one_scale(source, output)
    by = multiplier(source.scale, output.scale)
    return scale(x, by, output, x_zero=source.zero_point)


def _from_float(x: Term, output: Value) -> Term:
    """A float32 division, then ties away."""
    fits = output.is_quantized and output.dtype in _PORT_TYPES
    require(fits, f"no runtime has a kernel from float32 to {output.type}")
    scales, zero_points = output.quantization.broadcast(output.rank)
    require(scales.all(), "its output has a scale of zero")
    steps = x.divide(scales)
    if not zero_points.any():
        return steps.to(output.dtype)
    # Bounded first, so that adding the zero point cannot wrap.
    return (steps.to(DType.INT32).clip(-(2**16), 2**16) + zero_points).saturate(output.dtype)


@on_anything.register(ops.Dequantize)
def dequantize(node: Node, _: Arithmetic, x: Term) -> Term:
    """float32 holds the steps exactly, so its product is the kernel's float64 one, rounded."""
    source = node.input
    fits = source.is_quantized and x.dtype in _PORT_TYPES
    require(fits, f"no runtime has a kernel from {source.type} to float32")
    scales, zero_points = source.quantization.broadcast(source.rank)
    steps = x.to(DType.INT32) - zero_points if zero_points.any() else x
    return steps.to(DType.FLOAT32) * scales
