"""Operators that move values, make constants, or are computed only on constants.

Exporters use the latter for shapes, masks and tables of positions.
"""

import math
from collections.abc import Callable

import numpy as np

from requant import ops
from requant.formats.importer import DeclinedError, from_front
from requant.formats.onnx.call import ANY_TYPE, OnnxCall, known_number, reads
from requant.formats.onnx.operators.convolution import as_picture, from_picture
from requant.formats.onnx.tensors import element
from requant.ir import Array, DType, Value, expect
from requant.numerics.windows import Pair
from requant.support.limits import MAX_TENSOR_ELEMENTS


@reads("Identity", types=ANY_TYPE)
def identity(n: OnnxCall) -> Value:
    return n.x


@reads("Dropout")
def dropout(n: OnnxCall) -> list[Value]:
    ratio, training_mode = n.optional(1), n.optional(2)
    may_drop = training_mode and (ratio is None or n.constant(1).item())
    if may_drop and n.constant(2).item():
        raise DeclinedError("it is in training mode")
    has_mask = len(n.node.output) > 1
    return [n.x, n.filled(n.x.shape, True, DType.BOOL)] if has_mask else [n.x]


@reads("Reshape", types=ANY_TYPE)
def reshape(n: OnnxCall) -> Value:
    shape = n.integer_setting("shape", 1) or []
    if not n.attribute("allowzero"):
        shape = [length or n.x.shape[axis] for axis, length in enumerate(shape)]
    return n.reshape(n.x, shape)


@reads("Flatten", types=ANY_TYPE)
def flatten(n: OnnxCall) -> Value:
    axis, shape = n.attribute("axis", 1), n.x.shape
    return n.reshape(n.x, (math.prod(shape[:axis]), math.prod(shape[axis:])))


@reads("Squeeze", types=ANY_TYPE)
def squeeze(n: OnnxCall) -> Value:
    shape = n.x.shape
    stated = n.integer_setting("axes", 1) or [
        axis for axis, length in enumerate(shape) if length == 1
    ]
    axes = {from_front(axis, len(shape)) for axis in stated}
    return n.reshape(n.x, (length for axis, length in enumerate(shape) if axis not in axes))


@reads("Unsqueeze", types=ANY_TYPE)
def unsqueeze(n: OnnxCall) -> Value:
    stated, shape = n.integer_setting("axes", 1) or [], list(n.x.shape)
    for axis in sorted(from_front(axis, n.x.rank + len(stated)) for axis in stated):
        shape.insert(axis, 1)
    return n.reshape(n.x, shape)


@reads("Transpose", types=ANY_TYPE)
def transpose(n: OnnxCall) -> Value:
    return n.transpose(n.x, n.attribute("perm") or reversed(range(n.x.rank)))


@reads("Concat", types=ANY_TYPE)
def concat(n: OnnxCall) -> Value:
    parts = [x for x in n.all_operands if x.type.size] or n.all_operands
    expect(len({x.dtype for x in parts}) == 1, "its inputs differ in type")
    return parts[0] if len(parts) == 1 else n.emit(ops.Concat(n.axis(1, parts[0].rank)), *parts)


@reads("Split", types=ANY_TYPE)
def split(n: OnnxCall) -> list[Value]:
    axis, count = n.axis(0), len(n.node.output)
    total = n.x.shape[axis]
    each = -(-total // count)
    lengths = n.integer_setting("split", 1) or [
        min(each, max(total - i * each, 0)) for i in range(count)
    ]
    expect(len(lengths) == count, "it needs a length for each output")
    return list(n.b.fold(ops.Split(axis, tuple(lengths)), n.x))


@reads("Slice", types=ANY_TYPE)
def slicing(n: OnnxCall) -> Value:
    starts, ends = n.integer_setting("starts", 1) or [], n.integer_setting("ends", 2) or []
    axes = n.integer_setting("axes", 3) or range(len(starts))
    steps = n.integer_setting("steps", 4) or [1] * len(starts)
    spans = [ops.Span()] * n.x.rank
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = from_front(axis, n.x.rank)
        spans[axis] = _span(start, end, step, n.x.shape[axis])
    return n.x if set(spans) <= {ops.Span()} else n.emit(ops.Slice(tuple(spans)), n.x)


def _span(start: int, end: int, step: int, length: int) -> ops.Span:
    """A span that means "to the end" says so, and then holds for any batch."""
    step = min(max(step, -MAX_TENSOR_ELEMENTS), MAX_TENSOR_ELEMENTS)
    if step < 0:
        return ops.Span(min(max(start, -length), length), None if end < -length else end, step)
    is_endless = end == length or end >= MAX_TENSOR_ELEMENTS
    return ops.Span(start or None, None if is_endless else end, step)


@reads("Tile", types=ANY_TYPE)
def tile(n: OnnxCall) -> Value:
    return n.emit(ops.Tile(tuple(n.integer_setting("repeats", 1) or ())), n.x)


@reads("Expand", types=ANY_TYPE)
def expand(n: OnnxCall) -> Value:
    shape = ops.Broadcast(tuple(n.integer_setting("shape", 1) or ())).shape(n.x.shape)
    x = n.reshape(n.x, (1,) * (len(shape) - n.x.rank) + n.x.shape)
    # Naming only the axes that grow leaves an open batch open.
    to = tuple(1 if new == old else new for new, old in zip(shape, x.shape, strict=True))
    return x if shape == x.shape else n.emit(ops.Broadcast(to), x)


@reads("Pad", types=ANY_TYPE)
def pad(n: OnnxCall) -> Value:
    mode = n.choice("mode", "constant", ("constant", "reflect", "edge", "wrap"))
    pads, axes = n.integer_setting("pads", 1) or [], n.integer_setting("axes", 3) or range(n.x.rank)
    expect(len(pads) == 2 * len(axes), "it needs two amounts for each axis")
    x, amounts = n.x, [(0, 0)] * n.x.rank
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        axis = from_front(axis, x.rank)
        amounts[axis] = max(before, 0), max(after, 0)
        if min(before, after) < 0:
            x = n.cut(x, axis, ops.Span(max(-before, 0), min(after, 0) or None))
    if not any(map(any, amounts)):
        return x
    if mode != "constant":
        return _padded_with_itself(n, x, tuple(amounts), mode)
    fill = n.optional(2)
    if fill is None or not fill.type.size:
        fill = n.b.constant(n.attribute("value", 0), x.dtype)
    return n.emit(ops.Pad(tuple(amounts)), x, *([] if known_number(fill) == 0 else [fill]))


def _padded_with_itself(n: OnnxCall, x: Value, amounts: tuple[Pair, ...], mode: str) -> Value:
    widths = [max(pair) for pair in amounts]
    if mode == "edge" and max(widths) == 1:
        return n.emit(ops.MirrorPad(amounts, repeat_edge=True), x)
    if mode == "reflect" and all(map(int.__lt__, widths, x.shape)):
        return n.emit(ops.MirrorPad(amounts), x)
    for axis, pair in enumerate(amounts):
        if any(pair):
            n.b.allot(DType.INT64, (x.shape[axis] + sum(pair),))
            indices = np.pad(np.arange(x.shape[axis]), pair, mode)  # type: ignore[call-overload]
            x = n.pick(x, axis, indices)
    return x


@reads("CenterCropPad", types=ANY_TYPE)
def centre_crop_pad(n: OnnxCall) -> Value:
    x, amounts = n.x, [(0, 0)] * n.x.rank
    axes = [from_front(axis, x.rank) for axis in n.attribute("axes") or range(x.rank)]
    for axis, length in zip(axes, n.integer_setting("shape", 1) or [], strict=True):
        spare = x.shape[axis] - length
        if spare > 0:
            x = n.cut(x, axis, ops.Span(spare // 2, spare // 2 + length))
        else:
            amounts[axis] = -spare // 2, -(spare // 2)
    return n.emit(ops.Pad(tuple(amounts)), x)


@reads("Trilu", types=ANY_TYPE)
def triangle(n: OnnxCall) -> Value:
    expect(n.x.rank >= 2, "it needs matrices")
    rows, columns = n.x.shape[-2:]
    offset = min(max((n.integer_setting("k", 1) or [0])[0], -rows), columns)
    n.b.allot(DType.BOOL, (rows, columns))
    is_upper = n.attribute("upper", 1)
    lower = np.tri(rows, columns, offset - 1 if is_upper else offset, bool)
    return n.emit(ops.Select(), n.x, 0, n.b.constant(~lower if is_upper else lower))


@reads("SpaceToDepth", types=ANY_TYPE)
def space_to_depth(n: OnnxCall) -> Value:
    return from_picture(n, n.emit(ops.SpaceToDepth(n.attribute("blocksize")), as_picture(n, n.x)))


@reads("DepthToSpace", types=ANY_TYPE)
def depth_to_space(n: OnnxCall) -> Value:
    block, x = n.attribute("blocksize"), as_picture(n, n.x)
    if n.choice("mode", "DCR", ("DCR", "CRD")) == "CRD":
        # PyTorch's pixel shuffle keeps each block's values together, and TFLite each channel's.
        blocks = n.reshape(x, (math.prod(x.shape[:3]), -1, block * block))
        x = n.reshape(n.transpose(blocks, (0, 2, 1)), x.shape)
    return from_picture(n, n.emit(ops.DepthToSpace(block), x))


_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Tan": np.tan,
    "Atan": np.arctan,
    "Mod": np.mod,
}


def _constant_operands(n: OnnxCall) -> list[Array]:
    if not all(x is None or x.is_constant for x in n.operands):
        raise DeclinedError("it is supported only on constants")
    return [x.array for x in n.operands if x]


@reads("Constant", types=ANY_TYPE)
def constant(n: OnnxCall) -> Value:
    expect(len(n.node.attribute) == 1, "it must have one value")
    name = n.node.attribute[0].name
    if name == "value":
        tensor = n.attribute(name)
        value = n.b.constant(n.tensors.decode(tensor))
        n.b.elements[value] = element(tensor.data_type)
        return value
    if not name.startswith(("value_float", "value_int")):
        raise DeclinedError(f"a {name} is not supported")
    return n.b.constant(n.attribute(name), DType.FLOAT32 if "float" in name else DType.INT64)


@reads("Shape", types=ANY_TYPE)
def shape(n: OnnxCall) -> Value:
    return n.b.constant(n.x.shape[n.attribute("start") : n.attribute("end")], DType.INT64)


@reads("Size", types=ANY_TYPE)
def size(n: OnnxCall) -> Value:
    return n.b.constant(n.x.type.size, DType.INT64)


@reads("ConstantOfShape", types=ANY_TYPE)
def constant_of_shape(n: OnnxCall) -> Value:
    tensor = n.attribute("value")
    fill = np.zeros((), np.float32) if tensor is None else n.tensors.decode(tensor).reshape(())
    return n.filled(tuple(n.integer_setting("shape", 0) or ()), fill, DType.of(fill))


@reads("Range", types=ANY_TYPE)
def arange(n: OnnxCall) -> Value:
    start, stop, step = (n.constant(index).item() for index in range(3))
    count = max(math.ceil((stop - start) / step), 0)
    n.b.allot(DType.INT64, (count,))
    return n.b.constant(start + step * np.arange(count), n.x.dtype)


@reads(*_ELEMENTWISE, types=ANY_TYPE)
def elementwise(n: OnnxCall) -> Value:
    arrays = _constant_operands(n)
    n.b.allot(n.x.dtype, np.broadcast_shapes(*(array.shape for array in arrays)))
    function = np.fmod if n.attribute("fmod") else _ELEMENTWISE[n.kind]
    return n.b.constant(function(*arrays), n.x.dtype)


@reads("CumSum", types=ANY_TYPE)
def cumulative_sum(n: OnnxCall) -> Value:
    x, axis = _constant_operands(n)
    along = from_front(int(axis.item()), x.ndim)
    flipped = (along,) if n.attribute("reverse") else ()
    totals = np.flip(np.flip(x, flipped).cumsum(along), flipped)
    return n.b.constant(totals - x if n.attribute("exclusive") else totals, n.x.dtype)


@reads("ReduceProd", types=ANY_TYPE)
def product(n: OnnxCall) -> Value:
    x = _constant_operands(n)[0]
    axes = n.integer_setting("axes", 1) or (
        [] if n.attribute("noop_with_empty_axes") else range(x.ndim)
    )
    return n.b.constant(x.prod(tuple(axes), keepdims=bool(n.attribute("keepdims", 1))), n.x.dtype)


@reads("NonZero", types=ANY_TYPE)
def non_zero(n: OnnxCall) -> Value:
    (x,) = _constant_operands(n)
    n.b.allot(DType.INT64, (x.ndim, int(np.count_nonzero(x))))
    return n.b.constant(np.argwhere(x).T, DType.INT64)
