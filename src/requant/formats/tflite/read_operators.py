"""From TFLite's operators to ours: those that a row of `BUILTINS` describes, then the rest."""

import inspect
import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from requant import ops
from requant.formats import indexing
from requant.formats.gathers import gather_nd, scatter_nd, update_slice
from requant.formats.importer import OperatorTable, from_front, require
from requant.formats.tflite.builtins import BUILTINS, Builtin
from requant.formats.tflite.call import TfliteCall, only_if
from requant.formats.tflite.schema import DTYPES, Table, listed, tfl
from requant.formats.volumes import unfolded
from requant.ir import Array, DType, TensorType, Value
from requant.numerics.quantization import nudged_grid
from requant.numerics.windows import Pair, Window

Reader = Callable[[TfliteCall], Sequence[Value]]

READERS = OperatorTable[Reader]()
"""By the name of a builtin or custom operator."""
reads = READERS.reads


def _from_row(row: Builtin, call: TfliteCall) -> Sequence[Value]:
    attributes = dict(row.preset)
    if row.options:
        options = call.options(row.options)
        only_if("activation" in row.fields or not getattr(options, "fusedActivationFunction", 0))
        for name, field in row.fields.items():
            attributes[name] = _from_field(name, getattr(options, field), call)
    if row.operand:
        attributes[row.operand] = _from_operand(row.operand, call)
    op = row.op(**attributes)
    inputs = [call.x, *call.operands_from(2 if row.operand else 1)]
    require(_accepts(op.shape, inputs), f"it cannot take {len(call.operands)} operands")
    return call.finish(op, *inputs)


def _from_field(attribute: str, stored: Any, call: TfliteCall) -> object:
    match attribute:
        case "activation":
            return call.activation(stored)
        case "axis":
            return from_front(stored, call.x.rank)
        case "batch_dims":
            return from_front(stored, call.operand(1).rank) if stored < 0 else stored
        case "index_type":
            only_if(DTYPES.get(stored) in (DType.INT32, DType.INT64))
            return DTYPES[stored]
        case "repeat_edge":
            return stored == tfl.MirrorPadMode.SYMMETRIC
    return stored


def _from_operand(attribute: str, call: TfliteCall) -> object:
    rank = call.x.rank
    match attribute:
        case "amounts":
            return call.pairs(1)
        case "axis":
            return call.axis_at(1, rank)
        case "axes":
            return tuple(sorted({from_front(axis, rank) for axis in call.integers(1) if rank}))
        case "order":
            return tuple(from_front(axis, rank) for axis in call.integers(1))
        case "size":
            require(len(call.integers(1)) == 2, "its size must be a height and a width")
    return call.integers(1)


def _accepts(function: Callable[..., object], arguments: Sequence[object]) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


READERS.update({row.name: partial(_from_row, row) for row in BUILTINS})


def _add_or_sub(row_reader: Reader, table: str, call: TfliteCall) -> Sequence[Value]:
    """With `pot_scale_int16` and powers of two, the kernel only shifts, and rounds differently."""
    types = [call.x.type, call.operand(1).type, *call.types]
    only_if(not (call.options(table).potScaleInt16 and all(map(_is_fixed_point_16, types))))
    return row_reader(call)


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
    return _padded(Window(kernel, (options.strideH, options.strideW), dilation), options, size)


def _padded(window: Window, options: Table, size: Pair) -> Window:
    require(window.is_sound, f"its window ({window}) is impossible")
    return window.same(size) if options.padding == tfl.Padding.SAME else window


def _weighted(
    call: TfliteCall, op: ops.Weighted, options: Table, data: int = 0, bias: int = 2
) -> Sequence[Value]:
    """`data` and `bias` are the positions of those operands."""
    inputs = [call.operand(data), call.operand(1)]
    for given in call.operands_from(bias)[:1]:  # kernels take a bias of any shape
        flat = ops.Reshape((given.type.size,))
        inputs.append(given if given.rank == 1 else call.b.add(flat, given))
    # In 16x8 this option chooses the accumulator. Here only a bias can.
    is_narrow = getattr(options, "quantizedBiasType", None) == tfl.TensorType.INT32
    if is_narrow and len(inputs) == 2 and inputs[0].dtype is DType.INT16 and inputs[1].rank:
        inputs.append(call.b.constant(np.zeros(inputs[1].shape[0], np.int32)))
    return call.finish(op, *inputs)


def _convolution(op: type[ops.Conv2D | ops.DepthwiseConv2D], call: TfliteCall) -> Sequence[Value]:
    options, x, weights = call.options(op.__name__), call.x, call.operand(1)
    window = _window(options, _picture_size(weights), _picture_size(x))
    activation = call.activation(options.fusedActivationFunction)
    return _weighted(call, op(window, activation=activation), options)


def _pool(op: type[ops.Pool], call: TfliteCall) -> Sequence[Value]:
    options, x = call.options("Pool2D"), call.x
    window = _window(options, (options.filterHeight, options.filterWidth), _picture_size(x))
    return call.finish(op(window, call.activation(options.fusedActivationFunction)), x)


READERS["CONV_2D"] = partial(_convolution, ops.Conv2D)
READERS["DEPTHWISE_CONV_2D"] = partial(_convolution, ops.DepthwiseConv2D)
READERS["AVERAGE_POOL_2D"] = partial(_pool, ops.AveragePool)
READERS["MAX_POOL_2D"] = partial(_pool, ops.MaxPool)


@reads("TRANSPOSE_CONV")
def _transposed_convolution(call: TfliteCall) -> Sequence[Value]:
    options, shape, weights = call.options("TransposeConv"), call.integers(0), call.operand(1)
    require(len(shape) == 4, "its output shape must have four dimensions")
    size = (shape[1], shape[2])
    window = _window(options, _picture_size(weights), size)
    activation = call.activation(options.fusedActivationFunction)
    op = ops.TransposeConv2D(window, size, activation=activation)
    return _weighted(call, op, options, data=2, bias=3)


@reads("Convolution2DTransposeBias")
def _mediapipe_transposed_convolution(call: TfliteCall) -> Sequence[Value]:
    """Its options are a C struct: padding (1 for SAME, 2 for VALID), then the x and y strides."""
    stored = bytes(listed(call.operator.customOptions))
    only_if(len(stored) >= 12 and not any(stored[12:]))
    padding, *strides = struct.unpack_from("<3i", stored)
    x, weights = call.x, call.operand(1)
    window = Window(_picture_size(weights), (strides[1], strides[0]))
    only_if(padding in (1, 2) and window.is_sound)
    rows, columns = (
        (n - 1) * stride + (min(kernel, stride) if padding == 1 else kernel)
        for n, stride, kernel in zip(_picture_size(x), window.stride, window.kernel, strict=True)
    )
    size = (rows, columns)
    op = ops.TransposeConv2D(window.same(size) if padding == 1 else window, size)
    return _weighted(call, op, options=None)


@reads("FULLY_CONNECTED")
def _fully_connected(call: TfliteCall) -> Sequence[Value]:
    options = call.options("FullyConnected")
    only_if(options.weightsFormat == tfl.FullyConnectedOptionsWeightsFormat.DEFAULT)
    activation = call.activation(options.fusedActivationFunction)
    op = ops.FullyConnected(options.keepNumDims, activation=activation)
    return _weighted(call, op, options)


@reads("SELECT_V2")
def _select(call: TfliteCall) -> Sequence[Value]:
    return call.finish(ops.Select(), call.operand(1), call.operand(2), call.x)


@reads("SELECT")
def _select_rows(call: TfliteCall) -> Sequence[Value]:
    """A condition of rank 1 chooses along the first axis, where NumPy would take the last."""
    condition, if_true, if_false = (call.operand(index) for index in range(3))
    if condition.rank == 1 and if_true.rank > 1:
        column = ops.Reshape(condition.shape + (1,) * (if_true.rank - 1))
        condition = call.b.add(column, condition)
    return call.finish(ops.Select(), if_true, if_false, condition)


@reads("ADD_N")
def _add_all(call: TfliteCall) -> Sequence[Value]:
    total, terms = call.x, call.operands_from(1)
    only_if(terms and not total.is_quantized)
    *middle, last = terms
    for term in middle:
        total = call.b.add(ops.Add(), total, term)
    return call.finish(ops.Add(), total, last)


@reads("POW")
def _power(call: TfliteCall) -> Sequence[Value]:
    x, exponent = call.x, call.constant(1)
    only_if(x.dtype.is_float and exponent.size == 1 and exponent.ndim <= x.rank)
    if exponent.item() == 3:
        return call.finish(ops.Mul(), call.b.add(ops.Square(), x), x)
    known = {2: ops.Square(), 0.5: ops.Sqrt(), -0.5: ops.Rsqrt()}
    only_if(exponent.item() in known)
    return call.finish(known[exponent.item()], x)


@reads("CAST")
def _cast(call: TfliteCall) -> Sequence[Value]:
    return call.finish(ops.Cast(call.types[0].dtype), call.x)


@reads("FAKE_QUANT")
def _fake_quant(call: TfliteCall) -> Sequence[Value]:
    options = call.options("FakeQuant")
    only_if(2 <= options.numBits <= 16 and 0 < options.max - options.min < 1e38)
    grid = nudged_grid(options.min, options.max, options.numBits, options.narrowRange)
    return call.finish(ops.FakeQuant(*grid), call.x)


@reads("RESHAPE")
def _reshape(call: TfliteCall) -> Sequence[Value]:
    if any(shape.rank == 1 and shape.dtype is DType.INT32 for shape in call.operands_from(1)):
        to = call.integers(1)
    else:
        to = tuple(listed(call.options("Reshape").newShape))
        to = () if to == (0,) else to  # how the oldest files spell a scalar
    return call.finish(ops.Reshape(to), call.x)


@reads("SQUEEZE")
def _squeeze(call: TfliteCall) -> Sequence[Value]:
    axes = listed(call.options("Squeeze").squeezeDims)
    return call.finish(indexing.squeeze(call.x.shape, axes), call.x)


@reads("EXPAND_DIMS")
def _expand_dims(call: TfliteCall) -> Sequence[Value]:
    x = call.x
    return call.finish(indexing.expand_dims(x.shape, call.axis_at(1, x.rank + 1)), x)


@reads("PACK")
def _pack(call: TfliteCall) -> Sequence[Value]:
    axis = from_front(call.options("Pack").axis, call.x.rank + 1)
    parts = [
        call.b.add(indexing.expand_dims(part.shape, axis), part) for part in call.operands_from(0)
    ]
    return call.finish(ops.Concat(axis), *parts)


@reads("UNPACK")
def _unpack(call: TfliteCall) -> Sequence[Value]:
    x = call.x
    axis = from_front(call.options("Unpack").axis, x.rank)
    parts = call.b.add_many(ops.Split(axis, (1,) * len(call.types)), x, like=call.types)
    squeeze = indexing.squeeze(x.shape, [axis])
    return [call.b.add(squeeze, p, name=name) for p, name in zip(parts, call.names, strict=True)]


@reads("SPLIT")
def _split(call: TfliteCall) -> Sequence[Value]:
    x, count = call.operand(1), len(call.types)
    axis = call.axis_at(0, x.rank)
    return call.finish(ops.Split(axis, (x.shape[axis] // count,) * count), x)


@reads("SPLIT_V")
def _split_unevenly(call: TfliteCall) -> Sequence[Value]:
    x, lengths = call.x, call.integers(1)
    require(len(lengths) == len(call.types), "it needs a length for each result")
    return call.finish(indexing.split(x.shape, call.axis_at(2, x.rank), lengths), x)


@reads("SLICE")
def _slice(call: TfliteCall) -> Sequence[Value]:
    return call.finish(indexing.sized_slice(call.integers(1), call.integers(2)), call.x)


@reads("STRIDED_SLICE")
def _strided_slice(call: TfliteCall) -> Sequence[Value]:
    options, x = call.options("StridedSlice"), call.x
    only_if(not options.offset)
    masks = indexing.Masks(
        options.beginMask,
        options.endMask,
        options.ellipsisMask,
        options.newAxisMask,
        options.shrinkAxisMask,
    )
    starts, stops, steps = map(call.integers, (1, 2, 3))
    op, shape = indexing.strided_slice(x.shape, starts, stops, steps, masks)
    if not masks.new_axis and not masks.shrink_axis:
        return call.finish(op, x)
    return call.finish(ops.Reshape(shape), call.b.add(op, x))


@reads("REVERSE_V2")
def _reverse(call: TfliteCall) -> Sequence[Value]:
    return call.finish(indexing.reverse(call.x.shape, call.integers(1)), call.x)


@reads("BROADCAST_TO")
def _broadcast(call: TfliteCall) -> Sequence[Value]:
    return call.finish(ops.Broadcast(call.integers(1)), call.x)


@reads("FILL")
def _fill(call: TfliteCall) -> Sequence[Value]:
    return call.finish(ops.Broadcast(call.integers(0)), call.operand(1))


@reads("EMBEDDING_LOOKUP")
def _embedding_lookup(call: TfliteCall) -> Sequence[Value]:
    table = call.operand(1)
    only_if(table.dtype is call.types[0].dtype)
    return call.finish(ops.Gather(0), table, call.x)


@reads("GATHER_ND")
def _gather_at_places(call: TfliteCall) -> Sequence[Value]:
    """PyTorch's converter spells resizing and padding so."""
    return call.moved(gather_nd(call, call.x, call.operand(1)))


@reads("SCATTER_ND")
def _scatter_into_zeros(call: TfliteCall) -> Sequence[Value]:
    places, updates, shape = call.constant(0), call.operand(1), call.integers(2)
    only_if(updates.dtype is DType.FLOAT32 and places.ndim and places.size)
    rows = places.reshape(-1, places.shape[-1])
    combine = ops.Add() if len(np.unique(rows, axis=0)) < len(rows) else None
    return call.moved(
        scatter_nd(call, call.filled(shape, 0, updates.dtype), places, updates, combine)
    )


@reads("DYNAMIC_UPDATE_SLICE")
def _update_slice(call: TfliteCall) -> Sequence[Value]:
    """The kernel moves a part that would stick out."""
    x, part, starts = call.x, call.operand(1), call.integers(2)
    only_if(x.type.quantization == part.type.quantization)
    corner = np.clip(starts, 0, np.subtract(x.shape, part.shape))
    return call.moved(update_slice(call, x, corner.tolist(), part))


@reads("TOPK_V2")
def _top_k(call: TfliteCall) -> Sequence[Value]:
    x, (count,), last = call.x, call.integers(1), call.x.rank - 1
    only_if(count and [each.dtype for each in call.types] == [x.dtype, DType.INT32])
    ranks = call.b.add(ops.TopK(count), x, name=call.names[1])
    return call.b.add(ops.Gather(last, last), x, ranks, like=call.types[0]), ranks


@reads("CONV_3D")
def _volume_convolution(call: TfliteCall) -> Sequence[Value]:
    """Its weights are [depth, height, width, in, out]."""
    options, x, filters = call.options("Conv3D"), call.x, call.operand(1)
    only_if(x.dtype is filters.dtype is DType.FLOAT32)
    require(x.rank == filters.rank == 5, "its input and weights must have five dimensions")
    taps, height, width, _, channels = filters.shape
    in_depth = Window((taps, 1), (options.strideD, 1), (options.dilationDFactor, 1))
    planes = unfolded(call, x, _padded(in_depth, options, (x.shape[1], 1)))
    weights = call.reshape(call.transpose(filters, (4, 1, 2, 0, 3)), (channels, height, width, -1))
    window = _window(options, (height, width), _picture_size(planes))
    op = ops.Conv2D(window, activation=call.activation(options.fusedActivationFunction))
    y = call.b.add(op, planes, weights, *call.operands_from(2))
    return call.finish(ops.Reshape((x.shape[0], -1, *y.shape[1:])), y)


def _batch_shuffle(op: type[ops.BatchShuffle], call: TfliteCall) -> Sequence[Value]:
    return call.finish(op(call.integers(1), call.pairs(2)), call.x)


READERS["SPACE_TO_BATCH_ND"] = partial(_batch_shuffle, ops.SpaceToBatch)
READERS["BATCH_TO_SPACE_ND"] = partial(_batch_shuffle, ops.BatchToSpace)


@reads("DENSIFY")
def _densify(call: TfliteCall) -> Sequence[Value]:
    return call.fold(call.constant(0))


@reads("SHAPE")
def _shape(call: TfliteCall) -> Sequence[Value]:
    return call.fold(np.array(call.x.shape))


@reads("RANK")
def _rank(call: TfliteCall) -> Sequence[Value]:
    return call.fold(np.array(call.x.rank))


@reads("ZEROS_LIKE")
def _zeros_like(call: TfliteCall) -> Sequence[Value]:
    zero = np.zeros((), call.types[0].dtype.numpy)
    return call.fold(np.broadcast_to(zero, call.x.shape))


@reads("RANGE")
def _range(call: TfliteCall) -> Sequence[Value]:
    only_if(call.types[0].dtype is DType.INT32)
    (start,), (stop,), (step,) = map(call.integers, range(3))
    only_if(step and len(range(start, stop, step)) <= 2**20)
    return call.fold(np.arange(start, stop, step))


@reads("REDUCE_PROD")
def _product_of_lengths(call: TfliteCall) -> Sequence[Value]:
    lengths = call.x
    only_if(lengths.rank == 1 and lengths.dtype is DType.INT32 and call.integers(1))
    return call.fold(call.constant(0).prod(keepdims=call.options("Reducer").keepDims))


def _divide_lengths(function: Callable[[Array, Array], Array], call: TfliteCall) -> Sequence[Value]:
    lengths, divisor = call.constant(0), call.constant(1)
    only_if(call.types[0].dtype is DType.INT32 and divisor.all())
    only_if(divisor.size == 1 or divisor.shape == lengths.shape)
    return call.fold(function(lengths, divisor))


READERS["FLOOR_DIV"] = partial(_divide_lengths, np.floor_divide)
READERS["FLOOR_MOD"] = partial(_divide_lengths, np.mod)
