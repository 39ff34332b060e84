"""Which nodes LiteRT's delegate hands to XNNPACK, as of LiteRT 2.4.1.

Breaking one of these limits costs speed and changes the rounding. The layer still runs.
"""

from collections.abc import Mapping

import numpy as np

from requant import ops
from requant.ir import Array, DType, Node, Op, Value
from requant.legalize import Families, Limit, Limits, Phase, data_type, during

_FLOAT = frozenset({DType.FLOAT32, DType.FLOAT16})
_EIGHT_BITS = _FLOAT | {DType.INT8, DType.UINT8}

_KERNELS: Mapping[Families, frozenset[DType]] = {
    (ops.Weighted, ops.BatchMatMul, ops.Add, ops.Sub, ops.Mul): _EIGHT_BITS,
    (ops.Quantize, ops.Dequantize, ops.LeakyRelu, ops.Logistic, ops.Tanh): _EIGHT_BITS,
    (ops.MaxPool, ops.Mean, ops.Sum, ops.ReduceMin, ops.ReduceMax, ops.ResizeBilinear): _EIGHT_BITS,
    (ops.Reshape, ops.Transpose, ops.Concat, ops.Split, ops.Slice, ops.Pad): _EIGHT_BITS,
    ops.DepthShuffle: _EIGHT_BITS,
    ops.Elu: _FLOAT | {DType.INT8},
    (ops.Div, ops.Minimum, ops.Maximum, ops.Prelu, ops.SquaredDifference): _FLOAT,
    (ops.Abs, ops.Neg, ops.Clamp, ops.HardSwish, ops.Gelu, ops.AveragePool, ops.Softmax): _FLOAT,
    (ops.Exp, ops.Log, ops.Sqrt, ops.Rsqrt, ops.Square, ops.Sin, ops.Cos): _FLOAT,
}

_OPAQUE_KERNELS = frozenset({"CEIL", "FLOOR", "ROUND"})
_MOST_AXES = 6


def _lacks_kernel(node: Node) -> bool:
    if isinstance(node.op, ops.Opaque):
        return not set(getattr(node.op.payload, "kinds", [None])) <= _OPAQUE_KERNELS
    taken = (dtypes for families, dtypes in _KERNELS.items() if isinstance(node.op, families))
    is_real = node.input.dtype.is_float or node.input.is_quantized
    return data_type(node) not in next(taken, ()) or not is_real


def _has_channel_scales(node: Node) -> bool:
    return any(v.is_quantized and not v.has_one_scale for v in (node.input, *node.outputs))


def _on_codes(node: Node) -> bool:
    return all(value.has_one_scale for value in node.inputs + node.outputs)


def float32_ratio(output: Value, *factors: Value) -> Array:
    """The product of the factors' scales over the output's, as XNNPACK works it out."""
    product = np.ones((), np.float32)
    for factor in factors:
        product = product * np.squeeze(factor.quantization.scales).astype(np.float32)
    with np.errstate(all="ignore"):
        return np.asarray(product / np.float32(output.scale))


def _sum_out_of_range(node: Node) -> bool:
    ratios = (float32_ratio(node.output, operand) for operand in node.inputs)
    return _on_codes(node) and not all(2**-10 <= ratio < 2**8 for ratio in ratios)


def _product_out_of_range(node: Node) -> bool:
    return _on_codes(node) and not 2**-16 <= float32_ratio(node.output, *node.inputs) < 2**8


def _rescale_out_of_range(node: Node) -> bool:
    return _on_codes(node) and not 2**-8 <= float32_ratio(node.output, node.input) <= 2**7


def _leak_out_of_range(node: Node[ops.LeakyRelu]) -> bool:
    if not _on_codes(node):
        return node.op.slope == 0
    leak = float32_ratio(node.output, node.input) * np.float32(node.op.slope)
    return not (-(2**7) + 2**-8 <= leak <= 2**7 and abs(leak) >= 2**-8)


def _changes_type(node: Node) -> bool:
    """From float, either 8-bit type is taken."""
    allowed = _EIGHT_BITS if node.input.dtype.is_float else {node.input.dtype}
    return node.output.dtype not in allowed


def _has_int4_weights(node: Node) -> bool:
    return node.inputs[1].dtype is DType.INT4


def _has_int8_zero_point(node: Node) -> bool:
    right = node.inputs[1]
    return right.dtype is DType.INT8 and right.is_quantized and any(right.quantization.zero_points)


def _is_static(value: Value) -> bool:
    """The delegate expands constants that are stored as float16 or int8 beforehand."""
    source = value.producer
    if source is None or not value.dtype.is_float or len(source.inputs) != 1:
        return value.is_constant
    return source.input.is_constant and source.input.dtype in (DType.FLOAT16, DType.INT8)


def _has_computed_parameters(node: Node) -> bool:
    is_taken = isinstance(node.op, ops.FullyConnected) and node.inputs[1].dtype.is_float
    return not is_taken and not all(map(_is_static, node.inputs[1:]))


def _skips_pixels(node: Node[ops.Pool]) -> bool:
    return bool(np.greater(node.op.window.stride, node.op.window.kernel).any())


def _splits_oddly(node: Node[ops.Split]) -> bool:
    return len(set(node.op.lengths)) > 1 or not 2 <= len(node.op.lengths) <= 4


def _rescales(node: Node) -> bool:
    return any(each.type.quantization != node.output.type.quantization for each in node.inputs)


XNNPACK_LIMITS = Limits(
    (
        Limit(Op, _lacks_kernel, "XNNPACK has no {dtype} kernel for it"),
        Limit(
            Op,
            lambda node: any(each.rank > _MOST_AXES for each in node.inputs + node.outputs),
            f"XNNPACK takes at most {_MOST_AXES} axes",
        ),
        Limit(ops.Conversion, _has_channel_scales, "XNNPACK converts only with one scale"),
        Limit(ops.Quantize, _changes_type, "XNNPACK does not convert between these types"),
        Limit(ops.Convolution, _has_int4_weights, "XNNPACK's convolutions take no int4 weights"),
        Limit(
            ops.FullyConnected,
            lambda node: _has_int4_weights(node) and node.inputs[1].shape[1] % 2,
            "XNNPACK takes int4 weights only for an even number of inputs",
        ),
        Limit(
            ops.DepthwiseConv2D,
            lambda node: node.input.dtype.is_float and node.inputs[1].is_quantized,
            "XNNPACK takes no integer weights in this float layer",
        ),
        Limit(
            (ops.Weighted, ops.Prelu), _has_computed_parameters, "XNNPACK needs constant weights"
        ),
        Limit(ops.Pool, _skips_pixels, "XNNPACK takes no stride beyond the window"),
        Limit(ops.Softmax, lambda node: node.op.beta != 1, "XNNPACK needs a beta of 1"),
        Limit(ops.Pad, lambda node: len(node.inputs) > 1, "XNNPACK pads only with zero"),
        Limit(ops.Split, _splits_oddly, "XNNPACK splits into two to four equal parts"),
        Limit(ops.Concat, lambda n: not 2 <= len(n.inputs) <= 5, "XNNPACK joins two to five parts"),
        Limit(
            ops.Slice,
            lambda node: any(span.step != 1 for span in node.op.spans),
            "XNNPACK slices without strides",
        ),
        *during(
            Phase.FINISHED,
            Limit(
                (ops.FullyConnected, ops.BatchMatMul),
                lambda node: node.input.is_quantized and _has_int8_zero_point(node),
                "XNNPACK needs a zero point of 0 in the second operand",
            ),
            Limit((ops.Concat, ops.Reshape), _rescales, "XNNPACK does not rescale as it copies"),
            *(
                Limit(families, breaks, "its scales are too far apart for XNNPACK")
                for families, breaks in (
                    ((ops.Add, ops.Sub), _sum_out_of_range),
                    (ops.Mul, _product_out_of_range),
                    ((ops.Quantize, ops.LeakyRelu), _rescale_out_of_range),
                )
            ),
            Limit(ops.LeakyRelu, _leak_out_of_range, "its slope is beyond XNNPACK's range"),
        ),
    )
)


def why_not_xnnpack(node: Node, open_batch: bool = False) -> str | None:
    """Why a node of a finished graph runs on a builtin kernel; None if XNNPACK takes it."""
    if open_batch and isinstance(node.op, ops.TransposeConv2D):
        return "with an open batch its result's shape is computed, and XNNPACK needs it constant"
    return XNNPACK_LIMITS.why(node)
