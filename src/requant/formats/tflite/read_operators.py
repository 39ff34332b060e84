"""From TFLite's operators to ours: those that a row of `BUILTINS` describes, then the rest."""

import inspect
import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from requant import ops
from requant.formats.folding import from_front
from requant.formats.indexing import Masks, strided_slice
from requant.formats.tflite.builtins import BUILTINS, Builtin
from requant.formats.tflite.call import READERS, Layer, Reader, Results, reads
from requant.formats.tflite.schema import DTYPES, Table, listed, only_if, require, tfl
from requant.ir import Array, DType, Shape, TensorType, Value
from requant.numerics.quantization import nudged_grid
from requant.numerics.windows import Pair, Window
from requant.ops import Span


def _from_row(row: Builtin, layer: Layer) -> Results:
    attributes = dict(row.preset)
    if row.options:
        options = layer.options(row.options)
        only_if("activation" in row.fields or not getattr(options, "fusedActivationFunction", 0))
        for name, field in row.fields.items():
            attributes[name] = _from_field(name, getattr(options, field), layer)
    if row.operand:
        attributes[row.operand] = _from_operand(row.operand, layer)
    op = row.op(**attributes)
    inputs = [layer.operand(0), *layer.operands_from(2 if row.operand else 1)]
    require(_accepts(op.shape, inputs), f"it cannot take {len(layer.operands)} operands")
    return layer.finish(op, *inputs)


def _from_field(attribute: str, stored: Any, layer: Layer) -> object:
    match attribute:
        case "activation":
            return layer.activation(stored)
        case "axis":
            return from_front(stored, layer.operand(0).rank)
        case "batch_dims":
            return from_front(stored, layer.operand(1).rank) if stored < 0 else stored
        case "index_type":
            only_if(DTYPES.get(stored) in (DType.INT32, DType.INT64))
            return DTYPES[stored]
        case "repeat_edge":
            return stored == tfl.MirrorPadMode.SYMMETRIC
    return stored


def _from_operand(attribute: str, layer: Layer) -> object:
    rank = layer.operand(0).rank
    match attribute:
        case "amounts":
            return layer.pairs(1)
        case "axis":
            return from_front(layer.integer(1), rank)
        case "axes":
            return tuple(sorted({from_front(axis, rank) for axis in layer.integers(1) if rank}))
        case "order":
            return tuple(from_front(axis, rank) for axis in layer.integers(1))
        case "size":
            require(len(layer.integers(1)) == 2, "its size must be a height and a width")
    return layer.integers(1)


def _accepts(function: Callable[..., object], arguments: Sequence[object]) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


READERS.update({row.name: partial(_from_row, row) for row in BUILTINS})


def _add_or_sub(row_reader: Reader, table: str, layer: Layer) -> Results:
    """With `pot_scale_int16` and powers of two, the kernel only shifts, and rounds differently."""
    types = [layer.operand(0).type, layer.operand(1).type, *layer.types]
    only_if(not (layer.options(table).potScaleInt16 and all(map(_is_fixed_point_16, types))))
    return row_reader(layer)


def _is_fixed_point_16(type: TensorType) -> bool:
    scale = type.quantization.scales[0] if type.quantization else 0
    return (
        type.dtype is DType.INT16 and scale > 0 and abs(math.remainder(math.log2(scale), 1)) < 1e-3
    )


READERS["ADD"] = partial(_add_or_sub, READERS["ADD"], "Add")
READERS["SUB"] = partial(_add_or_sub, READERS["SUB"], "Sub")


def _picture_size(value: Value) -> Pair:
    require(value.rank == 4, f"{value.name} must have four dimensions")
    return value.shape[1], value.shape[2]


def _window(options: Table, kernel: Pair, size: Pair) -> Window:
    dilation = (getattr(options, "dilationHFactor", 1), getattr(options, "dilationWFactor", 1))
    window = Window(kernel, (options.strideH, options.strideW), dilation)
    require(window.is_sound, f"its window ({window}) is impossible")
    return window.same(size) if options.padding == tfl.Padding.SAME else window


def _weighted(
    layer: Layer, op: ops.Weighted, options: Table, data: int = 0, bias: int = 2
) -> Results:
    """`data` and `bias` are the positions of those operands."""
    inputs = [layer.operand(data), layer.operand(1)]
    for given in layer.operands_from(bias)[:1]:  # kernels take a bias of any shape
        flat = ops.Reshape((given.type.size,))
        inputs.append(given if given.rank == 1 else layer.b.add(flat, given))
    # In 16x8 this option chooses the accumulator. Here only a bias can.
    is_narrow = getattr(options, "quantizedBiasType", None) == tfl.TensorType.INT32
    if is_narrow and len(inputs) == 2 and inputs[0].dtype is DType.INT16 and inputs[1].rank:
        inputs.append(layer.b.constant(np.zeros(inputs[1].shape[0], np.int32)))
    return layer.finish(op, *inputs)


def _convolution(op: type[ops.Conv2D | ops.DepthwiseConv2D], layer: Layer) -> Results:
    options, x, weights = layer.options(op.__name__), layer.operand(0), layer.operand(1)
    window = _window(options, _picture_size(weights), _picture_size(x))
    activation = layer.activation(options.fusedActivationFunction)
    return _weighted(layer, op(window, activation=activation), options)


def _pool(op: type[ops.Pool], layer: Layer) -> Results:
    options, x = layer.options("Pool2D"), layer.operand(0)
    window = _window(options, (options.filterHeight, options.filterWidth), _picture_size(x))
    return layer.finish(op(window, layer.activation(options.fusedActivationFunction)), x)


READERS["CONV_2D"] = partial(_convolution, ops.Conv2D)
READERS["DEPTHWISE_CONV_2D"] = partial(_convolution, ops.DepthwiseConv2D)
READERS["AVERAGE_POOL_2D"] = partial(_pool, ops.AveragePool)
READERS["MAX_POOL_2D"] = partial(_pool, ops.MaxPool)


@reads("TRANSPOSE_CONV")
def _transposed_convolution(layer: Layer) -> Results:
    options, shape, weights = layer.options("TransposeConv"), layer.integers(0), layer.operand(1)
    require(len(shape) == 4, "its output shape must have four dimensions")
    size = (shape[1], shape[2])
    window = _window(options, _picture_size(weights), size)
    activation = layer.activation(options.fusedActivationFunction)
    op = ops.TransposeConv2D(window, size, activation=activation)
    return _weighted(layer, op, options, data=2, bias=3)


@reads("Convolution2DTransposeBias")
def _mediapipe_transposed_convolution(layer: Layer) -> Results:
    """Its options are a C struct: padding (1 for SAME, 2 for VALID), then the x and y strides."""
    stored = bytes(listed(layer.operator.customOptions))
    only_if(len(stored) >= 12 and not any(stored[12:]))
    padding, *strides = struct.unpack_from("<3i", stored)
    x, weights = layer.operand(0), layer.operand(1)
    window = Window(_picture_size(weights), (strides[1], strides[0]))
    only_if(padding in (1, 2) and window.is_sound)
    rows, columns = (
        (n - 1) * stride + (min(kernel, stride) if padding == 1 else kernel)
        for n, stride, kernel in zip(_picture_size(x), window.stride, window.kernel, strict=True)
    )
    size = (rows, columns)
    op = ops.TransposeConv2D(window.same(size) if padding == 1 else window, size)
    return _weighted(layer, op, options=None)


@reads("FULLY_CONNECTED")
def _fully_connected(layer: Layer) -> Results:
    options = layer.options("FullyConnected")
    only_if(options.weightsFormat == tfl.FullyConnectedOptionsWeightsFormat.DEFAULT)
    activation = layer.activation(options.fusedActivationFunction)
    op = ops.FullyConnected(options.keepNumDims, activation=activation)
    return _weighted(layer, op, options)


@reads("SELECT_V2")
def _select(layer: Layer) -> Results:
    return layer.finish(ops.Select(), layer.operand(1), layer.operand(2), layer.operand(0))


@reads("SELECT")
def _select_rows(layer: Layer) -> Results:
    """A condition of rank 1 chooses along the first axis, where NumPy would take the last."""
    condition, if_true, if_false = (layer.operand(index) for index in range(3))
    if condition.rank == 1 and if_true.rank > 1:
        column = ops.Reshape(condition.shape + (1,) * (if_true.rank - 1))
        condition = layer.b.add(column, condition)
    return layer.finish(ops.Select(), if_true, if_false, condition)


@reads("ADD_N")
def _add_all(layer: Layer) -> Results:
    total, terms = layer.operand(0), layer.operands_from(1)
    only_if(terms and not total.is_quantized)
    *middle, last = terms
    for term in middle:
        total = layer.b.add(ops.Add(), total, term)
    return layer.finish(ops.Add(), total, last)


@reads("POW")
def _power(layer: Layer) -> Results:
    x, exponent = layer.operand(0), layer.constant(1)
    only_if(x.dtype.is_float and exponent.size == 1 and exponent.ndim <= x.rank)
    if exponent.item() == 3:
        return layer.finish(ops.Mul(), layer.b.add(ops.Square(), x), x)
    known = {2: ops.Square(), 0.5: ops.Sqrt(), -0.5: ops.Rsqrt()}
    only_if(exponent.item() in known)
    return layer.finish(known[exponent.item()], x)


@reads("CAST")
def _cast(layer: Layer) -> Results:
    return layer.finish(ops.Cast(layer.types[0].dtype), layer.operand(0))


@reads("FAKE_QUANT")
def _fake_quant(layer: Layer) -> Results:
    options = layer.options("FakeQuant")
    only_if(2 <= options.numBits <= 16 and 0 < options.max - options.min < 1e38)
    grid = nudged_grid(options.min, options.max, options.numBits, options.narrowRange)
    return layer.finish(ops.FakeQuant(*grid), layer.operand(0))


@reads("RESHAPE")
def _reshape(layer: Layer) -> Results:
    if any(shape.rank == 1 and shape.dtype is DType.INT32 for shape in layer.operands_from(1)):
        to = layer.integers(1)
    else:
        to = tuple(listed(layer.options("Reshape").newShape))
        to = () if to == (0,) else to  # how the oldest files spell a scalar
    return layer.finish(ops.Reshape(to), layer.operand(0))


@reads("SQUEEZE")
def _squeeze(layer: Layer) -> Results:
    x = layer.operand(0)
    axes = {from_front(axis, x.rank) for axis in listed(layer.options("Squeeze").squeezeDims)}
    axes = axes or {axis for axis, length in enumerate(x.shape) if length == 1}
    return layer.finish(ops.Reshape(_without(x.shape, *axes)), x)


@reads("EXPAND_DIMS")
def _expand_dims(layer: Layer) -> Results:
    x = layer.operand(0)
    return layer.finish(_expanding(x, from_front(layer.integer(1), x.rank + 1)), x)


def _expanding(x: Value, axis: int) -> ops.Reshape:
    return ops.Reshape((*x.shape[:axis], 1, *x.shape[axis:]))


def _without(shape: Shape, *axes: int) -> Shape:
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)


@reads("PACK")
def _pack(layer: Layer) -> Results:
    axis = from_front(layer.options("Pack").axis, layer.operand(0).rank + 1)
    parts = [layer.b.add(_expanding(part, axis), part) for part in layer.operands_from(0)]
    return layer.finish(ops.Concat(axis), *parts)


@reads("UNPACK")
def _unpack(layer: Layer) -> Results:
    x = layer.operand(0)
    axis = from_front(layer.options("Unpack").axis, x.rank)
    parts = layer.b.add_many(ops.Split(axis, (1,) * len(layer.types)), x, like=layer.types)
    squeeze = ops.Reshape(_without(x.shape, axis))
    return [layer.b.add(squeeze, p, name=name) for p, name in zip(parts, layer.names, strict=True)]


@reads("SPLIT")
def _split(layer: Layer) -> Results:
    x, count = layer.operand(1), len(layer.types)
    axis = from_front(layer.integer(0), x.rank)
    return layer.finish(ops.Split(axis, (x.shape[axis] // count,) * count), x)


@reads("SPLIT_V")
def _split_unevenly(layer: Layer) -> Results:
    x, lengths = layer.operand(0), layer.integers(1)
    require(len(lengths) == len(layer.types), "it needs a length for each result")
    axis = from_front(layer.integer(2), x.rank)
    rest = x.shape[axis] - sum(length for length in lengths if length != -1)
    return layer.finish(ops.Split(axis, tuple(rest if n == -1 else n for n in lengths)), x)


@reads("SLICE")
def _slice(layer: Layer) -> Results:
    starts, sizes = layer.integers(1), layer.integers(2)
    require(len(starts) == len(sizes), "it needs a size for each start")
    bounds = zip(starts, sizes, strict=True)
    spans = tuple(Span(start or None, None if n == -1 else start + n) for start, n in bounds)
    return layer.finish(ops.Slice(spans), layer.operand(0))


@reads("STRIDED_SLICE")
def _strided_slice(layer: Layer) -> Results:
    options, x = layer.options("StridedSlice"), layer.operand(0)
    only_if(not options.offset)
    masks = Masks(
        options.beginMask,
        options.endMask,
        options.ellipsisMask,
        options.newAxisMask,
        options.shrinkAxisMask,
    )
    starts, stops, steps = map(layer.integers, (1, 2, 3))
    op, shape = strided_slice(x.shape, starts, stops, steps, masks)
    if not masks.new_axis and not masks.shrink_axis:
        return layer.finish(op, x)
    return layer.finish(ops.Reshape(shape), layer.b.add(op, x))


@reads("REVERSE_V2")
def _reverse(layer: Layer) -> Results:
    x = layer.operand(0)
    axes = {from_front(axis, x.rank) for axis in layer.integers(1)}
    spans = tuple(Span(step=-1 if axis in axes else 1) for axis in range(x.rank))
    return layer.finish(ops.Slice(spans), x)


@reads("BROADCAST_TO")
def _broadcast(layer: Layer) -> Results:
    return layer.finish(ops.Broadcast(layer.integers(1)), layer.operand(0))


@reads("FILL")
def _fill(layer: Layer) -> Results:
    return layer.finish(ops.Broadcast(layer.integers(0)), layer.operand(1))


@reads("EMBEDDING_LOOKUP")
def _embedding_lookup(layer: Layer) -> Results:
    table = layer.operand(1)
    only_if(table.dtype is layer.types[0].dtype)
    return layer.finish(ops.Gather(0), table, layer.operand(0))


@reads("GATHER_ND")
def _gather_at_fixed_places(layer: Layer) -> Results:
    """PyTorch's converter spells resizing and padding so. The indexed axes are taken as one."""
    x, places = layer.operand(0), layer.constant(1)
    require(
        places.dtype.kind == "i" and places.ndim and 0 < places.shape[-1] <= x.rank,
        "its indices do not fit its input",
    )
    indexed, rest = x.shape[: places.shape[-1]], x.shape[places.shape[-1] :]
    require(np.all((places >= 0) & (places < indexed)), "an index lies outside its input")
    rows = layer.b.add(ops.Reshape((math.prod(indexed), *rest)), x)
    flat = np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), indexed)
    return layer.finish(ops.Gather(0), rows, layer.b.constant(flat, DType.INT32))


def _batch_shuffle(op: type[ops.BatchShuffle], layer: Layer) -> Results:
    return layer.finish(op(layer.integers(1), layer.pairs(2)), layer.operand(0))


READERS["SPACE_TO_BATCH_ND"] = partial(_batch_shuffle, ops.SpaceToBatch)
READERS["BATCH_TO_SPACE_ND"] = partial(_batch_shuffle, ops.BatchToSpace)


@reads("DENSIFY")
def _densify(layer: Layer) -> Results:
    return layer.fold(layer.constant(0))


@reads("SHAPE")
def _shape(layer: Layer) -> Results:
    return layer.fold(np.array(layer.operand(0).shape))


@reads("RANK")
def _rank(layer: Layer) -> Results:
    return layer.fold(np.array(layer.operand(0).rank))


@reads("ZEROS_LIKE")
def _zeros_like(layer: Layer) -> Results:
    zero = np.zeros((), layer.types[0].dtype.numpy)
    return layer.fold(np.broadcast_to(zero, layer.operand(0).shape))


@reads("RANGE")
def _range(layer: Layer) -> Results:
    only_if(layer.types[0].dtype is DType.INT32)
    start, stop, step = (layer.integer(index) for index in range(3))
    only_if(step and len(range(start, stop, step)) <= 2**20)
    return layer.fold(np.arange(start, stop, step))


@reads("REDUCE_PROD")
def _product_of_lengths(layer: Layer) -> Results:
    lengths = layer.operand(0)
    only_if(lengths.rank == 1 and lengths.dtype is DType.INT32 and layer.integers(1))
    return layer.fold(layer.constant(0).prod(keepdims=layer.options("Reducer").keepDims))


def _divide_lengths(function: Callable[[Array, Array], Array], layer: Layer) -> Results:
    lengths, divisor = layer.constant(0), layer.constant(1)
    only_if(layer.types[0].dtype is DType.INT32 and divisor.all())
    only_if(divisor.size == 1 or divisor.shape == lengths.shape)
    return layer.fold(function(lengths, divisor))


READERS["FLOOR_DIV"] = partial(_divide_lengths, np.floor_divide)
READERS["FLOOR_MOD"] = partial(_divide_lengths, np.mod)
