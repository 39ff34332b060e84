"""Tensors as TFLite stores them: types, scales, and dense, packed or sparse contents."""

import math

import numpy as np

from requant.formats.importer import MalformedError, require
from requant.formats.nibbles import pack_int4, unpack_int4
from requant.formats.tflite.schema import DTYPES, TYPE_CODES, Table, entry, listed, tfl
from requant.ir import Array, DType, Quantization, Shape, TensorType, Value


def read_type(tensor: Table) -> TensorType:
    dtype = DTYPES.get(tensor.type, DType.FOREIGN)
    shape = tuple(listed(tensor.shape))
    if tensor.quantization is not None and tensor.quantization.detailsType:
        return TensorType(DType.FOREIGN, shape)  # scaled by blocks, or in a way of its own
    quantization = _read_quantization(tensor.quantization, shape) if dtype.is_integer else None
    type = TensorType(dtype, shape, quantization)
    if flaw := type.flaw():
        raise MalformedError(flaw)
    return type


def open_axes(tensor: Table) -> list[int]:
    signature = listed(tensor.shapeSignature)
    fits = len(signature) == len(listed(tensor.shape))
    return [axis for axis, length in enumerate(signature) if length < 0 and fits]


def _read_quantization(stored: Table, shape: Shape) -> Quantization | None:
    scales = listed(stored.scale) if stored else []
    if not scales:
        return None
    zero_points = listed(stored.zeroPoint) or [0]
    if len(scales) == 1:
        return Quantization.per_tensor(scales[0], zero_points[0])
    require(len(zero_points) in (1, len(scales)), "its scales and zero points differ in number")
    # Old converters give a depthwise bias the axis of its weights.
    axis = 0 if len(shape) == 1 else stored.quantizedDimension
    return Quantization.per_channel(scales, axis, zero_points)


def stored_bytes(file: Table, tensor: Table) -> Array | None:
    """The contents of a constant, undecoded. None if the tensor is no constant."""
    require(not tensor.externalBuffer, "its weights lie in another file")
    data = entry(file.buffers, tensor.buffer, "buffer").data if tensor.buffer else None
    return None if data is None or not len(data) else data


def read_contents(tensor: Table, type: TensorType, stored: Array) -> Array:
    if type.dtype is DType.INT4:
        values = unpack_int4(stored)
    else:
        whole = len(stored) // type.dtype.numpy.itemsize
        values = stored != 0 if type.dtype is DType.BOOL else stored
        values = np.frombuffer(values, type.dtype.numpy, whole)
    if tensor.sparsity is not None:
        return densify(values, tensor.sparsity, type.shape)
    require(len(values) >= type.size, f"it is {type} but holds only {len(stored)} bytes")
    aligned: Array = np.require(values[: type.size], requirements="A")
    return aligned.reshape(type.shape)


def write_tensor(name: str, type: TensorType, open_shape: Shape | None) -> Table:
    tensor = tfl.TensorT(name=name, shape=list(type.shape), hasRank=True)
    tensor.type = TYPE_CODES.get(type.dtype, tfl.TensorType.VARIANT)
    tensor.shapeSignature = open_shape and list(open_shape)
    if quantization := type.quantization:
        tensor.quantization = tfl.QuantizationParametersT(
            scale=np.array(quantization.scales, np.float32),
            zeroPoint=np.array(quantization.zero_points, np.int64),
            quantizedDimension=quantization.axis or 0,
        )
    return tensor


def write_contents(constant: Value) -> bytes:
    return pack_int4(constant.array) if constant.dtype is DType.INT4 else constant.array.tobytes()


_DAMAGED = "its sparse weights are damaged"


def densify(values: Array, sparsity: Table, shape: Shape) -> Array:
    """Blocked axes count in blocks, and each adds one more dimension that runs within its block."""
    order, blocked = listed(sparsity.traversalOrder), listed(sparsity.blockMap)
    levels = listed(sparsity.dimMetadata)
    require(sorted(order) == list(range(len(shape) + len(blocked))), _DAMAGED)
    require(len(levels) == len(order) and set(blocked) <= set(range(len(shape))), _DAMAGED)

    # Each dimension's length, and how far one step along it moves in the dense array.
    lengths, steps = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for dimension, axis in enumerate(blocked, start=len(shape)):
        block = levels[order.index(dimension)].denseSize
        require(block > 0 and lengths[axis] % block == 0, _DAMAGED)
        lengths.append(block)
        steps.append(steps[axis])
        lengths[axis] //= block
        steps[axis] *= block

    # Each node of the tree owns a value or a segment, so the file's size bounds the work.
    most = len(values) + sum(len(_integers(level.arraySegments)) for level in levels)
    offsets = np.zeros(1, np.int64)
    for dimension, level in zip(order, levels, strict=True):
        is_dense = level.format == tfl.DimensionType.DENSE
        require(not is_dense or len(offsets) * lengths[dimension] <= most, _DAMAGED)
        offsets = _descend(offsets, level, lengths[dimension], steps[dimension])
    require(len(offsets) <= len(values), _DAMAGED)
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[offsets] = values[: len(offsets)]
    return dense.reshape(shape)


def _descend(offsets: Array, level: Table, length: int, step: int) -> Array:
    """The offsets of the children of the tree's nodes at `offsets`."""
    if level.format == tfl.DimensionType.DENSE:
        return np.add.outer(offsets, np.arange(length) * step).ravel()
    segments, indices = _integers(level.arraySegments), _integers(level.arrayIndices)
    counts = np.diff(segments)
    require(len(counts) == len(offsets) and counts.sum() == len(indices), _DAMAGED)
    require(np.all((counts >= 0) & (counts <= length)), _DAMAGED)
    require(np.all((indices >= 0) & (indices < length)), _DAMAGED)
    return np.asarray(np.repeat(offsets, counts) + indices * step)


def _integers(vector: Table) -> Array:
    return np.array(listed(vector and vector.values), np.int64)
