"""The geometry of a kernel that slides over the height and width of an NHWC tensor."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from requant.numerics.dtypes import Array

Pair = tuple[int, int]
NO_PADDING = ((0, 0), (0, 0))


@dataclass(frozen=True)
class Window:
    """Each field is (height, width). Padding is explicit: ((top, bottom), (left, right))."""

    kernel: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: tuple[Pair, Pair] = NO_PADDING

    @property
    def is_sound(self) -> bool:
        steps = (*self.kernel, *self.stride, *self.dilation)
        return min(steps) >= 1 and min(*self.padding[0], *self.padding[1]) >= 0

    @property
    def reach(self) -> Pair:
        """The rows and columns that the dilated kernel spans."""
        rows, columns = ((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))
        return rows, columns

    def same(self, size: Pair) -> Self:
        """This window with SAME padding for an input of `size`; an odd unit goes after.

        For a transposed convolution, `size` is that of the output.
        """
        amounts = []
        for length, reach, stride in zip(size, self.reach, self.stride, strict=True):
            total = max((length - 1) // stride * stride + reach - length, 0)
            amounts.append((total // 2, total - total // 2))
        return replace(self, padding=(amounts[0], amounts[1]))

    def valid(self) -> Self:
        return replace(self, padding=NO_PADDING)

    def output_size(self, size: Pair) -> Pair:
        axes = zip(size, self.padding, self.reach, self.stride, strict=True)
        rows, columns = ((n + sum(pad) - reach) // stride + 1 for n, pad, reach, stride in axes)
        return rows, columns

    def taps(self, x: Array, fill: float = 0) -> Iterator[tuple[Pair, Array]]:
        """For each kernel position, the elements of `x` under it at every output position."""
        size = self.output_size((x.shape[1], x.shape[2]))
        padded = np.pad(x, ((0, 0), *self.padding, (0, 0)), constant_values=fill)
        yield from self._views(padded, size)

    def _views(self, canvas: Array, size: Pair) -> Iterator[tuple[Pair, Array]]:
        for row, column in np.ndindex(*self.kernel):
            top, left = row * self.dilation[0], column * self.dilation[1]
            strided = canvas[:, top :: self.stride[0], left :: self.stride[1]]
            yield (row, column), strided[:, : size[0], : size[1]]

    def convolve(self, x: Array, weights: Array) -> Array:
        """Weights are [out, height, width, in / groups]."""
        groups = x.shape[3] // weights.shape[3]
        filters = weights.reshape(groups, -1, *weights.shape[1:])
        total = sum(
            tap.reshape(-1, groups, weights.shape[3]).swapaxes(0, 1) @ filters[:, :, i, j].mT
            for (i, j), tap in self.taps(x)
        )
        size = self.output_size((x.shape[1], x.shape[2]))
        return np.asarray(total).swapaxes(0, 1).reshape(len(x), *size, len(weights))

    def convolve_depthwise(self, x: Array, weights: Array) -> Array:
        """Weights are [1, height, width, in * multiplier]."""
        spread = np.repeat(x, weights.shape[3] // x.shape[3], axis=3)
        return np.asarray(sum(tap * weights[0, i, j] for (i, j), tap in self.taps(spread)))

    def convolve_transposed(self, x: Array, weights: Array, size: Pair) -> Array:
        """Weights are [out, height, width, in]. The leading padding is cut from the result."""
        (top, _), (left, _) = self.padding
        rows = max((x.shape[1] - 1) * self.stride[0] + self.reach[0], top + size[0])
        columns = max((x.shape[2] - 1) * self.stride[1] + self.reach[1], left + size[1])
        canvas = np.zeros((len(x), rows, columns, len(weights)), x.dtype)
        for (i, j), view in self._views(canvas, (x.shape[1], x.shape[2])):
            view += x @ weights[:, i, j].T
        return canvas[:, top : top + size[0], left : left + size[1]]

    def maximum(self, x: Array) -> Array:
        lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        return np.asarray(np.maximum.reduce([tap for _, tap in self.taps(x, lowest)]))

    def total(self, x: Array) -> Array:
        return np.asarray(sum(tap for _, tap in self.taps(x)))

    def counts(self, size: Pair) -> Array:
        """How many taps fall inside an input of `size`, as [1, height, width, 1]."""
        return self.total(np.ones((1, *size, 1), np.int64))

    def __str__(self) -> str:
        parts = ["{}x{}".format(*self.kernel)]
        if self.stride != (1, 1):
            parts.append("stride {}x{}".format(*self.stride))
        if self.dilation != (1, 1):
            parts.append("dilation {}x{}".format(*self.dilation))
        if self.padding != NO_PADDING:
            parts.append("padding {}+{} {}+{}".format(*self.padding[0], *self.padding[1]))
        return " ".join(parts)
