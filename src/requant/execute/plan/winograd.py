"""Winograd's 3x3 convolution, exactly.

A patch of m x m results is A^T [(G g G^T) * (B^T d B)] A, for a filter g and the m+2 square of data
d under the patch. That is (m + 2)^2 products for each pair of channels in place of 9 m^2.

G holds fractions, so it is scaled to integers, and the results come out `scale` times too large.
They are known modulo 2^32, which suffices: an odd factor of the scale has an inverse there, and the
power of two is shifted out, once the weights have proved that the sums leave room for it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from requant.execute.isa import InstructionSet
from requant.execute.plan import dots
from requant.execute.plan.cores import corners
from requant.execute.plan.draft import Draft
from requant.execute.plan.factors import Factors, centred_weights, largest_sum
from requant.execute.plan.kernels import I16, I32, Axis, Opcode
from requant.execute.plan.runs import Runs
from requant.execute.plan.views import Layout, View
from requant.execute.plan.workspace import Workspace
from requant.ir import Array, Node
from requant.numerics.windows import Pair
from requant.ops import Span


@dataclass(frozen=True)
class _Sum:
    """A step, with the operators that let a transform be written as plain arithmetic."""

    draft: Draft
    step: int

    def __add__(self, other: "_Sum") -> "_Sum":
        return self._apply(Opcode.ADD, other.step)

    def __sub__(self, other: "_Sum") -> "_Sum":
        return self._apply(Opcode.SUBTRACT, other.step)

    def __rmul__(self, factor: int) -> "_Sum":
        element = self.draft.element(self.step)
        return self._apply(Opcode.MULTIPLY, self.draft.literal(factor, element))

    def _apply(self, opcode: Opcode, operand: int) -> "_Sum":
        element = self.draft.element(self.step)
        return _Sum(self.draft, self.draft.step(opcode, element, self.step, operand))


Transform = Callable[[Sequence[_Sum]], Sequence[_Sum]]


def _data_2(d: Sequence[_Sum]) -> Sequence[_Sum]:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]


def _results_2(p: Sequence[_Sum]) -> Sequence[_Sum]:
    return p[0] + p[1] + p[2], p[1] - p[2] + p[3]


def _data_4(d: Sequence[_Sum]) -> Sequence[_Sum]:
    even, odd = d[4] - 4 * d[2], d[3] - 4 * d[1]
    near_even, near_odd = d[4] - d[2], 2 * (d[3] - d[1])
    first, last = 4 * (d[0] - d[2]) + near_even, d[5] - d[3] - 2 * near_odd
    return first, even + odd, even - odd, near_even + near_odd, near_even - near_odd, last


def _results_4(p: Sequence[_Sum]) -> Sequence[_Sum]:
    sum_1, difference_1 = p[1] + p[2], p[1] - p[2]
    sum_2, difference_2 = p[3] + p[4], 2 * (p[3] - p[4])
    return (
        p[0] + sum_1 + sum_2,
        difference_1 + difference_2,
        sum_1 + 4 * sum_2,
        difference_1 + 4 * (difference_2 + p[5]),
    )


@dataclass(frozen=True)
class Method:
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

    def margins(self, node: Node) -> tuple[Pair, Pair]:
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
_METHODS = (
    Method(2, _G_2, scale=4, data=_data_2, growth=4, results=_results_2, overhead=50),
    Method(4, _G_4, scale=576, data=_data_4, growth=100, results=_results_4, overhead=200),
)
_LEAST_PATCHES = 4  # with fewer, loading the weights takes longer than multiplying by them


def choose_method(node: Node, factors: Factors, isa: InstructionSet) -> Method | None:
    """The cheapest method that is proved exact, unless the direct one is cheaper still."""
    window, (outs, _, _, ins) = node.op.window, node.inputs[1].shape
    is_plain = (window.kernel, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))
    if not is_plain or ins != node.input.shape[3] or factors.weights != I16:
        return None

    lanes = 2 * isa.widths[0]

    def cost(method: Method) -> int:
        each = method.span**2 * ins * outs + method.overhead * (max(ins, lanes) + max(outs, lanes))
        return max(math.prod(method.patches(node)), _LEAST_PATCHES) * each

    direct = 9 * ins * node.output.type.size
    cheaper = (method for method in sorted(_METHODS, key=cost) if cost(method) < direct)
    return next((method for method in cheaper if _is_exact(method, node, factors)), None)


def _is_exact(method: Method, node: Node, factors: Factors) -> bool:
    if method.growth * factors.stored.magnitude >= 2**15:
        return False
    weights = centred_weights(node, factors)
    leaves_room = largest_sum(factors, weights.reshape(len(weights), -1)) << method.shift < 2**31
    return leaves_room and np.abs(method.transformed(weights)).max() < 2**15


def convolve(
    node: Node, method: Method, factors: Factors, workspace: Workspace
) -> tuple[Draft, int]:
    """Three whole kernels, and the start of a fourth with the step that gives the sums."""
    data, patches, channels = workspace.data_of(node), method.patches(node), node.output.shape[3]
    points, count, (top, left) = (
        method.span**2,
        math.prod(patches),
        np.array(node.op.window.padding)[:, 0].tolist(),
    )
    name, size, span = node.output.name, method.size, method.span

    spread = workspace.scratch(f"{name}/data", (*patches, span, span, data.shape[3]), Layout(I16))
    first = corners(data, (-top, -left), (size, size), patches)
    _transform(workspace, method.data, _squares(first, data, span), spread)

    products = workspace.scratch(f"{name}/products", (*patches, span, span, channels), Layout(I32))
    by_point = [
        each.split((count, 1, points, each.shape[5])).transposed((2, 1, 0, 3))
        for each in (spread, products)
    ]
    draft = workspace.draft(by_point[1].shape)
    filters = method.transformed(centred_weights(node, factors))
    wrapping = replace(factors, may_wrap=True)
    sums = dots.convolve(
        draft, wrapping, Runs.of(factors, by_point[0], (), filters), interleaved=False
    )
    draft.step(Opcode.STORE, I32, sums, argument=draft.walk(by_point[1]))
    workspace.finish(draft)

    batch, down, across = patches
    scaled = workspace.scratch(
        f"{name}/scaled", (batch, down * size, across * size, channels), Layout(I32)
    )
    first = corners(scaled, (0, 0), (size, size), patches)
    _transform(workspace, method.results, products, _squares(first, scaled, size))

    draft = workspace.draft(node.output.shape)
    cropped = scaled.sliced([Span(0, length) for length in node.output.shape])
    loaded = _Sum(draft, draft.step(Opcode.LOAD, I32, argument=draft.walk(cropped)))
    inverse = pow(method.scale >> method.shift, -1, 2**32)
    shift = draft.literal(method.shift, I32)
    return draft, draft.step(Opcode.SHIFT_RIGHT, I32, (inverse * loaded).step, shift)


def _squares(first: View, picture: View, side: int) -> View:
    """[batch, patches down, patches across, side, side, channels]."""
    rows, columns = (Axis(side, axis.stride) for axis in picture.axes[1:3])
    return first.with_axes((*first.axes[:3], rows, columns, first.axes[3]))


def _transform(workspace: Workspace, transform: Transform, source: View, result: View) -> None:
    """A kernel that applies `transform` down and then across each square."""
    element, draft = source.layout.element, workspace.draft((*source.shape[:3], source.shape[5]))
    read, written = (
        draft.walk(each.with_axes((*each.axes[:3], each.axes[5])), each.axes[3:5])
        for each in (source, result)
    )

    def load(offset: int) -> _Sum:
        return _Sum(draft, draft.step(Opcode.LOAD, element, argument=read, offset=offset))

    columns = [
        transform([load(offset) for offset in column])
        for column in zip(*_offsets(source), strict=True)
    ]
    for row, offsets in zip(zip(*columns, strict=True), _offsets(result), strict=True):
        for value, offset in zip(transform(row), offsets, strict=True):
            draft.step(Opcode.STORE, element, value.step, argument=written, offset=offset)
    workspace.finish(draft)


def _offsets(squares: View) -> list[list[int]]:
    (height, down), (width, across) = squares.axes[3:5]
    return [[y * down + x * across for x in range(width)] for y in range(height)]
