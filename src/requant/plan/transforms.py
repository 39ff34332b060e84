"""The transforms of Winograd's 3x3 convolution, in integers.

A patch of m x m results is A^T [(G g G^T) * (B^T d B)] A, for a filter g and the m+2 square of data
d under the patch. That is (m + 2)^2 products for each pair of channels in place of 9 m^2.

G holds fractions, so it is scaled to integers, and the results come out `scale` times too large.
They are known modulo 2^32, which suffices: an odd factor of the scale has an inverse there, and the
power of two is shifted out, once the weights have proved that the sums leave room for it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from requant.ir import Array, Node
from requant.numerics.windows import Pair
from requant.plan.draft import KernelBuilder
from requant.plan.kernels import Opcode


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

    def halo(self, node: Node) -> tuple[Pair, Pair]:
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
