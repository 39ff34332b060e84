"""Operators whose result is known as soon as they are read."""

from collections.abc import Callable
from functools import partial

import numpy as np

from requant.formats.tflite.readers.layer import READERS, Layer, Results, reads
from requant.formats.tflite.schema import only_if
from requant.ir import Array, DType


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
