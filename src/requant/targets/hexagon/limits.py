"""The forms of a layer that the library rejects or, worse, computes wrongly without a word.

Each was recorded from the library or read in its source.
"""

import math

import numpy as np

from requant import ops
from requant.ir import DType, Node, Op, Value
from requant.legalize import (
    Limit,
    Limits,
    Phase,
    always,
    close_batch,
    during,
    has_computed_parameters,
)
from requant.legalize.elementwise import separate_activation, subtract_and_square
from requant.legalize.movement import gather_pixels, mirror_pad_by_concat
from requant.legalize.ranks import RANK_RULES
from requant.legalize.windows import (
    has_odd_padding,
    is_dilated,
    padding_mode,
    picture_size,
    spread_dilated_kernel,
    unreached,
)
from requant.ops.pointwise import is_implied
from requant.passes.movement import drop_empty_parts, merge_reshapes
from requant.targets.hexagon import cures
from requant.targets.hexagon.graph import RANK, as_4d
from requant.targets.hexagon.layout import DEPTH_BLOCK
from requant.targets.hexagon.operators import OPERATORS
from requant.targets.hexagon.ranges import least_scales
from requant.targets.tflite.limits import LITERT_SCALE_LIMITS, PADDED_AVERAGE

ONLY_CODES = "the library computes only on 8-bit codes"

_COMPOSED = (ops.FullyConnected, ops.SquaredDifference, ops.Prelu)


def holds_codes(value: Value) -> bool:
    return value.dtype in (DType.INT8, DType.UINT8) and value.is_quantized


def _activations(node: Node) -> tuple[Value, ...]:
    if isinstance(node.op, ops.Reshape) and node.input.producer and not node.input.is_quantized:
        return ()  # indices, or a result whose own layer is refused
    data = node.inputs[:1] if isinstance(node.op, ops.Weighted | ops.Gather) else node.inputs
    return data if isinstance(node.op, ops.ArgExtreme) else data + node.outputs


def _lacks_one_scale(node: Node) -> bool:
    return any(len(x.quantization.scales) > 1 or x.scale == 0 for x in _activations(node))


def _has_odd_weight_grid(node: Node[ops.Weighted]) -> bool:
    grid = node.inputs[1].quantization
    return grid.axis not in (None, node.op.channel_axis) or len(set(grid.zero_points)) > 1


def _has_too_many_axes(node: Node) -> bool:
    sees_rows = isinstance(node.op, ops.Reshape | ops.Quantize | ops.Gather)
    return not sees_rows and max(x.rank for x in node.inputs + node.outputs) > RANK


def _has_small_scales(node: Node) -> bool:
    scales = node.inputs[1].quantization.scales
    return bool(np.any(least_scales(node, offset_limit=0.75 * 2**31) > np.array(scales)))


def _has_channel_factors(weights: Value) -> bool:
    """The library gives weights that are not centred a factor for each channel, too."""
    return len(weights.quantization.scales) > 1 or weights.zero_point != weights.dtype.lowest + 128


def _overruns_32_channels(node: Node[ops.Windowed]) -> bool:
    window, is_deep = node.op.window, node.output.shape[3] > DEPTH_BLOCK
    is_faulty_kernel = (window.kernel[1], window.stride[1]) in ((5, 2), (7, 1))
    return is_deep and is_faulty_kernel and _has_channel_factors(node.inputs[1])


def _depthwise_kernel(node: Node[ops.Windowed]) -> tuple[int, int]:
    height, width = node.op.window.kernel
    return max(height, 3), max(width | 1, 3)


def _has_odd_or_far_padding(node: Node[ops.Windowed]) -> bool:
    return has_odd_padding(node) or max(map(max, node.op.window.padding)) > 3


def _falls_to_plain_kernel(node: Node[ops.Conv2D]) -> bool:
    """The kernel for shallow pictures with one scale takes no stride of 3, and hands those on."""
    is_shallow = node.input.shape[3] <= 4 and node.inputs[1].has_one_scale
    return is_shallow and node.op.window.stride[1] == 3


def _pads_over_unread_pixels(node: Node[ops.MaxPool]) -> bool:
    axes = zip(node.op.window.kernel, *map(picture_size, (node.input, node.output)), strict=True)
    leaves_some = any(results == 1 and kernel < length for kernel, length, results in axes)
    return leaves_some and padding_mode(node) == "SAME"


def _averages_one_pixel(node: Node[ops.AveragePool]) -> bool:
    return bool(node.op.window.counts(picture_size(node.input)).sum() == 1)


def _crops_several_pictures(node: Node[ops.Slice]) -> bool:
    (batch, *kept), (_, *whole) = as_4d(node.output.shape), as_4d(node.input.shape)
    is_strided = any(span.step != 1 for span in node.op.spans)
    return batch > 1 and not is_strided and bool(np.less(kept, whole).all())


def _mirrors_whole_axis(node: Node[ops.MirrorPad]) -> bool:
    return any(n in margins for n, margins in zip(node.input.shape, node.op.amounts, strict=True))


def _misreads_corners(node: Node[ops.Resize]) -> bool:
    """The library ignores align_corners for both axes if either has one pixel."""
    return node.op.half_pixel or (node.op.align_corners and min(node.op.size) == 1)


def _enlarges_evenly(node: Node[ops.Resize]) -> bool:
    return not node.op.align_corners and not np.remainder(node.op.size, node.input.shape[1:3]).any()


def _overruns_batch(node: Node[ops.ResizeBilinear]) -> bool:
    batch, _, _, depth = node.input.shape
    return batch > 1 and math.ceil(depth / DEPTH_BLOCK) % 2 == 0


def _reduces_groups_twice(node: Node[ops.Reduction]) -> bool:
    axes = node.op.axes
    outer = [
        n for axis, n in enumerate(node.input.shape[: max(axes, default=0)]) if axis not in axes
    ]
    return len(axes) > 1 and math.prod(outer) > 1


def _is_too_steep(node: Node[ops.Softmax]) -> bool:
    """One code of the input may be worth less than a factor of 2**128."""
    return not 0 < node.input.scale * node.op.beta < 128 * math.log(2)


_OF_SHAPES_AND_TYPES = (
    Limit(
        Op,
        lambda node: OPERATORS.find(node.op) is None and not isinstance(node.op, _COMPOSED),
        "the library has no 8-bit kernel for it that is known to work",
    ),
    Limit(
        Op,
        lambda node: any(x.type.size == 0 for x in node.inputs + node.outputs),
        "a tensor cannot be empty",
    ),
    Limit(Op, _has_too_many_axes, "tensors have at most four axes"),
    Limit(
        (ops.Weighted, ops.Pad, ops.Gather),
        has_computed_parameters,
        "weights, biases, fill values and indices must be constant",
    ),
    Limit(ops.Gather, lambda node: node.op.batch_dims, "indices cannot differ over the batch"),
    Limit(
        ops.BatchShuffle,
        lambda node: node.input.rank != RANK,
        "it needs a picture, with height and width",
    ),
    Limit(
        ops.Softmax,
        lambda node: node.input.shape[-1] > 2**16,
        "a softmax spans at most 65,536 values",
    ),
    Limit(
        ops.ResizeBilinear,
        lambda node: _misreads_corners(node) and not _enlarges_evenly(node),
        "half-pixel centres can be had only for an enlargement by a whole factor",
    ),
    Limit(
        ops.TransposeConv2D,
        lambda node: max(node.op.window.stride) > 3,
        "a transposed convolution is known to work only with strides up to 3",
    ),
    Limit(Op, lambda node: not all(map(holds_codes, _activations(node))), ONLY_CODES),
)

_BEFORE_CALIBRATION = (
    PADDED_AVERAGE,
    Limit((ops.Neg, ops.Square), always, "LiteRT's arithmetic, which stands in, lacks it"),
    Limit(ops.SquaredDifference, always, "its difference deserves a range of its own"),
    *LITERT_SCALE_LIMITS,
)

_OF_INTEGER_LAYERS = (
    Limit(Op, _lacks_one_scale, "its tensors must each have one scale, above zero"),
    Limit(
        ops.Weighted,
        lambda node: not node.inputs[1].is_quantized or node.inputs[1].dtype.bits > 8,
        "its weights must be 8-bit codes",
    ),
    Limit(
        ops.Weighted,
        lambda node: any(bias.dtype is not DType.INT32 for bias in node.inputs[2:]),
        "its bias must be int32",
    ),
    Limit(
        ops.Weighted,
        lambda node: max(node.inputs[1].quantization.scales) == 0,
        "its largest weight scale is zero",
    ),
    Limit(
        ops.Weighted,
        _has_odd_weight_grid,
        "its weights must have one zero point, and scales by output channel",
    ),
    Limit(ops.Softmax, _is_too_steep, "beta times the input's scale must lie between 0 and 88"),
    Limit(
        ops.Activated,
        lambda node: not is_implied(node.op.activation, node.output),
        "a result is clamped only by the ends of its range",
        separate_activation,
    ),
    Limit(
        ops.Weighted,
        _has_small_scales,
        "a channel's scale must be at least 1/1024 of the largest, and its bias fit 32 bits",
        cures.raise_weight_scales,
    ),
    Limit(
        ops.FullyConnected,
        always,
        "the matrix product is wrong or fails for short rows, and reads only one scale",
        cures.dense_to_convolution,
    ),
    Limit(
        (ops.Conv2D, ops.DepthwiseConv2D),
        lambda node: is_dilated(node) and node.op.window.stride != (1, 1),
        "dilation works only without a stride",
        cures.take_every_step,
    ),
    Limit(
        (ops.Conv2D, ops.DepthwiseConv2D),
        is_dilated,
        "supernodes have no dilation",
        cures.fold_dilation_into_batch,
    ),
    Limit(
        ops.Conv2D,
        lambda node: node.inputs[1].shape[3] != node.input.shape[3],
        "supernodes have no groups, and a dense one would be too large",
        cures.mix_all_channels,
    ),
    Limit(
        ops.DepthwiseConv2D,
        lambda node: node.output.shape[3] != node.input.shape[3] or node.op.window.kernel[1] > 7,
        "depthwise kernels have no multiplier and are at most 7 wide; a dense one is too large",
        cures.mix_all_channels,
    ),
    Limit(
        ops.DepthwiseConv2D,
        lambda node: max(node.op.window.stride) > 2,
        "a depthwise stride over 2 gives zeros",
        cures.take_every_step,
    ),
    Limit(
        ops.Conv2D,
        lambda node: max(node.op.window.stride) > 3,
        "strides are known to work only up to 3",
        cures.fold_stride_into_depth,
    ),
    Limit(
        ops.Conv2D,
        _falls_to_plain_kernel,
        "with one scale, up to 4 input channels and a stride of 3, a convolution is wrong",
        cures.take_every_step,
    ),
    Limit(
        ops.DepthwiseConv2D,
        lambda node: node.op.window.kernel != _depthwise_kernel(node),
        "depthwise kernels are 3, 5 or 7 wide and several rows high",
        lambda node, b: cures.grow_kernel(node, b, _depthwise_kernel(node)),
    ),
    Limit(
        ops.Conv2D,
        lambda node: node.inputs[1].shape == (2, 3, 3, 2),
        "the special kernel for 3x3x2x2 weights rounds the channel scales into them",
        lambda node, b: cures.grow_kernel(node, b, (3, 5)),
    ),
    Limit(
        (ops.Conv2D, ops.DepthwiseConv2D, ops.MaxPool),
        _has_odd_or_far_padding,
        "padding is SAME or VALID, and reaches at most 3 pixels outside",
        cures.pad_first,
    ),
    Limit(
        ops.MaxPool,
        _pads_over_unread_pixels,
        "a max pool writes its padding over the pixels that a single window leaves unread",
        cures.pad_first,
    ),
    Limit(
        ops.AveragePool,
        has_odd_padding,
        "an average pool's padding is SAME or VALID",
        cures.take_every_step,
    ),
    Limit(
        ops.AveragePool,
        _averages_one_pixel,
        "the average of a lone pixel is over a code off",
        cures.average_to_maximum,
    ),
    Limit(
        ops.DepthwiseConv2D,
        _overruns_32_channels,
        "depthwise kernels 5 wide at stride 2, or 7 wide at stride 1, are wrong from channel 32 on",
        cures.split_channels,
    ),
    Limit(
        ops.TransposeConv2D,
        is_dilated,
        "a transposed convolution has no dilation",
        spread_dilated_kernel,
    ),
    Limit(
        ops.TransposeConv2D,
        lambda node: node.op.window.stride == (1, 1),
        "without a stride, a transposed convolution's padding must be less than its kernel",
        cures.transposed_to_convolution,
    ),
    Limit(
        ops.TransposeConv2D,
        lambda node: any(unreached(node)),
        "a transposed convolution's result cannot reach beyond its kernel",
        cures.extend_kernel,
    ),
    Limit(
        (ops.Add, ops.Sub, ops.Mean, ops.Sum),
        lambda node: node.output.scale < cures.least_result_scale(node),
        "the result's scale is too fine for the kernel's multiplier",
        cures.coarsen_result,
    ),
    Limit(
        (ops.Mean, ops.Sum),
        _reduces_groups_twice,
        "a sum over a second axis is right only for its first group of values",
        cures.reduce_one_axis,
    ),
    Limit(
        (ops.Add, ops.Sub),
        lambda node: max(x.type.size for x in node.inputs) < node.output.type.size,
        "only one operand of a sum can be broadcast",
        cures.broadcast_first,
    ),
    Limit(
        ops.Split,
        lambda node: len(set(node.op.lengths)) > 1 or len(node.op.lengths) == 1,
        "a split has several equal parts",
        cures.split_by_slices,
    ),
    Limit(
        ops.Slice,
        _crops_several_pictures,
        "a slice that cuts height, width and channels misplaces all pictures but the first",
        cures.slice_channels_apart,
    ),
    Limit(
        ops.SpaceToBatch,
        lambda node: node.input.shape[2] < node.op.block[1],
        "a picture narrower than its block is left partly unpadded",
        cures.pad_before_folding,
    ),
    Limit(
        ops.MirrorPad,
        _mirrors_whole_axis,
        "a mirrored margin must be shorter than its axis",
        mirror_pad_by_concat.apply,
    ),
    Limit(
        ops.ResizeNearest,
        _misreads_corners,
        "resizing has no half-pixel centres",
        gather_pixels,
    ),
    Limit(
        ops.ResizeBilinear,
        _misreads_corners,
        "resizing has no half-pixel centres",
        cures.resize_twice_as_fine,
    ),
    Limit(
        ops.ResizeBilinear,
        _overruns_batch,
        "resizing several pictures of an even number of 32-channel blocks writes past the result",
        cures.split_batch,
    ),
    Limit(
        ops.SquaredDifference,
        always,
        "the library has no squared difference",
        subtract_and_square,
    ),
    Limit(
        ops.Prelu,
        always,
        "the library's PReLU chooses its own range",
        cures.add_both_halves,
    ),
)


HEXAGON_LIMITS = Limits(
    (
        *_OF_SHAPES_AND_TYPES,
        *during(Phase.CHOOSING, *_BEFORE_CALIBRATION),
        *during(Phase.FINISHED, *_OF_INTEGER_LAYERS),
    ),
    decompositions=(drop_empty_parts, *RANK_RULES),
    cleanups=(merge_reshapes,),
    prepare=close_batch,
)
