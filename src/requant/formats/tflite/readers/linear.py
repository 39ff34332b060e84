"""Convolutions, pools and dense layers."""

import struct
from functools import partial

import numpy as np

from requant import ops
from requant.formats.tflite.readers.layer import READERS, Layer, Results, reads
from requant.formats.tflite.schema import Table, listed, only_if, require, tfl
from requant.ir import DType, Value
from requant.numerics.windows import Pair, Window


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
