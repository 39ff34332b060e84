"""A convolution over three dimensions is one over two, whose channels hold the taps in depth.

Volumes are [batch, depth, height, width, channels]. The first axis of a window is the depth.
"""

from collections.abc import Sequence

from requant import ops
from requant.formats.importer import Call
from requant.ir import Value, expect
from requant.numerics.windows import Window


def unfolded(call: Call, x: Value, window: Window, groups: int = 1) -> Value:
    """A picture for each depth of the result. Its channels are [group, tap, channel]."""
    before = window.padding[0][0]
    starts = [tap * window.dilation[0] - before for tap in range(window.kernel[0])]
    count = window.output_size((x.shape[1], 1))[0]
    return _side_by_side(call, x, starts, window.stride[0], count, groups)


def unfolded_transposed(call: Call, x: Value, window: Window, count: int, groups: int = 1) -> Value:
    """As `unfolded`, for a transposed convolution whose result has the depth `count`."""
    (batch, depth, *picture), stride = x.shape, window.stride[0]
    if stride > 1:
        planes = call.reshape(x, (batch, depth, 1, -1))
        spaced = call.emit(ops.Pad(((0, 0), (0, 0), (0, stride - 1), (0, 0))), planes)
        x = call.reshape(spaced, (batch, depth * stride, *picture))
    before = window.padding[0][0]
    starts = [before - tap * window.dilation[0] for tap in range(window.kernel[0])]
    return _side_by_side(call, x, starts, 1, count, groups)


def _side_by_side(
    call: Call, x: Value, starts: Sequence[int], step: int, count: int, groups: int
) -> Value:
    batch, depth, height, width, channels = x.shape
    expect(count > 0, "the window is larger than the input")
    expect(groups > 0 and channels % groups == 0, "the channels do not divide into groups")
    reach = (count - 1) * step + 1
    before, after = max(-min(starts), 0), max(max(starts) + reach - depth, 0)
    x = call.reshape(x, (batch, depth, height * width * groups, channels // groups))
    if before or after:
        x = call.emit(ops.Pad(((0, 0), (before, after), (0, 0), (0, 0))), x)
    taps = [call.cut(x, 1, ops.Span(s + before, s + before + reach, step)) for s in starts]
    return call.reshape(call.emit(ops.Concat(3), *taps), (batch * count, height, width, -1))
