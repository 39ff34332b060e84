"""The forms of a layer that the library rejects or, worse, computes wrongly without a word.

Each was recorded from the library or read in its source. The first that a node falls into is
remedied, again and again; one that is left over becomes a refusal.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from requant import ops
from requant.ir import Node, Op, Value
from requant.ir.rewrite import Rewrite
from requant.legalize.quantized import (
    gather_pixels,
    separate_activation,
    subtract_and_square,
    unreached,
)
from requant.legalize.tflite import padding_mode, spread_dilated_kernel
from requant.ops.pointwise import is_implied
from requant.targets.hexagon import remedies
from requant.targets.hexagon.filters import least_scales
from requant.targets.hexagon.graph import RANK


@dataclass(frozen=True)
class Trap:
    """A trap without a remedy is also tested on float layers, before they are quantized."""

    ops: tuple[type[Op], ...]
    catches: Callable[[Node], object]
    why: str
    remedy: Rewrite | None = None

    def holds(self, node: Node) -> bool:
        return isinstance(node.op, self.ops) and bool(self.catches(node))


def _always(node: Node) -> bool:
    return True


def _has_too_many_axes(node: Node) -> bool:
    sees_rows = isinstance(node.op, ops.Reshape | ops.Quantize | ops.FullyConnected | ops.Gather)
    return not sees_rows and max(x.rank for x in node.inputs + node.outputs) > RANK


def _has_small_scales(node: Node) -> bool:
    scales = node.inputs[1].quantization.scales
    return bool(np.any(least_scales(node, offset_limit=0.75 * 2**31) > np.array(scales)))


def _has_channel_factors(weights: Value) -> bool:
    """The library gives weights that are not centred a factor for each channel, too."""
    return len(weights.quantization.scales) > 1 or weights.zero_point != weights.dtype.lowest + 128


def _overruns_32_channels(node: Node) -> bool:
    window, is_deep = node.op.window, node.output.shape[3] > remedies.DEPTH_CHUNK
    is_faulty_kernel = window.kernel[1] == 5 and window.stride[1] == 2
    return is_deep and is_faulty_kernel and _has_channel_factors(node.inputs[1])


def _depthwise_kernel(node: Node) -> tuple[int, int]:
    height, width = node.op.window.kernel
    return max(height, 3), max(width | 1, 3)


def _has_odd_padding(node: Node) -> bool:
    return padding_mode(node) is None


def _reaches_far_outside(node: Node) -> bool:
    return bool(max(map(max, node.op.window.padding)) > 3)


def _misreads_corners(node: Node) -> bool:
    """The library ignores align_corners for both axes if either has one pixel."""
    return bool(node.op.half_pixel or (node.op.align_corners and min(node.op.size) == 1))


def _enlarges_evenly(node: Node) -> bool:
    return not node.op.align_corners and not np.remainder(node.op.size, node.input.shape[1:3]).any()


def _is_too_steep(node: Node) -> bool:
    """One code of the input may be worth less than a factor of 2**128."""
    return node.input.is_quantized and not 0 < node.input.scale * node.op.beta < 128 * math.log(2)


_CONVOLUTIONS = (ops.Conv2D, ops.DepthwiseConv2D)
_DEPTHWISE, _TRANSPOSED = (ops.DepthwiseConv2D,), (ops.TransposeConv2D,)

TRAPS = (
    Trap((Op,), _has_too_many_axes, "tensors have at most four axes"),
    Trap(
        (Op,),
        lambda node: any(x.type.size == 0 for x in node.inputs + node.outputs),
        "a tensor cannot be empty",
    ),
    Trap(
        (ops.Weighted, ops.Pad, ops.Gather),
        lambda node: not all(operand.is_constant for operand in node.inputs[1:]),
        "weights, biases, fill values and indices must be constant",
    ),
    Trap((ops.Gather,), lambda node: node.op.batch_dims, "indices cannot differ over the batch"),
    Trap(
        (ops.BatchShuffle,),
        lambda node: node.input.rank != RANK,
        "it needs a picture, with height and width",
    ),
    Trap(
        (ops.Softmax,),
        lambda node: node.input.shape[-1] > 2**16,
        "a softmax spans at most 65,536 values",
    ),
    Trap(
        (ops.ResizeBilinear,),
        lambda node: _misreads_corners(node) and not _enlarges_evenly(node),
        "half-pixel centres can be had only for an enlargement by a whole factor",
    ),
    Trap((ops.Softmax,), _is_too_steep, "beta times the input's scale must lie between 0 and 88"),
    Trap(
        _TRANSPOSED,
        lambda node: max(node.op.window.stride) > 3,
        "a transposed convolution is known to work only with strides up to 3",
    ),
    Trap(
        (ops.Weighted, ops.BinaryArithmetic, ops.Pool),
        lambda node: not is_implied(node.op.activation, node.output),
        "a result is clamped only by the ends of its range",
        separate_activation,
    ),
    Trap(
        (ops.Weighted,),
        _has_small_scales,
        "a channel's scale must be at least 1/1024 of the largest, and its bias fit 32 bits",
        remedies.raise_weight_scales,
    ),
    Trap(
        (ops.FullyConnected,),
        _always,
        "the matrix product is wrong or fails for short rows, and reads only one scale",
        remedies.dense_to_convolution,
    ),
    Trap(
        _CONVOLUTIONS,
        lambda node: node.op.window.dilation != (1, 1) and node.op.window.stride != (1, 1),
        "dilation works only without a stride",
        remedies.take_every_step,
    ),
    Trap(
        _CONVOLUTIONS,
        lambda node: node.op.window.dilation != (1, 1),
        "supernodes have no dilation",
        remedies.fold_dilation_into_batch,
    ),
    Trap(
        (ops.Conv2D,),
        lambda node: node.inputs[1].shape[3] != node.input.shape[3],
        "supernodes have no groups, and a dense one would be too large",
        remedies.mix_all_channels,
    ),
    Trap(
        _DEPTHWISE,
        lambda node: node.output.shape[3] != node.input.shape[3] or node.op.window.kernel[1] > 7,
        "depthwise kernels have no multiplier and are at most 7 wide; a dense one is too large",
        remedies.mix_all_channels,
    ),
    Trap(
        _DEPTHWISE,
        lambda node: max(node.op.window.stride) > 2,
        "a depthwise stride over 2 gives zeros",
        remedies.take_every_step,
    ),
    Trap(
        (ops.Conv2D,),
        lambda node: max(node.op.window.stride) > 3,
        "strides are known to work only up to 3",
        remedies.fold_stride_into_depth,
    ),
    Trap(
        _DEPTHWISE,
        lambda node: node.op.window.kernel != _depthwise_kernel(node),
        "depthwise kernels are 3, 5 or 7 wide and several rows high",
        lambda node, b: remedies.grow_kernel(node, b, _depthwise_kernel(node)),
    ),
    Trap(
        (ops.Conv2D,),
        lambda node: node.inputs[1].shape == (2, 3, 3, 2),
        "the special kernel for 3x3x2x2 weights rounds the channel scales into them",
        lambda node, b: remedies.grow_kernel(node, b, (3, 5)),
    ),
    Trap(
        (*_CONVOLUTIONS, ops.MaxPool),
        lambda node: _has_odd_padding(node) or _reaches_far_outside(node),
        "padding is SAME or VALID, and reaches at most 3 pixels outside",
        remedies.pad_first,
    ),
    Trap(
        (ops.AveragePool,),
        _has_odd_padding,
        "an average pool's padding is SAME or VALID",
        remedies.take_every_step,
    ),
    Trap(
        _DEPTHWISE,
        _overruns_32_channels,
        "the depthwise kernel 5 wide with stride 2 is wrong from channel 32 on",
        remedies.split_channels,
    ),
    Trap(
        _TRANSPOSED,
        lambda node: node.op.window.dilation != (1, 1),
        "a transposed convolution has no dilation",
        spread_dilated_kernel.apply,
    ),
    Trap(
        _TRANSPOSED,
        lambda node: node.op.window.stride == (1, 1),
        "without a stride, a transposed convolution's padding must be less than its kernel",
        remedies.transposed_to_convolution,
    ),
    Trap(
        _TRANSPOSED,
        lambda node: any(unreached(node)),
        "a transposed convolution's result cannot reach beyond its kernel",
        remedies.extend_kernel,
    ),
    Trap(
        (ops.Add, ops.Sub, ops.Mean, ops.Sum),
        lambda node: node.output.scale < remedies.least_result_scale(node),
        "the result's scale is too fine for the kernel's multiplier",
        remedies.coarsen_result,
    ),
    Trap(
        (ops.Add, ops.Sub),
        lambda node: max(x.type.size for x in node.inputs) < node.output.type.size,
        "only one operand of a sum can be broadcast",
        remedies.broadcast_first,
    ),
    Trap(
        (ops.Split,),
        lambda node: len(set(node.op.lengths)) > 1 or len(node.op.lengths) == 1,
        "a split has several equal parts",
        remedies.split_by_slices,
    ),
    Trap(
        (ops.ResizeNearest,),
        _misreads_corners,
        "resizing has no half-pixel centres",
        gather_pixels,
    ),
    Trap(
        (ops.ResizeBilinear,),
        _misreads_corners,
        "resizing has no half-pixel centres",
        remedies.resize_twice_as_fine,
    ),
    Trap(
        (ops.SquaredDifference,),
        _always,
        "the library has no squared difference",
        subtract_and_square,
    ),
    Trap(
        (ops.Prelu,),
        _always,
        "the library's PReLU chooses its own range",
        remedies.add_both_halves,
    ),
)
