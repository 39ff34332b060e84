"""What convolutions and pools share: their windows, and the way from NCHW to NHWC and back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from requant.formats.onnx.call import Call
from requant.formats.onnx.tensors import Declined
from requant.ir import Shape, Value, expect
from requant.numerics.windows import Pair, Window
from requant.passes.layout import TO_NCHW, TO_NHWC
from requant.support.limits import MAX_TENSOR_ELEMENTS

Item = TypeVar("Item")


def as_picture(n: Call, x: Value) -> Value:
    """[batch, channels, *space] as NHWC. A sequence becomes a picture of one row."""
    expect(x.rank > 2, "its input needs a batch, channels and a length")
    if x.rank > 4:
        raise Declined("only one or two spatial dimensions are supported")
    if x.rank == 4:
        return n.transpose(x, TO_NHWC)
    batch, channels, length = x.shape
    return n.reshape(n.transpose(x, (0, 2, 1)), (batch, 1, length, channels))


def from_picture(n: Call, y: Value) -> Value:
    """The NHWC `y` in the form of the node's own input."""
    if n.x.rank == 4:
        return n.transpose(y, TO_NCHW)
    batch, _, length, channels = y.shape
    return n.transpose(n.reshape(y, (batch, length, channels)), (0, 2, 1))


def pair(values: Sequence[Item], filler: Item) -> tuple[Item, Item]:
    """An entry for the height and one for the width, from an entry for each spatial axis."""
    expect(1 <= len(values) <= 2, "it needs an entry for each spatial axis")
    return (filler, values[0]) if len(values) == 1 else (values[0], values[1])


def spatial(n: Call, name: str, default: int) -> Pair:
    count = n.x.rank - 2
    values = n.attribute(name) or [default] * count
    expect(len(values) == count, f"its {name} need {count} entries")
    return pair(values, default)


def auto_pad(n: Call) -> str:
    return n.choice("auto_pad", "", ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")) or "NOTSET"


def explicit_window(n: Call, kernel: Shape) -> Window:
    count = n.x.rank - 2
    pads = (auto_pad(n) == "NOTSET" and n.attribute("pads")) or [0] * (2 * count)
    expect(len(pads) == 2 * count and len(kernel) == count, "its window does not fit its input")
    padding = pair(list(zip(pads[:count], pads[count:], strict=True)), (0, 0))
    window = Window(pair(kernel, 1), spatial(n, "strides", 1), spatial(n, "dilations", 1), padding)
    is_modest = max(*window.stride, *window.reach, *map(max, padding)) <= MAX_TENSOR_ELEMENTS
    expect(window.is_sound and is_modest, f"the window ({window}) is impossible")
    return window


def sliding_window(n: Call, kernel: Shape) -> Window:
    window, mode = explicit_window(n, kernel), auto_pad(n)
    if mode.startswith("SAME"):
        window = window.same(pair(n.x.shape[2:], 1))
    if mode == "SAME_LOWER":
        (top, bottom), (left, right) = window.padding
        window = replace(window, padding=((bottom, top), (right, left)))
    return window
