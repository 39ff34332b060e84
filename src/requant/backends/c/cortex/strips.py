"""A strip is the input of a stripe of results: its rows side by side, with the padding in place.

Every window then lies at fixed offsets, so no routine knows of borders or of line buffers. The
padding holds the zero point, whose share of each sum is taken from the bias.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from requant import prims
from requant.backends.c.elementwise import finish
from requant.backends.c.function import CFunction, Position
from requant.backends.c.source import AffineIndex, c_type
from requant.ir import Array, DType, Node, is_a
from requant.numerics.windows import NO_PADDING, Window
from requant.plan.arena import round_up
from requant.plan.cascades import Needs, height
from requant.plan.fusion import Group

_MOST_TAPS = 256  # the code for each is written out
_CYCLES_PER_ROW = 25


def tunable_convolution(group: Group) -> Node[prims.WindowProduct] | None:
    """The anchor, if the tuned kernels take it."""
    node = group.anchor
    if not is_a(node, prims.Conv, prims.DepthwiseConv):
        return None
    op, (x, weights, _) = node.op, node.inputs
    is_signed = x.dtype in (DType.INT8, DType.INT16) and weights.dtype is DType.INT8
    is_padded_by_bytes = -128 <= op.x_zero < 128 if x.dtype is DType.INT8 else not op.x_zero
    is_ungrouped = weights.shape[3] == x.shape[3]
    is_small = isinstance(op, prims.Conv) and op.window.dilation[1] == 1
    is_small |= math.prod(op.window.kernel) <= _MOST_TAPS
    is_computed = not x.is_constant and x.type.size > 0
    suits = is_signed and is_padded_by_bytes and is_ungrouped and is_small and is_computed
    return node if suits and not op.weight_zero and sums_fit(node, 32) else None


def sums_fit(node: Node[prims.WindowProduct], bits: int) -> bool:
    """The sums of the bare codes, without the bias."""
    filters, _ = filters_and_bias(node)
    return int(np.abs(filters).sum(1).max()) << node.input.dtype.bits < 1 << bits


def finish_sum(f: CFunction, node: Node[prims.WindowProduct], at: Position, address: str) -> None:
    """Take one such sum through the bias and the epilogue, in portable code."""
    dtype = node.output.dtype
    bias = f.per_channel("bias", filters_and_bias(node)[1].astype(dtype.numpy), at[-1])
    total = f"({c_type(dtype.numpy)})((uint64_t)load_int32({address}) + (uint64_t){bias})"
    finish(f, at, {node.output: f.let(f.register_of(node.output), total)})


def filters_and_bias(node: Node[prims.WindowProduct]) -> tuple[Array, Array]:
    """In int64: a row of weights for each channel, and the bias for sums of the bare codes."""
    weights, bias = (each.array.astype(np.int64) for each in node.inputs[1:])
    is_depthwise = isinstance(node.op, prims.DepthwiseConv)
    filters = weights.reshape(-1, len(bias)).T if is_depthwise else weights.reshape(len(bias), -1)
    return filters, bias - node.op.x_zero * filters.sum(1)


def padded(array: Array, *multiples: int) -> Array:
    """With zeros at the end of its first axes, up to a multiple for each."""
    amounts = [(0, -length % each) for length, each in zip(array.shape, multiples, strict=False)]
    return np.pad(array, amounts + [(0, 0)] * (array.ndim - len(amounts)))


def stripe_within(group: Group, wanted: int) -> int:
    """A stripe's pixels are numbered as one long row, which only the result is sure to be."""
    assert is_a(group.anchor, prims.WindowProduct)
    varies = any(math.prod(x.shape[:-1]) > 1 for x in group.epilogue_operands)
    return 1 if varies or group.anchor.op.window.dilation[0] > 1 else min(wanted, height(group))


class Run(NamedTuple):
    """Bytes of a window that are adjacent in the strip."""

    offset: int
    length: int


class Stripe(NamedTuple):
    """Within the loop over stripes, where the C variable `strip` points to the strip."""

    n: AffineIndex
    y: AffineIndex
    rows: AffineIndex
    width: int

    def position(self, pixel: AffineIndex, channel: AffineIndex) -> Position:
        """Of a result, with the stripe's pixels numbered as one long row."""
        if self.width == 1:
            return [self.n, self.y + pixel, AffineIndex(), channel]
        return [self.n, self.y, pixel, channel]


@dataclass(frozen=True)
class Strip:
    node: Node[prims.WindowProduct]
    stripe: int = 1
    overrun: int = 0
    """How many bytes past its end may be read, to no effect."""

    @property
    def window(self) -> Window:
        return self.node.op.window

    @property
    def itemsize(self) -> int:
        return self.node.input.dtype.numpy.itemsize

    @property
    def depth(self) -> int:
        """The bytes of a pixel."""
        return self.node.input.shape[3] * self.itemsize

    @property
    def width(self) -> int:
        """Of the result."""
        return self.node.output.shape[2]

    @property
    def pitch(self) -> int:
        """The bytes from one of its rows to the next."""
        return (self.node.input.shape[2] + sum(self.window.padding[1])) * self.depth

    @property
    def step(self) -> int:
        """The bytes from one window to the next in a row."""
        return self.window.stride[1] * self.depth

    @property
    def taps(self) -> list[int]:
        across = self.window.dilation[1] * self.depth
        return [y * self.pitch + x * across for y, x in np.ndindex(*self.window.kernel)]

    @property
    def runs(self) -> list[Run]:
        joined = self.window.kernel[1] if self.window.dilation[1] == 1 else 1
        return [Run(offset, joined * self.depth) for offset in self.taps[::joined]]

    @property
    def rows(self) -> int:
        return (self.stripe - 1) * self.window.stride[0] + self.window.kernel[0]

    @property
    def nbytes(self) -> int:
        """Of scratch, at its start. One row with no padding is read where it lies."""
        is_in_place = self.rows == 1 and self.window.padding == NO_PADDING and not self.overrun
        return 0 if is_in_place else round_up(self.rows * self.pitch + self.overrun, 8)

    @property
    def pixel_counts(self) -> list[int]:
        """Of each stripe of the layer."""
        batch, rows, width, _ = self.node.output.shape
        return batch * [min(self.stripe, rows - y) * width for y in range(0, rows, self.stripe)]

    def needs(self, other_scratch: int) -> Needs:
        is_whole_step = self.node.output.shape[0] == 1
        return Needs(self.nbytes + other_scratch, self.stripe, is_whole_step and self.nbytes > 0)

    def cycles(self, per_byte: float) -> int:
        per_row = _CYCLES_PER_ROW + per_byte * self.pitch
        return round(len(self.pixel_counts) * self.rows * per_row) if self.nbytes else 0

    def corner(self, pixel: AffineIndex) -> str:
        """A pointer to the window of one of the stripe's pixels."""
        if self.stripe == 1:
            return f"&strip[{pixel * self.step}]"
        down = self.window.stride[0] * self.pitch
        return f"&strip[{pixel // self.width * down + pixel % self.width * self.step}]"

    @contextmanager
    def stripes(self, f: CFunction) -> Iterator[Stripe]:
        batch, total, _, _ = self.node.output.shape
        first, end = ("first", "end") if f.has_rows else (0, total)
        if self.nbytes:
            f.line(f"int8_t *const strip = (int8_t *){f.scratch};")
            self._pad_sides(f)
        with f.loop("n", batch) as n, f.loop("y", end, first, self.stripe) as y:
            rows = AffineIndex((), self.stripe)
            if total % self.stripe:
                rows = f.index("rows", f"least({self.stripe}, {end} - {y})")
            if self.nbytes:
                self._copy_rows(f, n, y)
            else:
                f.line(f"const int8_t *const strip = {self._row(f, n, y * self.window.stride[0])};")
            yield Stripe(n, y, rows, self.width)

    def _row(self, f: CFunction, n: AffineIndex, y: AffineIndex) -> str:
        cast = "" if self.itemsize == 1 else "(const int8_t *)"
        return cast + f.address(self.node.input, [n, y, AffineIndex(), AffineIndex()])

    def _pad_sides(self, f: CFunction) -> None:
        left, right = (columns * self.depth for columns in self.window.padding[1])
        if left or right:
            with f.loop("row", self.rows) as row:
                for start, length in ((0, left), (self.pitch - right, right)):
                    if length:
                        place = f"&strip[{row * self.pitch + start}]"
                        f.line(f"fill({place}, {self.node.op.x_zero}, {length});")

    def _copy_rows(self, f: CFunction, n: AffineIndex, y: AffineIndex) -> None:
        x, window = self.node.input, self.window
        (top, _), (left, _) = window.padding
        with f.loop("row", self.rows) as row:
            source = f.index("iy", y * window.stride[0] + row * window.dilation[0] - top)
            to, length = f"&strip[{row * self.pitch + left * self.depth}]", x.shape[2] * self.depth
            with f.nested(f"if ({source} >= 0 && {source} < {x.shape[1]})"):
                f.line(f"copy({to}, {self._row(f, n, source)}, {length});")
            with f.nested("else"):
                f.line(f"fill({to}, {self.node.op.x_zero}, {length});")
