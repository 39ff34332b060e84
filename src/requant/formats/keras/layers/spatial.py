"""Layers that slide over one or two axes. A sequence is a picture of one row."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps

import numpy as np

from requant import ops
from requant.formats.importer import DeclinedError, require
from requant.formats.keras.call import KerasCall, reads
from requant.formats.keras.layers.activations import activated
from requant.ir import Array, Value
from requant.numerics.windows import Pair, Window
from requant.passes.layout import TO_NCHW, TO_NHWC

_RESIZES = {"nearest": ops.ResizeNearest, "bilinear": ops.ResizeBilinear}


def _both(*stems: str) -> list[str]:
    return [stem.format(rank) for stem in stems for rank in ("1D", "2D")]


def _rank(call: KerasCall) -> int:
    return 1 if "1D" in call.kind else 2


def _is_channels_first(call: KerasCall) -> bool:
    return call.settings.get("data_format") == "channels_first"


def _on_pictures(compute: Callable[[KerasCall, Value], Value]) -> Callable[[KerasCall], Value]:
    """`compute` takes and gives NHWC, whatever the layer's rank and layout."""

    @wraps(compute)
    def read(call: KerasCall) -> Value:
        x, is_row, is_first = call.real_x, _rank(call) == 1, _is_channels_first(call)
        require(x.rank == _rank(call) + 2, f"its input cannot have {x.rank} axes")
        if is_first:
            x = call.transpose(x, (0, 2, 1) if is_row else TO_NHWC)
        y = compute(call, call.reshape(x, (x.shape[0], 1, *x.shape[1:])) if is_row else x)
        if is_row:
            y = call.reshape(y, (y.shape[0], *y.shape[2:]))
        if is_first:
            y = call.transpose(y, (0, 2, 1) if is_row else TO_NCHW)
        return activated(call, y)

    return read


def _pair(call: KerasCall, *keys: str, default: int | None = None, row: int = 1) -> Pair:
    *_, height, width = row, *call.settings.integers(*keys, count=_rank(call), default=default)
    return height, width


def _unpadded(call: KerasCall) -> Window:
    window = Window(
        _pair(call, "kernel_size", "pool_size"),
        _pair(call, "strides", "pool_size", default=1),
        _pair(call, "dilation_rate", default=1),
    )
    require(window.is_sound, f"its window ({window}) is impossible")
    return window


def _window(call: KerasCall, x: Value) -> Window:
    window = _unpadded(call)
    match call.settings.text("padding").lower():
        case "valid":
            return window
        case "same":
            return window.same((x.shape[1], x.shape[2]))
        case "causal":
            return replace(window, padding=((0, 0), (window.reach[1] - 1, 0)))
    raise DeclinedError("its padding is neither valid, same nor causal")


def _filter(call: KerasCall, index: int, size: Pair, inner: Pair) -> Array:
    """As [height, width, in, out]."""
    array = call.weight(index, (*size[-_rank(call) :], *inner))
    return array.reshape(*size, *array.shape[-2:])


def _convolved(call: KerasCall, x: Value, window: Window, index: int) -> Value:
    channels, groups = call.settings.integer("filters"), call.settings.integer("groups", default=1)
    kernel = call.kernel(_filter(call, index, window.kernel, (x.shape[3] // groups, channels)))
    kernel = call.transpose(kernel, (3, 0, 1, 2))
    return call.emit(ops.Conv2D(window), x, kernel, *call.bias(index + 1, channels))


def _depthwise(call: KerasCall, x: Value, *, has_bias: bool) -> Value:
    window = _window(call, x)
    kernel = _filter(call, 0, window.kernel, (x.shape[3], -1)).reshape(1, *window.kernel, -1)
    bias = call.bias(1, kernel.shape[3]) if has_bias else []
    return call.emit(ops.DepthwiseConv2D(window), x, call.kernel(kernel), *bias)


@reads(*_both("Conv{}"))
@_on_pictures
def _convolution(call: KerasCall, x: Value) -> Value:
    return _convolved(call, x, _window(call, x), 0)


@reads(*_both("DepthwiseConv{}"))
@_on_pictures
def _depthwise_convolution(call: KerasCall, x: Value) -> Value:
    return _depthwise(call, x, has_bias=True)


@reads(*_both("SeparableConv{}"))
@_on_pictures
def _separable_convolution(call: KerasCall, x: Value) -> Value:
    return _convolved(call, _depthwise(call, x, has_bias=False), Window((1, 1)), 1)


@reads(*_both("Conv{}Transpose"))
@_on_pictures
def _transposed_convolution(call: KerasCall, x: Value) -> Value:
    window, channels = _unpadded(call), call.settings.integer("filters")
    is_same = call.settings.text("padding").lower() == "same"
    reach, stride = np.array(window.reach), np.array(window.stride)
    if call.settings.has("output_padding"):
        last = (reach % 2 if is_same else reach) + _pair(call, "output_padding", row=0)
    else:
        last = stride if is_same else np.maximum(reach, stride)
    height, width = ((np.array(x.shape[1:3]) - 1) * stride + last).tolist()
    op = ops.TransposeConv2D(window.same((height, width)) if is_same else window, (height, width))
    kernel = call.kernel(_filter(call, 0, window.kernel, (channels, x.shape[3])))
    return call.emit(op, x, call.transpose(kernel, (2, 0, 1, 3)), *call.bias(1, channels))


@reads(*_both("MaxPooling{}", "AveragePooling{}"))
@_on_pictures
def _pool(call: KerasCall, x: Value) -> Value:
    op = ops.MaxPool if call.kind.startswith("Max") else ops.AveragePool
    return call.emit(op(_window(call, x)), x)


@reads(*_both("GlobalMaxPooling{}", "GlobalAveragePooling{}"))
def _global_pool(call: KerasCall) -> Value:
    op, first = ops.ReduceMax if "Max" in call.kind else ops.Mean, 1 + _is_channels_first(call)
    axes = tuple(range(first, first + _rank(call)))
    return call.emit(op(axes, call.settings.flag("keepdims")), call.real_x)


def _margins(call: KerasCall, key: str) -> tuple[Pair, Pair]:
    amounts = np.array(call.settings.get(key))
    require(amounts.dtype.kind == "i" and amounts.min() >= 0, f"its {key} is impossible")
    pairs = [(int(a), int(b)) for a, b in np.broadcast_to(amounts, (_rank(call), 2))]
    *_, rows, columns = (0, 0), *pairs
    return rows, columns


@reads(*_both("ZeroPadding{}"))
@_on_pictures
def _zero_padding(call: KerasCall, x: Value) -> Value:
    return call.emit(ops.Pad(((0, 0), *_margins(call, "padding"), (0, 0))), x)


@reads(*_both("Cropping{}"))
@_on_pictures
def _cropping(call: KerasCall, x: Value) -> Value:
    spans = (ops.Span(before, -after or None) for before, after in _margins(call, "cropping"))
    return call.emit(ops.Slice((ops.Span(), *spans, ops.Span())), x)


def _resized(call: KerasCall, x: Value, size: Pair, method: str) -> Value:
    if method not in _RESIZES:
        raise DeclinedError(f"its interpolation is {method}, not nearest or bilinear")
    for key in (
        "antialias",
        "crop_to_aspect_ratio",
        "pad_to_aspect_ratio",
        "preserve_aspect_ratio",
    ):
        if call.settings.flag(key):
            raise DeclinedError(f"its {key} is not supported")
    return x if x.shape[1:3] == size else call.emit(_RESIZES[method](size, half_pixel=True), x)


@reads(*_both("UpSampling{}"))
@_on_pictures
def _upsampling(call: KerasCall, x: Value) -> Value:
    rows, columns = _pair(call, "size")
    method = call.settings.text("interpolation", default="nearest")
    return _resized(call, x, (x.shape[1] * rows, x.shape[2] * columns), method)


@reads("Resizing", "tf.image.resize", "ops.Resize")
@_on_pictures
def _resizing(call: KerasCall, x: Value) -> Value:
    settings = call.settings
    if settings.has("size"):
        size = _pair(call, "size")
    else:
        size = settings.integer("height"), settings.integer("width")
    return _resized(call, x, size, settings.text("interpolation", "method", default="bilinear"))
