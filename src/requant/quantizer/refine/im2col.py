"""Every weighted layer as matrix products: for each group of channels, patches times filters."""

from dataclasses import dataclass

import numpy as np

from requant import ops
from requant.ir import Array, Node


@dataclass(frozen=True)
class Im2Col:
    """A layer's filters as [groups, channels in a group, depth], its input as rows of `depth`.

    A filter runs over the kernel's taps, and within a tap over the group's input channels.
    """

    node: Node[ops.Weighted]

    @property
    def groups(self) -> int:
        x, weights = self.node.inputs[:2]
        if isinstance(self.node.op, ops.DepthwiseConv2D):
            return x.shape[3]
        return x.shape[3] // weights.shape[3] if isinstance(self.node.op, ops.Conv2D) else 1

    @property
    def channels(self) -> int:
        return self.node.output.shape[-1]

    @property
    def depth(self) -> int:
        return self.node.inputs[1].type.size // self.channels

    @property
    def positions(self) -> int:
        """How many patches one run of the graph holds."""
        return self.node.output.type.size // self.channels

    def filters(self, weights: Array) -> Array:
        by_channel = np.moveaxis(weights, self.node.op.channel_axis, 0)
        return by_channel.reshape(self.groups, -1, self.depth)

    def weights(self, filters: Array) -> Array:
        """The inverse of `filters`."""
        axis = self.node.op.channel_axis
        shape = list(self.node.inputs[1].shape)
        by_channel = filters.reshape(shape.pop(axis), *shape)
        return np.ascontiguousarray(np.moveaxis(by_channel, 0, axis))

    def columns(self, per_input_channel: Array) -> Array:
        """Figures for the input's channels as [groups, 1, depth], to meet the filters."""
        grouped = per_input_channel.reshape(self.groups, 1, -1)
        return np.tile(grouped, self.depth // grouped.shape[2])

    def patches(self, x: Array, picks: Array, fill: int = 0) -> Array:
        """The rows numbered `picks` of the samples `x`, as [groups, picks, depth]."""
        op = self.node.op
        if not isinstance(op, ops.Convolution):
            return np.asarray(x.reshape(-1, self.depth)[picks][None])
        *_, height, width, channels = x.shape
        _, out_height, out_width, _ = self.node.output.shape
        picture, position = np.divmod(picks, out_height * out_width)
        rows, row_inside = _sources(op, position // out_width, 0, height)
        columns, column_inside = _sources(op, position % out_width, 1, width)
        pixels = (picture[:, None, None] * height + rows[:, :, None]) * width + columns[:, None]
        taps = x.reshape(-1, channels).take(pixels, axis=0)
        taps[~(row_inside[:, :, None] & column_inside[:, None])] = fill
        grouped = taps.reshape(len(picks), -1, self.groups, channels // self.groups)
        by_group = np.ascontiguousarray(grouped.transpose(2, 0, 1, 3))
        return by_group.reshape(-1, len(picks), self.depth)


def _sources(op: ops.Convolution, outputs: Array, axis: int, length: int) -> tuple[Array, Array]:
    """Along one axis, the pixel that each tap of each output reads, and whether it exists."""
    window = op.window
    stride, before = window.stride[axis], window.padding[axis][0]
    offsets = np.arange(window.kernel[axis]) * window.dilation[axis] - before
    if isinstance(op, ops.TransposeConv2D):
        sources, between = np.divmod(outputs[:, None] - offsets, stride)
        sources[between != 0] = -1
    else:
        sources = outputs[:, None] * stride + offsets
    return sources.clip(0, length - 1), (sources >= 0) & (sources < length)
