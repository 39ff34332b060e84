"""The geometry that turns a transposed convolution into plain ones.

Input pixel i reaches output pixel i * stride + k * dilation - padding through tap k. So the output
pixels of one phase of the stride all use the same taps, on input pixels that are evenly spaced.
"""

from typing import NamedTuple

from requant import prims
from requant.ir import Node
from requant.numerics.windows import Pair
from requant.ops import Span


class Phase(NamedTuple):
    """Along one axis: some output pixels, and the window that slides over the input for them."""

    span: Span
    taps: list[int]
    first: int
    """The input pixel under the first tap, for the first output pixel."""
    dilation: int
    last: int
    """The same under the last tap, for the last one."""


def phases(node: Node, axis: int) -> list[Phase]:
    op: prims.TransposeConv = node.op
    stride, dilation = op.window.stride[axis], op.window.dilation[axis]
    found = []
    for phase in range(min(stride, op.size[axis])):
        start = phase + op.window.padding[axis][0]
        backwards = reversed(range(op.window.kernel[axis]))
        taps = [k for k in backwards if (start - k * dilation) % stride == 0]
        pixels = [(start - k * dilation) // stride for k in taps] or [0]
        spacing = pixels[1] - pixels[0] if len(pixels) > 1 else 1
        last = pixels[-1] + (op.size[axis] - 1 - phase) // stride
        found.append(Phase(Span(phase, None, stride), taps, pixels[0], spacing, last))
    return found


def _halo_for(node: Node) -> tuple[Pair, Pair]:
    """How far the windows reach beyond the input."""

    def along(axis: int) -> Pair:
        each, length = phases(node, axis), node.input.shape[1 + axis]
        before = max(-phase.first for phase in each)
        return max(before, 0), max(max(phase.last for phase in each) + 1 - length, 0)

    return along(0), along(1)
