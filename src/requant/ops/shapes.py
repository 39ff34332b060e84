"""The attributes and shape rules that several operators and primitives share."""

from dataclasses import dataclass

import numpy as np

from requant.ir import Op, Shape, ShapeError, expect
from requant.numerics.windows import Window


@dataclass(frozen=True)
class Windowed(Op):
    """An operator that slides a window over the height and width of a picture."""

    window: Window


@dataclass(frozen=True)
class AlongAxis(Op):
    """An operator that works along one axis, counted from the front."""

    axis: int


def broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except (ValueError, RuntimeError):  # the latter past NumPy's highest rank
        raise ShapeError("the shapes do not broadcast") from None


def check_axes(x: Shape, *axes: int) -> None:
    """Axes in the IR count from the front."""
    fit = all(0 <= axis < len(x) for axis in axes) and len(set(axes)) == len(axes)
    expect(fit, f"the axes {list(axes)} do not fit rank {len(x)}")


def check_picture(x: Shape) -> None:
    expect(len(x) == 4 and min(x) >= 1, "the input must be [batch, height, width, channels]")


def with_length(x: Shape, axis: int, length: int) -> Shape:
    return (*x[:axis], length, *x[axis + 1 :])


def slide(window: Window, x: Shape) -> Shape:
    """The batch, height and width that sliding `window` over `x` gives."""
    check_picture(x)
    if not window.is_sound:
        raise ShapeError(f"the window ({window}) is impossible")
    size = window.output_size((x[1], x[2]))
    if min(size) < 1:
        raise ShapeError(f"the window ({window}) is larger than the input")
    return (x[0], *size)


def pool(window: Window, x: Shape) -> Shape:
    shape = (*slide(window, x), x[3])
    expect(window.dilation == (1, 1), "a pool cannot be dilated")
    axes = zip(window.padding, window.kernel, window.stride, x[1:3], shape[1:3], strict=True)
    for (before, _), kernel, stride, length, steps in axes:
        inside = before < kernel and (steps - 1) * stride - before < length
        expect(inside, "a window covers nothing but padding")
    return shape


def convolution(window: Window, x: Shape, weights: Shape, bias: Shape | None) -> Shape:
    size = slide(window, x)
    _check_filter(window, weights, bias, channel_axis=0)
    groups, rest = divmod(x[3], weights[3])
    expect(rest == 0 and weights[0] % groups == 0, "the channels do not divide into groups")
    return (*size, weights[0])


def depthwise_convolution(window: Window, x: Shape, weights: Shape, bias: Shape | None) -> Shape:
    size = slide(window, x)
    _check_filter(window, weights, bias, channel_axis=3)
    expect(weights[0] == 1 and weights[3] % x[3] == 0, "the weights do not fit the channels")
    return (*size, weights[3])


def transposed_convolution(
    window: Window, size: Shape, x: Shape, weights: Shape, bias: Shape | None
) -> Shape:
    check_picture(x)
    expect(window.is_sound and min(size) >= 1, "the window or the output size is impossible")
    _check_filter(window, weights, bias, channel_axis=0)
    expect(weights[3] == x[3], "the weights do not fit the channels")
    return (x[0], *size, weights[0])


def matrix_product(a: Shape, b: Shape) -> Shape:
    expect(len(a) >= 2 and len(b) >= 2 and a[-1] == b[-2], "the matrices do not fit each other")
    return (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])


def check_bias(bias: Shape | None, channels: int) -> None:
    expect(bias in (None, (channels,)), f"the bias must have {channels} values, one per channel")


def _check_filter(window: Window, weights: Shape, bias: Shape | None, channel_axis: int) -> None:
    if len(weights) != 4 or min(weights) < 1 or weights[1:3] != window.kernel:
        raise ShapeError(f"the weights do not fit the window ({window})")
    check_bias(bias, weights[channel_axis])
