"""What ONNX or the provider cannot do. Each fault was seen on the HTP emulator."""

import numpy as np

from requant import ops
from requant.ir import DType, Node, Op
from requant.legalize import (
    Limit,
    Limits,
    Phase,
    always,
    close_batch,
    during,
    has_computed_parameters,
    linear,
    movement,
)
from requant.legalize.elementwise import (
    separate_activation,
    subtract_and_square,
)
from requant.legalize.windows import is_dilated, spread_dilated_kernel, unreached
from requant.ops.pointwise import is_implied
from requant.passes.movement import drop_empty_parts, drop_if_type_stays
from requant.targets.qnn import cures
from requant.targets.qnn.operators import OPERATORS
from requant.targets.tflite.limits import LITERT_KERNELS, LITERT_SCALE_LIMITS

_COMPOSED = (ops.Rsqrt, ops.SquaredDifference, ops.BatchShuffle)
_NEED_A_STAND_IN = (ops.Pointwise, ops.Binary, ops.Normalization, ops.ArgExtreme)
_STAND_IN = Limits(LITERT_KERNELS)

_NOT_IN_ONNX = "ONNX has no such operator"


def _computes_in_float(node: Node) -> bool:
    values = node.inputs + node.outputs
    if isinstance(node.op, ops.Quantize | ops.Dequantize):
        return not any(value.is_quantized for value in values)
    # The provider joins a cast of plain values to the quantize that follows.
    floats = node.inputs if isinstance(node.op, ops.Cast) else values
    return any(value.dtype.is_float for value in floats)


def _computes_on_plain_values(node: Node) -> bool:
    may = isinstance(node.op, ops.Movement | ops.Compare | ops.Conversion)
    return not (may or node.input.is_quantized)


def _has_channel_scales(node: Node) -> bool:
    if isinstance(node.op, ops.Weighted | ops.Conversion):
        return False
    return any(
        x.is_quantized and x.quantization.axis is not None for x in node.inputs + node.outputs
    )


_OF_OPERATORS = (
    Limit(
        Op,
        lambda n: OPERATORS.find(n.op) is None and not isinstance(n.op, _COMPOSED),
        "requant has no Q/DQ form of it",
    ),
    Limit(
        Op,
        _computes_in_float,
        "the HTP has no float32, and would compute it in float16 or not at all",
    ),
    Limit(
        _NEED_A_STAND_IN,
        lambda n: _STAND_IN.why(n, Phase.CHOOSING),
        "requant cannot predict it in {dtype}",
        phase=Phase.CHOOSING,
    ),
    *LITERT_SCALE_LIMITS,
    Limit(ops.Weighted, has_computed_parameters, "its weights and its bias must be constant"),
    Limit(ops.Pad, has_computed_parameters, "its fill value must be constant"),
    Limit(ops.Gather, lambda n: n.op.batch_dims, "its indices cannot differ over the batch"),
    Limit(ops.Softmax, lambda n: n.op.beta <= 0, "its beta must be positive"),
    Limit(
        ops.ResizeBilinear,
        lambda n: n.op.align_corners and n.op.half_pixel,
        "it cannot both align corners and centre pixels",
    ),
    Limit(ops.Cast, lambda n: n.input.is_quantized, "it casts codes, not their values"),
)

_OF_INTEGER_LAYERS = (
    Limit(Op, _computes_on_plain_values, "it computes on plain {dtype}"),
    Limit(Op, _has_channel_scales, "only weights can have a scale per channel"),
    Limit(
        ops.Weighted,
        lambda n: not n.inputs[1].is_quantized or n.inputs[1].dtype.bits > 8,
        "its weights must be codes of 4 or 8 bits",
    ),
    Limit(
        ops.Weighted,
        lambda n: any(np.abs(bias.array).max() > DType.INT32.highest for bias in n.inputs[2:]),
        "its bias does not fit int32",
    ),
    Limit(
        ops.Activated,
        lambda n: not is_implied(n.op.activation, n.output),
        "ONNX has no fused activations",
        separate_activation,
    ),
    Limit(
        ops.Clamp,
        lambda n: n.op != ops.RELU or is_implied(n.op, n.output),
        "the provider drops a Clip that follows another layer, whether or not it clips anything",
        cures.clamp_without_clip,
    ),
    Limit(ops.TransposeConv2D, is_dilated, "it cannot be dilated", spread_dilated_kernel),
    Limit(
        ops.TransposeConv2D,
        lambda n: any(unreached(n)),
        "the HTP gets output_padding wrong",
        cures.reach_whole_result,
    ),
    Limit(
        ops.FullyConnected,
        lambda n: n.input.shape[1:] != n.inputs[1].shape[1:],
        "Gemm takes a matrix",
        linear.flatten_rows,
    ),
    Limit(
        ops.BatchMatMul,
        lambda n: n.op.transpose_a or n.op.transpose_b,
        "MatMul cannot transpose",
        cures.transpose_factors,
    ),
    Limit(
        ops.BatchMatMul,
        lambda n: n.inputs[1].is_constant and n.inputs[1].dtype.bits != 8,
        "a constant factor must have 8 bits",
        cures.narrow_constant_factor,
    ),
    Limit(ops.Softmax, lambda n: n.op.beta != 1, "Softmax has no beta", cures.multiply_by_beta),
    Limit(
        (ops.Logistic, ops.Tanh),
        cures.leaves_fixed_grid,
        "at 16 bits the HTP writes on its own grid, whatever the model says",
        cures.keep_fixed_grid,
    ),
    Limit(
        ops.Log,
        lambda n: n.output.dtype.bits == 16 and cures.might_saturate(n),
        "at 16 bits a logarithm wraps round where it should saturate",
        cures.widen_logarithm,
    ),
    Limit(ops.Rsqrt, always, _NOT_IN_ONNX, cures.divide_by_root),
    Limit(ops.SquaredDifference, always, _NOT_IN_ONNX, subtract_and_square),
    Limit(
        ops.Prelu,
        lambda n: n.input.shape != n.output.shape,
        "its slopes may be no larger than its data",
        movement.broadcast_before_prelu.apply,
    ),
    Limit(
        (ops.Movement, ops.Resize, ops.Select, ops.ReduceMin, ops.ReduceMax),
        lambda n: any(cures.is_off_grid(x, n.outputs[0]) for x in n.inputs),
        "it copies codes, and cannot rescale them",
        cures.requantize_first,
    ),
    Limit(
        ops.Pad,
        cures.pads_last_axis_and_another,
        "the HTP can fill with code 0 when it pads the last axis together with another",
        cures.pad_last_axis_apart,
    ),
    Limit(
        ops.AveragePool,
        lambda n: cures.trimmed_pool(n) != n.op,
        "at 16 bits the HTP counts the padding along an axis of one pixel",
        lambda n, b: b.add(cures.trimmed_pool(n), n.input, like=n.output.type),
    ),
    Limit(
        ops.MirrorPad,
        lambda n: n.op.repeat_edge,
        "ONNX mirrors only without repeating the edge",
        movement.mirror_pad_by_concat.apply,
    ),
    Limit(
        ops.ResizeNearest,
        lambda n: n.op.half_pixel or n.op.align_corners,
        "it is known to work only with plain coordinates",
        movement.gather_pixels,
    ),
    Limit(ops.SpaceToBatch, always, _NOT_IN_ONNX, movement.space_to_batch_by_transpose.apply),
    Limit(ops.BatchToSpace, always, _NOT_IN_ONNX, movement.batch_to_space_by_transpose.apply),
    Limit(
        ops.ArgExtreme,
        lambda n: n.op.index_type is not DType.INT64,
        "ONNX's indices are int64",
        cures.cast_indices,
    ),
)

QNN_LIMITS = Limits(
    (*_OF_OPERATORS, *during(Phase.FINISHED, *_OF_INTEGER_LAYERS)),
    cleanups=(drop_empty_parts, drop_if_type_stays),
    prepare=close_batch,
)
