"""Layers and functions that only move values, or that do nothing once training is over."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from requant import ops
from requant.formats import indexing
from requant.formats.importer import DeclinedError, from_front, require
from requant.formats.keras.call import KerasCall, reads
from requant.formats.keras.layers.arithmetic import promoted
from requant.formats.keras.settings import as_list
from requant.ir import DType, Value
from requant.support.limits import MAX_NODES

_ONLY_IN_TRAINING = (
    *("ActivityRegularization", "AlphaDropout", "Dropout", "GaussianDropout", "GaussianNoise"),
    *("SpatialDropout1D", "SpatialDropout2D", "RandomBrightness", "RandomContrast", "RandomFlip"),
    *("RandomRotation", "RandomTranslation", "RandomZoom"),
)


def _integers(given: object) -> tuple[int, ...]:
    """Some may have been computed from shapes."""
    if isinstance(given, list):
        return tuple(number for each in given for number in _integers(each))
    if isinstance(given, Value) and not given.is_constant:
        raise DeclinedError("its shape or bounds depend on the data")
    array = given.array if isinstance(given, Value) else np.asarray(given)
    require(array.dtype.kind == "i", "its shape or bounds must be whole numbers")
    return tuple(array.ravel().tolist())


def _setting(call: KerasCall, *names: str) -> tuple[int, ...]:
    return _integers(call.argument(1, *names))


@reads("Identity", "tf.identity", "tf.stop_gradient", "ops.StopGradient", "ops.ConvertToTensor")
def _identity(call: KerasCall) -> Value:
    return call.x


@reads(*_ONLY_IN_TRAINING, "Functional", "Model", "Sequential")
def _passing(call: KerasCall) -> Sequence[Value]:
    """The node of an inner model only hands on the results of its layers."""
    if call.settings.flag("training"):
        raise DeclinedError("it is called with training=True")
    return list(map(call.as_value, call.arguments))


@reads("FoldTime")
def _fold_time(call: KerasCall) -> Value:
    """The start of a TimeDistributed, where each step becomes a sample."""
    return call.reshape(call.x, (-1, *call.x.shape[2:]))


@reads("TimeDistributed")
def _unfold_time(call: KerasCall) -> Value:
    return call.reshape(call.x, (*call.tensor(1).shape[:2], *call.x.shape[1:]))


@reads("Flatten")
def _flatten(call: KerasCall) -> Value:
    x = call.x
    if call.settings.get("data_format") == "channels_first" and x.rank > 2:
        x = call.transpose(x, (0, *range(2, x.rank), 1))
    return call.reshape(x, (x.shape[0], -1))


@reads("Reshape")
def _reshape_samples(call: KerasCall) -> Value:
    return call.reshape(call.x, (call.x.shape[0], *call.settings.integers("target_shape")))


@reads("tf.reshape", "ops.Reshape")
def _reshape(call: KerasCall) -> Value:
    return call.reshape(call.x, _setting(call, "shape", "newshape"))


@reads("tf.shape")
def _shape(call: KerasCall) -> Value:
    return call.b.constant(call.x.shape, DType.INT32)


@reads("tf.squeeze", "ops.Squeeze")
def _squeeze(call: KerasCall) -> Value:
    return call.emit(indexing.squeeze(call.x.shape, _integers(call.settings.items("axis"))), call.x)


@reads("tf.expand_dims", "ops.ExpandDims")
def _expand_dims(call: KerasCall) -> Value:
    x = call.x
    for axis in call.axes(x.rank + len(call.settings.items("axis"))):
        x = call.emit(indexing.expand_dims(x.shape, axis), x)
    return x


@reads("Permute")
def _permute(call: KerasCall) -> Value:
    return call.transpose(call.x, (0, *call.settings.integers("dims")))


@reads("tf.transpose", "ops.Transpose")
def _transpose(call: KerasCall) -> Value:
    rank = call.x.rank
    order = _integers(call.settings.items("perm", "axes")) or range(rank)[::-1]
    return call.transpose(call.x, (from_front(axis, rank) for axis in order))


@reads("RepeatVector")
def _repeat_vector(call: KerasCall) -> Value:
    row = call.emit(indexing.expand_dims(call.x.shape, 1), call.x)
    return call.emit(ops.Tile((1, call.settings.integer("n"), 1)), row)


@reads("tf.tile", "ops.Tile")
def _tile(call: KerasCall) -> Value:
    repeats = _setting(call, "multiples", "repeats")
    return call.emit(ops.Tile((1,) * (call.x.rank - len(repeats)) + repeats), call.x)


@reads("Concatenate", "tf.concat", "ops.Concatenate")
def _concatenate(call: KerasCall) -> Value:
    parts = promoted(call, call.tensors(0))
    return call.emit(ops.Concat(call.axis(parts[0].rank)), *parts)


@reads("tf.stack", "ops.Stack")
def _stack(call: KerasCall) -> Value:
    parts = promoted(call, call.tensors(0))
    axis = call.axis(parts[0].rank + 1, default=0)
    rows = (call.emit(indexing.expand_dims(x.shape, axis), x) for x in parts)
    return call.emit(ops.Concat(axis), *rows)


@reads("tf.split", "ops.Split")
def _split(call: KerasCall) -> Sequence[Value]:
    """TensorFlow lists the parts' lengths, and Keras the places of the cuts."""
    x, axis = call.x, call.axis(call.x.rank, default=0)
    given = call.settings.get("num_or_size_splits", "indices_or_sections")
    lengths = _integers(given)
    if isinstance(given, int):
        require(0 < given <= min(x.shape[axis], MAX_NODES), f"it cannot make {given} parts")
        lengths = (x.shape[axis] // given,) * given
    elif call.kind == "ops.Split":
        lengths = tuple(b - a for a, b in pairwise((0, *lengths, x.shape[axis])))
    return call.b.fold(indexing.split(x.shape, axis, lengths), x)


@reads("tf.getitem", "ops.GetItem")
def _get_item(call: KerasCall) -> Value:
    def bound(given: object) -> int | None:
        return None if given is None else _integers(given)[0]

    x, keys = call.x, as_list(call.argument(1, "slice_spec", "key"))
    if any(isinstance(key, list) or (isinstance(key, Value) and key.rank) for key in keys):
        raise DeclinedError("it is indexed by an array")
    at = keys.index(...) if ... in keys else len(keys)
    named = sum(key not in (None, ...) for key in keys)
    keys = [*keys[:at], *[slice(None)] * (x.rank - named), *keys[at + 1 :]]
    spans, shape = list[ops.Span](), list[int]()
    for key in keys:
        if key is None:
            shape.append(1)
        elif isinstance(key, slice):
            span = ops.Span(bound(key.start), bound(key.stop), bound(key.step) or 1)
            shape.append(len(span.indices(x.shape[len(spans)])))
            spans.append(span)
        else:
            index = _integers(key)[0]
            spans.append(ops.Span(index, index + 1 or None))
    return call.reshape(call.emit(ops.Slice(tuple(spans)), x), shape)


@reads("tf.pad", "ops.Pad")
def _pad(call: KerasCall) -> Value:
    x, flat = call.x, _setting(call, "paddings", "pad_width")
    amounts = tuple(zip(flat[0::2], flat[1::2], strict=True))
    mode = call.settings.text("mode", default="constant").lower()
    if mode in ("reflect", "symmetric"):
        return call.emit(ops.MirrorPad(amounts, mode == "symmetric"), x)
    if mode != "constant":
        raise DeclinedError(f"the mode {mode} is not supported")
    fill = call.argument(2, "constant_values")
    return call.emit(
        ops.Pad(amounts), x, *([call.cast(call.as_value(fill), x.dtype)] if fill else [])
    )


@reads("tf.depth_to_space", "ops.DepthToSpace", "tf.space_to_depth", "ops.SpaceToDepth")
def _depth_shuffle(call: KerasCall) -> Value:
    if call.settings.get("data_format") not in (None, "NHWC", "channels_last"):
        raise DeclinedError("its channels must come last")
    op = ops.DepthToSpace if call.kind.lower().endswith("space") else ops.SpaceToDepth
    return call.emit(op(call.settings.integer("block_size")), call.x)
