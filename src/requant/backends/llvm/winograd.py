"""Winograd's 3x3 convolution in integers: when it pays and is exact, and its kernels.

A patch of m x m results is A^T [(G g G^T) * (B^T d B)] A, for a filter g and the m+2 square of data
d under the patch. That is (m + 2)^2 products for each pair of channels in place of 9 m^2.

G holds fractions, so it is scaled to integers, and the results come out `scale` times too large.
They are known modulo 2^32, which suffices: an odd factor of the scale has an inverse there, and the
power of two is shifted out, once the weights have proved that the sums leave room for it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from requant import prims
from requant.backends.llvm.buffers import BufferView, Layout
from requant.backends.llvm.dot import Factors, Im2col, centred_weights, im2col_dot, largest_sum
from requant.backends.llvm.isa import InstructionSet
from requant.backends.llvm.kernel_builder import KernelBuilder
from requant.backends.llvm.kernels import I16, I32, Opcode
from requant.backends.llvm.scheduler import Scheduler, corners
from requant.ir import Array, Node, Shape
from requant.numerics.windows import Pair
from requant.ops import Span
from requant.plan.views import Axis


@dataclass(frozen=True)
class _Symbol:
    """A step, with the operators that let a transform be written as plain arithmetic."""

    kernel: KernelBuilder
    step: int

    def __add__(self, other: "_Symbol") -> "_Symbol":
        return self._apply(Opcode.ADD, other.step)

    def __sub__(self, other: "_Symbol") -> "_Symbol":
        return self._apply(Opcode.SUBTRACT, other.step)

    def __rmul__(self, factor: int) -> "_Symbol":
        element = self.kernel.element(self.step)
        return self._apply(Opcode.MULTIPLY, self.kernel.literal(factor, element))

    def _apply(self, opcode: Opcode, operand: int) -> "_Symbol":
        element = self.kernel.element(self.step)
        return _Symbol(self.kernel, self.kernel.step(opcode, element, self.step, operand))


Transform = Callable[[Sequence[_Symbol]], Sequence[_Symbol]]


def _data_2(d: Sequence[_Symbol]) -> Sequence[_Symbol]:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]


def _results_2(p: Sequence[_Symbol]) -> Sequence[_Symbol]:
    return p[0] + p[1] + p[2], p[1] - p[2] + p[3]


def _data_4(d: Sequence[_Symbol]) -> Sequence[_Symbol]:
    even, odd = d[4] - 4 * d[2], d[3] - 4 * d[1]
    near_even, near_odd = d[4] - d[2], 2 * (d[3] - d[1])
    first, last = 4 * (d[0] - d[2]) + near_even, d[5] - d[3] - 2 * near_odd
    return first, even + odd, even - odd, near_even + near_odd, near_even - near_odd, last


def _results_4(p: Sequence[_Symbol]) -> Sequence[_Symbol]:
    sum_1, difference_1 = p[1] + p[2], p[1] - p[2]
    sum_2, difference_2 = p[3] + p[4], 2 * (p[3] - p[4])
    return (
        p[0] + sum_1 + sum_2,
        difference_1 + difference_2,
        sum_1 + 4 * sum_2,
        difference_1 + 4 * (difference_2 + p[5]),
    )


@dataclass(frozen=True)
class Variant:
    """F(m x m, 3x3)."""

    size: int
    """m, the side of a patch of results."""
    filters: tuple[tuple[int, int, int], ...]
    """G, scaled. A factor that would overflow int16 has been moved from its last row to A."""
    scale: int
    data: Transform
    growth: int
    """The most that the transform of the data multiplies it by."""
    results: Transform
    overhead: int
    """What transforming a patch costs for each channel in or out, counted in products."""

    @property
    def span(self) -> int:
        return self.size + 2

    @property
    def shift(self) -> int:
        """The power of two in the scale."""
        return (self.scale & -self.scale).bit_length() - 1

    def patches(self, node: Node) -> tuple[int, int, int]:
        batch, height, width, _ = node.output.shape
        return batch, math.ceil(height / self.size), math.ceil(width / self.size)

    def halo(self, node: Node[prims.Conv]) -> tuple[Pair, Pair]:
        """The padding, and what the last patches overhang by."""
        (top, bottom), (left, right) = node.op.window.padding
        down, across = (-length % self.size for length in node.output.shape[1:3])
        return (top, bottom + down), (left, right + across)

    def transformed(self, weights: Array) -> Array:
        """[out, 3, 3, in] to [span * span, out, 1, 1, in]."""
        both_ways = np.kron(self.filters, self.filters).astype(np.float32)  # exact under 2**24
        taps = weights.transpose(1, 2, 0, 3).reshape(9, -1).astype(np.float32)
        return np.asarray(both_ways @ taps).reshape(-1, len(weights), 1, 1, weights.shape[3])


_G_2 = ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2))
_G_4 = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6))
_VARIANTS = (
    Variant(2, _G_2, scale=4, data=_data_2, growth=4, results=_results_2, overhead=50),
    Variant(4, _G_4, scale=576, data=_data_4, growth=100, results=_results_4, overhead=200),
)


_LEAST_PATCHES = 4  # with fewer, loading the weights takes longer than multiplying by them
_BAND_BYTES = 2**17
_LEAST_IN_A_BAND = 16


def choose_variant(
    node: Node[prims.Conv], factors: Factors, isa: InstructionSet, advantage: int
) -> Variant | None:
    """The cheapest variant that is proved exact, unless the direct way is cheaper still.

    That way does `advantage` products in the time of one of these.
    """
    window, (outs, _, _, ins) = node.op.window, node.inputs[1].shape
    is_plain = (window.kernel, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))
    if not is_plain or ins != node.input.shape[3] or factors.weights != I16:
        return None

    lanes = 2 * isa.widths[0]

    def cost(variant: Variant) -> int:
        each = variant.span**2 * ins * outs + variant.overhead * (
            max(ins, lanes) + max(outs, lanes)
        )
        return max(math.prod(variant.patches(node)), _LEAST_PATCHES) * each

    direct = 9 * ins * node.output.type.size / advantage
    cheaper = (variant for variant in sorted(_VARIANTS, key=cost) if cost(variant) < direct)
    return next((variant for variant in cheaper if _is_exact(variant, node, factors)), None)


def _is_exact(variant: Variant, node: Node[prims.Conv], factors: Factors) -> bool:
    if variant.growth * factors.stored.magnitude >= 2**15:
        return False
    weights = centred_weights(node, factors)
    leaves_room = largest_sum(factors, weights.reshape(len(weights), -1)) << variant.shift < 2**31
    return leaves_room and np.abs(variant.transformed(weights)).max() < 2**15


def convolve(
    node: Node[prims.Conv], variant: Variant, factors: Factors, scheduler: Scheduler
) -> tuple[KernelBuilder, int]:
    """Three whole kernels, and the start of a fourth with the step that gives the sums.

    The three take a band of patches at a time, so that what passes between them stays in the cache.
    """
    (batch, down, across), data = variant.patches(node), scheduler.data_of(node)
    shape = (batch, down * variant.size, across * variant.size, node.output.shape[3])
    scaled = scheduler.scratch(f"{node.output.name}/scaled", shape, Layout(I32))
    rows, start = _rows_in_a_band(node, variant), len(scheduler.calls)
    _band(node, variant, factors, scheduler, scaled, (1, rows, across))
    first_band = scheduler.calls[start:]
    for picture, row in list(product(range(batch), range(0, down, rows)))[1:]:
        top = min(row, down - rows) * variant.size
        moves = {
            v.buffer: picture * v.axes[0].stride + top * v.axes[1].stride for v in (data, scaled)
        }
        scheduler.calls += (call.moved(moves) for call in first_band)

    kernel = scheduler.kernel(node.output.shape)
    cropped = scaled.sliced([Span(0, length) for length in node.output.shape])
    loaded = _Symbol(kernel, kernel.step(Opcode.LOAD, I32, argument=kernel.walk(cropped)))
    inverse = pow(variant.scale >> variant.shift, -1, 2**32)
    shift = kernel.literal(variant.shift, I32)
    return kernel, kernel.step(Opcode.SHIFT_RIGHT, I32, (inverse * loaded).step, shift)


def _rows_in_a_band(node: Node, variant: Variant) -> int:
    (_, down, across), (outs, _, _, ins) = variant.patches(node), node.inputs[1].shape
    patch_bytes = variant.span**2 * (ins * I16.itemsize + outs * I32.itemsize)
    patches = max(_BAND_BYTES // patch_bytes, _LEAST_IN_A_BAND)
    bands = math.ceil(down / math.ceil(patches / across))
    return math.ceil(down / bands)


def _band(
    node: Node[prims.Conv],
    variant: Variant,
    factors: Factors,
    scheduler: Scheduler,
    scaled: BufferView,
    patches: Shape,
) -> None:
    """Transform the first patches of the data, multiply them, and transform them into `scaled`."""
    data, name = scheduler.data_of(node), node.output.name
    squares, steps = (*patches, variant.span, variant.span), (variant.size, variant.size)
    spread = scheduler.scratch(f"{name}/data", (*squares, data.shape[3]), Layout(I16))
    products = scheduler.scratch(f"{name}/products", (*squares, scaled.shape[3]), Layout(I32))
    (top, _), (left, _) = node.op.window.padding
    source = _squares(corners(data, (-top, -left), steps, patches), data, variant.span)
    result = _squares(corners(scaled, (0, 0), steps, patches), scaled, variant.size)
    _transform(scheduler, variant.data, source, spread)
    filters = variant.transformed(centred_weights(node, factors))
    _multiply(scheduler, replace(factors, may_wrap=True), spread, filters, products)
    _transform(scheduler, variant.results, products, result)


def _multiply(
    scheduler: Scheduler, factors: Factors, data: BufferView, filters: Array, products: BufferView
) -> None:
    """A 1x1 convolution over the patches, with filters of its own for each point of a square."""

    def by_point(squares: BufferView) -> BufferView:
        shape = (math.prod(squares.shape[:3]), 1, len(filters), squares.shape[5])
        return squares.split(shape).transposed((2, 1, 0, 3))

    kernel = scheduler.kernel(by_point(products).shape)
    im2col = Im2col.of(factors, by_point(data), (), filters)
    sums = im2col_dot(kernel, factors, im2col, interleaved=False)
    kernel.step(Opcode.STORE, I32, sums, argument=kernel.walk(by_point(products)))
    scheduler.finish(kernel)


def _squares(first: BufferView, picture: BufferView, side: int) -> BufferView:
    """[batch, patches down, patches across, side, side, channels]."""
    rows, columns = (Axis(side, axis.stride) for axis in picture.axes[1:3])
    return first.with_axes((*first.axes[:3], rows, columns, first.axes[3]))


def _transform(
    scheduler: Scheduler, transform: Transform, source: BufferView, result: BufferView
) -> None:
    """A kernel that applies `transform` down and then across each square."""
    element, kernel = source.layout.element, scheduler.kernel((*source.shape[:3], source.shape[5]))
    read, written = (
        kernel.walk(each.with_axes((*each.axes[:3], each.axes[5])), each.axes[3:5])
        for each in (source, result)
    )

    def load(offset: int) -> _Symbol:
        return _Symbol(kernel, kernel.step(Opcode.LOAD, element, argument=read, offset=offset))

    columns = [
        transform([load(offset) for offset in column])
        for column in zip(*_offsets(source), strict=True)
    ]
    for row, offsets in zip(zip(*columns, strict=True), _offsets(result), strict=True):
        for value, offset in zip(transform(row), offsets, strict=True):
            kernel.step(Opcode.STORE, element, value.step, argument=written, offset=offset)
    scheduler.finish(kernel)


def _offsets(squares: BufferView) -> list[list[int]]:
    (height, down), (width, across) = squares.axes[3:5]
    return [[y * down + x * across for x in range(width)] for y in range(height)]
