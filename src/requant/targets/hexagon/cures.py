"""Rewrites of an integer layer into forms that the library computes correctly.

All are exact, but for those that warn and the last two.
"""

import math
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Array, DType, Node, Op, Quantization, Rewriter, Value
from requant.legalize.windows import picture_size, unreached
from requant.numerics.rounding import round_half_away
from requant.numerics.windows import NO_PADDING, Pair, Window
from requant.passes.layout import reshaped
from requant.passes.layout.permutations import cheaply_transposed
from requant.support import diagnostics
from requant.targets.hexagon.layout import DEPTH_BLOCK
from requant.targets.hexagon.ranges import bias_codes, least_scales

_MAX_DENSE_WEIGHTS = 2**24
_SAFETY = 1.001  # over float32's rounding of a scale
_ALL = ops.Span()


def _redo(node: Node, b: Rewriter, op: Op, *leading: Value) -> Value:
    """The layer again, as `op`, with its first operands replaced."""
    return b.add(op, *leading, *node.inputs[len(leading) :], like=node.output.type)


def _weights(node: Node, b: Rewriter, codes: Array, axis: int | None = None) -> Value:
    """New codes for the layer's weights, whose channels now lie along `axis`, if that is given."""
    weights = node.inputs[1]
    grid = weights.quantization
    if grid.axis is not None and axis is not None:
        grid = replace(grid, axis=axis)
    return b.constant(codes, weights.dtype, grid)


def _grown_weights(node: Node, b: Rewriter, rows: Pair, columns: Pair) -> Value:
    weights = node.inputs[1]
    amounts = ((0, 0), rows, columns, (0, 0))
    return _weights(node, b, np.pad(weights.array, amounts, constant_values=weights.zero_point))


def _spatial_slice(b: Rewriter, x: Value, rows: ops.Span, columns: ops.Span) -> Value:
    return b.add(ops.Slice((_ALL, rows, columns, _ALL)), x)


def raise_weight_scales(node: Node, b: Rewriter) -> Value:
    """Unlike a bare floor on the scales, this keeps each channel's real weights and bias."""
    x, weights = node.inputs[:2]
    old, scales = weights.quantization, least_scales(node, offset_limit=2**30)
    grid = replace(old, scales=tuple(scales.tolist()))
    shrinkage = np.array(old.scales) / scales
    diagnostics.warn(
        f"{node.layer}: {np.count_nonzero(shrinkage < 1)} of {len(scales)} weight scales are too "
        "small for Hexagon NN. They were raised, and their weights rounded again."
    )
    codes = grid.quantize(old.dequantize(weights.array), weights.dtype)
    bias_scales = np.broadcast_to(x.scale * scales, node.output.shape[-1:])
    bias_grid = Quantization.per_channel(bias_scales, axis=0)
    bias = b.constant(round_half_away(bias_codes(node) * shrinkage), DType.INT32, bias_grid)
    return _redo(node, b, node.op, x, b.constant(codes, weights.dtype, grid), bias)


def least_result_scale(node: Node) -> float:
    """The least output scale at which the fixed-point kernel for a sum or a mean holds up.

    A mean's multiplier must be under 1 and its result fit 16 bits. An addition's have 14 bits.
    """
    if isinstance(node.op, ops.Sum):
        return _SAFETY * node.input.scale
    if isinstance(node.op, ops.Mean):
        count = node.input.type.size // node.output.type.size
        return _SAFETY * node.input.scale / min(count, 127)
    return sum(operand.scale for operand in node.inputs) / 256


def coarsen_result(node: Node, b: Rewriter) -> Value:
    y = node.output
    grid = Quantization.per_tensor(_SAFETY * least_result_scale(node), y.zero_point)
    diagnostics.warn(
        f"{node.layer}: Hexagon NN cannot reach the scale {y.scale:.3g} from these operands. "
        f"The layer is computed at {grid.scale:.3g} and requantized."
    )
    coarse = b.add(node.op, *node.inputs, like=replace(y.type, quantization=grid))
    return b.add(ops.Quantize(), coarse, like=y.type)


def reduce_one_axis(node: Node[ops.Reduction], b: Rewriter) -> Value:
    """Bring the reduced axes together, and merge them."""
    x, axes = node.input, sorted(node.op.axes)
    outer = [axis for axis in range(axes[-1]) if axis not in axes]
    order = (*outer, *axes, *range(axes[-1] + 1, x.rank))
    lengths = (math.prod(x.shape[axis] for axis in group) for group in (outer, axes))
    merged = reshaped(b, cheaply_transposed(b, x, order), (*lengths, -1))
    reduced = _redo(node, b, replace(node.op, axes=(1,)), merged)
    return reshaped(b, reduced, node.output.shape)


def dense_to_convolution(node: Node[ops.FullyConnected], b: Rewriter) -> Value:
    weights = node.inputs[1]
    x = reshaped(b, node.input, (1, 1, -1, weights.shape[1]))
    op = ops.Conv2D(Window((1, 1)), activation=node.op.activation)
    filters = _weights(node, b, weights.array[:, None, None])
    return b.add(ops.Reshape(node.output.shape), _redo(node, b, op, x, filters))


def mix_all_channels(node: Node[ops.Convolution], b: Rewriter) -> Value | None:
    """A plain convolution, with zeros for the weights that join different groups."""
    x, weights = node.inputs[:2]
    filters = weights.array.swapaxes(0, node.op.channel_axis)
    count, height, width, depth = filters.shape
    groups = x.shape[3] // depth
    if filters.size * groups > _MAX_DENSE_WEIGHTS:
        return None
    dense = np.full((count, height, width, groups, depth), weights.zero_point, filters.dtype)
    dense[np.arange(count), :, :, np.arange(count) // (count // groups)] = filters
    op = ops.Conv2D(node.op.window, activation=node.op.activation)
    return _redo(node, b, op, x, _weights(node, b, dense.reshape(count, height, width, -1), axis=0))


def take_every_step(node: Node[ops.Windowed], b: Rewriter) -> Value | None:
    """Slide by one pixel, and keep the results that the stride would have."""
    rows, columns = (ops.Span(step=stride) for stride in node.op.window.stride)
    if node.op.window.stride == (1, 1):
        return None
    op = replace(node.op, window=replace(node.op.window, stride=(1, 1)))
    return _spatial_slice(b, _redo(node, b, op), rows, columns)


def fold_stride_into_depth(node: Node[ops.Conv2D], b: Rewriter) -> Value | None:
    """Square patches that tile the picture are single pixels, once each is laid along the depth."""
    x, weights = node.inputs[:2]
    block = node.op.window.stride[0]
    tiles = Window((block, block), (block, block))
    if node.op.window != tiles or x.shape[1] % block or x.shape[2] % block:
        return take_every_step(node, b)
    filters = _weights(node, b, weights.array.reshape(weights.shape[0], 1, 1, -1))
    op = replace(node.op, window=Window((1, 1)))
    return _redo(node, b, op, b.add(ops.SpaceToDepth(block), x), filters)


def fold_dilation_into_batch(node: Node[ops.Convolution], b: Rewriter) -> Value:
    window = node.op.window
    pads, crops = [], []
    axes = zip(node.input.shape[1:3], window.padding, window.dilation, strict=True)
    for length, (before, after), dilation in axes:
        excess = -(length + before + after) % dilation
        pads.append((before, after + excess))
        crops.append((0, excess))
    x = b.add(ops.SpaceToBatch(window.dilation, tuple(pads)), node.input)
    y = _redo(node, b, replace(node.op, window=Window(window.kernel)), x)
    return b.add(ops.BatchToSpace(window.dilation, tuple(crops)), y)


def grow_kernel(node: Node[ops.Convolution], b: Rewriter, kernel: Pair) -> Value:
    """Surround the weights with zeros. The odd one goes first, so that SAME padding stays SAME."""
    window = node.op.window
    extras = [new - old for new, old in zip(kernel, window.kernel, strict=True)]
    rows, columns = ((extra - extra // 2, extra // 2) for extra in extras)
    (top, bottom), (left, right) = np.add(window.padding, (rows, columns)).tolist()
    op = replace(
        node.op, window=replace(window, kernel=kernel, padding=((top, bottom), (left, right)))
    )
    return _redo(node, b, op, node.input, _grown_weights(node, b, rows, columns))


def pad_first(node: Node[ops.Windowed], b: Rewriter) -> Value:
    """Zeros add nothing to a convolution, and the lowest code adds nothing to a maximum."""
    x, window = node.input, node.op.window
    is_maximum = isinstance(node.op, ops.MaxPool)
    fill = [b.constant(x.dtype.lowest, x.dtype, x.quantization)] if is_maximum else []
    padded = b.add(ops.Pad(((0, 0), *window.padding, (0, 0))), x, *fill)
    return _redo(node, b, replace(node.op, window=window.valid()), padded)


def pad_before_folding(node: Node[ops.SpaceToBatch], b: Rewriter) -> Value:
    padded = b.add(ops.Pad(node.op.amounts), node.input)
    return _redo(node, b, replace(node.op, margins=NO_PADDING), padded)


def average_to_maximum(node: Node[ops.AveragePool], b: Rewriter) -> Value:
    """Of one pixel, they are the same."""
    return _redo(node, b, ops.MaxPool(node.op.window, activation=node.op.activation))


def split_channels(node: Node, b: Rewriter) -> Value:
    depth = node.output.shape[3]
    starts = range(0, depth, DEPTH_BLOCK)
    lengths = tuple(min(DEPTH_BLOCK, depth - start) for start in starts)
    parts = []
    for start, x in zip(starts, b.add_many(ops.Split(3, lengths), node.input), strict=True):
        chunk = slice(start, start + DEPTH_BLOCK)
        constants = [_some_channels(b, constant, chunk) for constant in node.inputs[1:]]
        parts.append(_redo(node, b, node.op, x, *constants))
    return b.add(ops.Concat(3), *parts)


def split_batch(node: Node, b: Rewriter) -> Value:
    pictures = b.add_many(ops.Split(0, (1,) * node.input.shape[0]), node.input)
    return b.add(ops.Concat(0), *(_redo(node, b, node.op, x) for x in pictures))


def _some_channels(b: Rewriter, constant: Value, chunk: slice) -> Value:
    grid = constant.type.quantization
    if grid is not None and grid.axis is not None:
        grid = replace(grid, scales=grid.scales[chunk], zero_points=grid.zero_points[chunk])
    return b.constant(constant.array[..., chunk], constant.dtype, grid)


def transposed_to_convolution(node: Node[ops.TransposeConv2D], b: Rewriter) -> Value | None:
    """Without a stride, it is a convolution with the kernel turned round."""
    window = node.op.window
    axes = zip(window.padding, window.reach, node.input.shape[1:3], node.op.size, strict=True)
    rows, columns = (
        (reach - 1 - cut, size + cut - length) for (cut, _), reach, length, size in axes
    )
    turned = replace(window, padding=(rows, columns))
    if not turned.is_sound:
        return None
    weights = _weights(node, b, node.inputs[1].array[:, ::-1, ::-1])
    return _redo(node, b, ops.Conv2D(turned, activation=node.op.activation), node.input, weights)


def extend_kernel(node: Node[ops.TransposeConv2D], b: Rewriter) -> Value:
    rows, columns = unreached(node)
    weights = _grown_weights(node, b, (0, rows), (0, columns))
    window = replace(node.op.window, kernel=picture_size(weights))
    return _redo(node, b, replace(node.op, window=window), node.input, weights)


def split_by_slices(node: Node[ops.Split], b: Rewriter) -> list[Value]:
    parts, start = [], 0
    for length, part in zip(node.op.lengths, node.outputs, strict=True):
        spans = [_ALL] * part.rank
        spans[node.op.axis] = ops.Span(start, start + length)
        parts.append(b.add(ops.Slice(tuple(spans)), node.input, like=part.type))
        start += length
    return parts


def slice_channels_apart(node: Node[ops.Slice], b: Rewriter) -> Value:
    *others, channels = node.op.spans
    cropped = b.add(ops.Slice((*others, _ALL)), node.input)
    return _redo(node, b, ops.Slice.along(len(others), channels, node.input.rank), cropped)


def broadcast_first(node: Node, b: Rewriter) -> Value:
    shape = node.output.shape
    whole = [x if x.shape == shape else b.add(ops.Broadcast(shape), x) for x in node.inputs]
    return _redo(node, b, node.op, *whole)


def resize_twice_as_fine(node: Node[ops.ResizeBilinear], b: Rewriter) -> Value:
    """Enlarging by a whole factor f, output pixel i has its centre at (2i + 1 - f) / 2f.

    Those are the odd or the even pixels of a plain enlargement by 2f, once the edge is repeated.
    """
    x, (height, width) = node.input, node.op.size
    rows, columns = height // x.shape[1], width // x.shape[2]
    edged = b.add(ops.MirrorPad(((0, 0), (1, 0), (1, 0), (0, 0)), repeat_edge=True), x)
    size = (2 * (height + rows), 2 * (width + columns))
    fine = b.add(ops.ResizeBilinear(size), edged, like=node.output.type)
    spans = (ops.Span(f + 1, f + 1 + 2 * n, 2) for f, n in ((rows, height), (columns, width)))
    return _spatial_slice(b, fine, *spans)


def add_both_halves(node: Node, b: Rewriter) -> Value:
    """A PReLU is the positive part, plus the negative part times the slopes."""
    (x, slopes), y = node.inputs, node.output.type
    sloped = b.add(ops.Mul(), b.add(ops.Clamp(high=0.0), x), slopes, like=y)
    return b.add(ops.Add(), b.add(ops.RELU, x, like=y), sloped, like=y)
