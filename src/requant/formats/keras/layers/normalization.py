"""Layers that shift and scale, by stored statistics or by those of each sample."""

import numpy as np

from requant import ops
from requant.formats.importer import DeclinedError, require
from requant.formats.keras.call import KerasCall, reads
from requant.ir import Array, Shape, Value

_LEAST_DEVIATION = 1e-7


def _spread(x: Shape, axes: tuple[int, ...]) -> Shape:
    """The shape in which values along `axes` broadcast against `x`."""
    return tuple(x[axis] if axis in axes else 1 for axis in range(min(axes, default=0), len(x)))


def _parameter(call: KerasCall, index: int, axes: tuple[int, ...]) -> Array:
    array = call.weight(index, tuple(call.x.shape[axis] for axis in axes))
    return array.astype(float).reshape(_spread(call.x.shape, axes))


def _gamma_and_beta(call: KerasCall, axes: tuple[int, ...]) -> tuple[Array, Array, int]:
    """With the number of weights that they take up."""
    scales, centres = (call.settings.flag(key, default=True) for key in ("scale", "center"))
    gamma = _parameter(call, 0, axes) if scales else np.ones(())
    beta = _parameter(call, int(scales), axes) if centres else np.zeros(())
    return gamma, beta, scales + centres


def _over_root(call: KerasCall, x: Value, axes: tuple[int, ...]) -> Value:
    """`x` over the root of its mean square."""
    power = call.emit(ops.Mean(axes, keep_dims=True), call.emit(ops.Square(), x))
    power = call.affine(power, 1, call.settings.real("epsilon"))
    return call.emit(ops.Mul(), x, call.emit(ops.Rsqrt(), power))


def _standardized(call: KerasCall, x: Value, axes: tuple[int, ...]) -> Value:
    mean = call.emit(ops.Mean(axes, keep_dims=True), x)
    return _over_root(call, call.emit(ops.Sub(), x, mean), axes)


@reads("BatchNormalization", "SyncBatchNormalization")
def _batch_normalization(call: KerasCall) -> Value:
    if call.settings.flag("training") and call.settings.flag("trainable"):
        raise DeclinedError("it is called with training=True")
    axes = call.axes(call.x.rank)
    gamma, beta, taken = _gamma_and_beta(call, axes)
    mean, variance = _parameter(call, taken, axes), _parameter(call, taken + 1, axes)
    gain = gamma / np.sqrt(variance + call.settings.real("epsilon"))
    return call.affine(call.real_x, gain, beta - mean * gain)


@reads("LayerNormalization")
def _layer_normalization(call: KerasCall) -> Value:
    if call.settings.flag("rms_scaling"):
        raise DeclinedError("its rms_scaling differs between versions; use RMSNormalization")
    axes = call.axes(call.x.rank)
    gamma, beta, _ = _gamma_and_beta(call, axes)
    return call.affine(_standardized(call, call.real_x, axes), gamma, beta)


@reads("RMSNormalization")
def _rms_normalization(call: KerasCall) -> Value:
    axes = call.axes(call.x.rank)
    return call.affine(_over_root(call, call.real_x, axes), _parameter(call, 0, axes))


@reads("GroupNormalization")
def _group_normalization(call: KerasCall) -> Value:
    x, groups = call.real_x, call.settings.integer("groups")
    if call.axis(x.rank) != x.rank - 1:
        raise DeclinedError("its channels must come last")
    groups = x.shape[-1] if groups == -1 else groups
    require(groups > 0 and x.shape[-1] % groups == 0, "the channels do not divide into groups")
    grouped = call.reshape(x, (x.shape[0], -1, groups, x.shape[-1] // groups))
    gamma, beta, _ = _gamma_and_beta(call, (x.rank - 1,))
    return call.affine(call.reshape(_standardized(call, grouped, (1, 3)), x.shape), gamma, beta)


@reads("UnitNormalization", "tf.l2_normalize")
def _unit_normalization(call: KerasCall) -> Value:
    x = call.real_x
    axes = call.axes(x.rank) if call.settings.has("axis") else range(x.rank)
    return call.along(ops.L2Normalize(), x, axes)


@reads("Normalization")
def _normalization(call: KerasCall) -> Value:
    x, settings = call.real_x, call.settings
    axes = call.axes(x.rank) if settings.has("axis") else ()

    def statistic(index: int, key: str) -> Array:
        if not settings.has(key):
            return _parameter(call, index, axes)
        given = np.broadcast_to(np.array(settings.get(key), float), [x.shape[i] for i in axes])
        return given.reshape(_spread(x.shape, axes))

    mean = statistic(0, "mean")
    deviation = np.maximum(np.sqrt(statistic(1, "variance")), _LEAST_DEVIATION)
    if settings.flag("invert"):
        return call.affine(x, deviation, mean)
    return call.affine(call.affine(x, 1, -mean), 1 / deviation)


@reads("Rescaling")
def _rescaling(call: KerasCall) -> Value:
    scale, offset = (call.as_value(call.settings.get(key)).array for key in ("scale", "offset"))
    return call.affine(call.real_x, scale, offset)
