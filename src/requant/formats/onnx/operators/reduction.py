"""Operators that collapse axes, and the normalizations, which are composed of them."""

import math
from collections.abc import Iterable

import numpy as np

from requant import ops
from requant.formats.importer import DeclinedError, from_front
from requant.formats.onnx.call import NUMBERS, OnnxCall, known_values, reads
from requant.formats.onnx.operators.elementwise import raised
from requant.ir import DType, Op, Value, expect
from requant.ops.shapes import with_length
from requant.passes.layout.permutations import inverse, moved
from requant.passes.matching import made_by

_PLAIN = {
    "ReduceMean": ops.Mean,
    "ReduceSum": ops.Sum,
    "ReduceMax": ops.ReduceMax,
    "ReduceMin": ops.ReduceMin,
}
_SUMS = {  # what is done before the sum, and after it
    "ReduceL1": (ops.Abs(), None),
    "ReduceL2": (ops.Square(), ops.Sqrt()),
    "ReduceSumSquare": (ops.Square(), None),
    "ReduceLogSum": (None, ops.Log()),
}


def _reduced(n: OnnxCall, kind: type[ops.Reduction], x: Value, *, keep: bool = False) -> Value:
    if not x.type.size:
        raise DeclinedError("its input has no elements")
    every = [] if n.attribute("noop_with_empty_axes") else range(x.rank)
    axes = sorted({from_front(axis, x.rank) for axis in n.integer_setting("axes", 1) or every})
    return n.emit(kind(tuple(axes), keep or bool(n.attribute("keepdims", 1))), x) if axes else x


@reads(*_PLAIN, types=NUMBERS)
def plain(n: OnnxCall) -> Value:
    return _reduced(n, _PLAIN[n.kind], n.x)


@reads(*_SUMS)
def sum_between(n: OnnxCall) -> Value:
    before, after = _SUMS[n.kind]
    total = _reduced(n, ops.Sum, n.emit(before, n.x) if before else n.x)
    return n.emit(after, total) if after else total


@reads("ReduceLogSumExp")
def log_sum_exp(n: OnnxCall) -> Value:
    peak = _reduced(n, ops.ReduceMax, n.x, keep=True)
    total = _reduced(n, ops.Sum, n.emit(ops.Exp(), n.emit(ops.Sub(), n.x, peak)))
    return n.emit(ops.Add(), n.emit(ops.Log(), total), n.reshape(peak, total.shape))


@reads("ArgMax", "ArgMin", types=NUMBERS)
def arg_extreme(n: OnnxCall) -> Value:
    axis = n.axis(0)
    op = (ops.ArgMax if n.kind == "ArgMax" else ops.ArgMin)(axis, DType.INT64)
    if n.attribute("select_last_index"):
        from_end = n.emit(op, n.cut(n.x, axis, ops.Span(step=-1)))
        index = n.emit(ops.Sub(), n.x.shape[axis] - 1, from_end)
    else:
        index = n.emit(op, n.x)
    if not n.attribute("keepdims", 1):
        return index
    return n.reshape(index, with_length(n.x.shape, axis, 1))


_TINY = 1e-30  # keeps a vector of zeros at zero


@reads("Softmax", "LogSoftmax")
def softmax(n: OnnxCall) -> Value:
    op, x = ops.Softmax() if n.kind == "Softmax" else ops.LogSoftmax(), n.x
    axis = n.axis(-1 if n.opset >= 13 else 1)
    if n.opset < 13:  # It then spanned all the axes from this one on.
        return n.reshape(n.emit(op, n.reshape(x, (*x.shape[:axis], -1))), x.shape)
    return _along(n, op, axis)


@reads("BatchNormalization")
def batch_normalization(n: OnnxCall) -> Value:
    if n.attribute("training_mode") or any(n.node.output[1:]):
        raise DeclinedError("it is in training mode")
    if not n.attribute("spatial", 1):
        raise DeclinedError("it must normalize whole channels")
    if not all(known_values(x) is not None for x in n.all_operands[1:]):
        gain, offset, mean, variance = (_per_channel(n, x) for x in n.all_operands[1:])
        return _affine(n, _standardized(n, n.emit(ops.Sub(), n.x, mean), variance), gain, offset)
    gains, offsets, means, variances = (n.constant(i).astype(np.float64) for i in range(1, 5))
    factors = gains / np.sqrt(variances + n.attribute("epsilon", 1e-5))
    shape = (-1, *[1] * (n.x.rank - 2))
    return n.scaled(n.x, factors.reshape(shape), (offsets - means * factors).reshape(shape))


@reads("InstanceNormalization")
def instance_normalization(n: OnnxCall) -> Value:
    x = n.x
    if x.rank == 3 and (reshape := made_by(x, ops.Reshape)):
        # PyTorch spells a group norm so, by a reshape that would mix channels with pixels.
        whole, groups = reshape.input, x.shape[1]
        if whole.rank == 4 and whole.shape[0] == x.shape[0] and whole.shape[1] % groups == 0:
            x = _grouped(n, whole, groups)
    parameters = (n.reshape(each, (-1, *[1] * (x.rank - 2))) for each in n.all_operands[1:])
    return n.reshape(_affine(n, _normalized(n, x, range(2, x.rank)), *parameters), n.x.shape)


@reads("GroupNormalization")
def group_normalization(n: OnnxCall) -> Value:
    x = n.x
    y = _normalized(n, _grouped(n, x, n.attribute("num_groups")), (2, 3))
    if n.opset < 21:  # Gain and offset were then per group.
        parameters = (n.reshape(each, (-1, 1, 1)) for each in n.all_operands[1:])
        return n.reshape(_affine(n, y, *parameters), x.shape)
    return _affine(n, n.reshape(y, x.shape), *(_per_channel(n, x) for x in n.all_operands[1:]))


@reads("LayerNormalization")
def layer_normalization(n: OnnxCall) -> list[Value]:
    axes = range(n.axis(-1), n.x.rank)
    mean = _mean(n, n.x, axes)
    centred = n.emit(ops.Sub(), n.x, mean)
    inverse_deviation = _inverse_root(n, _mean_square(n, centred, axes))
    y = n.emit(ops.Mul(), centred, inverse_deviation)
    return [_affine(n, y, n.operand(1), n.optional(2)), mean, inverse_deviation]


@reads("RMSNormalization")
def rms_normalization(n: OnnxCall) -> Value:
    mean_square = _mean_square(n, n.x, range(n.axis(-1), n.x.rank))
    return _affine(n, _standardized(n, n.x, mean_square), n.operand(1))


@reads("MeanVarianceNormalization")
def mean_variance_normalization(n: OnnxCall) -> Value:
    axes = sorted(from_front(axis, n.x.rank) for axis in n.attribute("axes", (0, 2, 3)))
    centred = n.emit(ops.Sub(), n.x, _mean(n, n.x, axes))
    return n.emit(ops.Mul(), centred, _inverse_root(n, _mean_square(n, centred, axes), 1e-18))


@reads("LpNormalization")
def lp_normalization(n: OnnxCall) -> Value:
    x, axis, power = n.x, n.axis(-1), n.attribute("p", 2)
    expect(power in (1, 2), "its p must be 1 or 2")
    if power == 1:
        total = n.emit(ops.Sum((axis,), keep_dims=True), n.emit(ops.Abs(), x))
        return n.emit(ops.Div(), x, n.scaled(total, 1, _TINY))
    return _along(n, ops.L2Normalize(), axis)


@reads("LRN")
def local_response_normalization(n: OnnxCall) -> Value:
    x, size = n.x, n.attribute("size")
    channels = x.shape[1]
    n.b.allot(x.dtype, (channels, channels))
    distance = np.arange(channels) - np.arange(channels)[:, None]
    neighbours = (-((size - 1) // 2) <= distance) & (distance <= size // 2)
    weights = neighbours * (n.attribute("alpha", 1e-4) / size)
    bias = np.full(channels, n.attribute("bias", 1.0))
    order = moved(x.rank, 1, x.rank - 1)
    x = n.transpose(x, order)
    energy = n.emit(ops.FullyConnected(keep_dims=True), n.emit(ops.Mul(), x, x), weights, bias)
    y = n.emit(ops.Mul(), x, raised(n, energy, -n.attribute("beta", 0.75)))
    return n.transpose(y, inverse(order))


def _along(n: OnnxCall, op: Op, axis: int) -> Value:
    """Apply an operator that works on the last axis to another axis of the node's input."""
    order = moved(n.x.rank, axis, n.x.rank - 1)
    return n.transpose(n.emit(op, n.transpose(n.x, order)), inverse(order))


def _grouped(n: OnnxCall, x: Value, groups: int) -> Value:
    return n.reshape(x, (x.shape[0], groups, -1, math.prod(x.shape[2:])))


def _per_channel(n: OnnxCall, values: Value) -> Value:
    return n.reshape(values, (-1, *[1] * (n.x.rank - 2)))


def _normalized(n: OnnxCall, x: Value, axes: Iterable[int]) -> Value:
    axes = tuple(axes)
    centred = n.emit(ops.Sub(), x, _mean(n, x, axes))
    return _standardized(n, centred, _mean_square(n, centred, axes))


def _mean(n: OnnxCall, x: Value, axes: Iterable[int]) -> Value:
    return n.emit(ops.Mean(tuple(axes), keep_dims=True), x)


def _mean_square(n: OnnxCall, x: Value, axes: Iterable[int]) -> Value:
    return _mean(n, n.emit(ops.Mul(), x, x), axes)


def _inverse_root(n: OnnxCall, variance: Value, epsilon: float = 1e-5) -> Value:
    return n.emit(ops.Rsqrt(), n.scaled(variance, 1, n.attribute("epsilon", epsilon)))


def _standardized(n: OnnxCall, centred: Value, variance: Value) -> Value:
    return n.emit(ops.Mul(), centred, _inverse_root(n, variance))


def _affine(n: OnnxCall, x: Value, gain: Value, offset: Value | None = None) -> Value:
    x = n.emit(ops.Mul(), x, gain)
    return n.emit(ops.Add(), x, offset) if offset else x
