"""One turn of a kernel's loop nest, as its code is written: where it loads and stores."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from requant.backends.llvm.ir_builder import (
    FunctionBuilder,
    Offset,
    Pointer,
    Vector,
    joined,
)
from requant.backends.llvm.isa import InstructionSet
from requant.backends.llvm.kernels import (
    Kernel,
    Step,
    Tap,
)
from requant.plan.views import Axis

Place = Sequence[Pointer]
"""Where an argument is for the one or two rows that share a vector."""


@dataclass(frozen=True)
class RegisterTile:
    code: FunctionBuilder
    isa: InstructionSet
    kernel: Kernel
    pointers: Sequence[Pointer]
    """For each argument, its place for this line and block."""
    position: Offset
    """Of the first row."""

    def rows(self, argument: int) -> list[Pointer]:
        """The argument's place for each row of the tile."""
        axes, start = self.kernel.arguments[argument].axes, self.pointers[argument]
        rows = range(self.kernel.tiling.rows)
        if len(axes) > 1:
            return [start + locate(self.position + row, axes) for row in rows]
        stride = axes[0].stride if axes else 0
        first = start + self.position * stride
        return [first + row * stride for row in rows]

    def places(self, argument: int) -> list[Place]:
        """The same, for each vector of the tile."""
        rows, share = self.rows(argument), self.kernel.tiling.share
        return [rows[i : i + share] for i in range(0, len(rows), share)]

    @contextmanager
    def taps(self, taps: Sequence[Tap], carried: list[Vector]) -> Iterator[tuple[Offset, Offset]]:
        """Loops that give how far they have moved through the data, and through the weights."""
        with self.code.loops([tap.turns for tap in taps], carried) as turns:
            pairs = list(zip(taps, turns, strict=True))
            along = sum((turn * tap.stride for tap, turn in pairs), 0)
            yield along, sum((turn * tap.weight_stride for tap, turn in pairs), 0)

    def load(self, argument: int, place: Place, offset: Offset = 0) -> Vector:
        """A vector in the order of the channels. Lanes beyond the last channel hold zeros.

        Were they to repeat it, LLVM 22 would take two int64 channels for a broadcast on AVX-512.
        """
        block, stride = self.kernel.tiling.block, self.kernel.arguments[argument].channel_stride
        if self._rows_adjoin(argument):
            return (place[0] + offset).load(self.kernel.tiling.lanes)
        count = min(block, self.kernel.channels)
        lanes = [min(lane, count) for lane in range(block)]
        loaded = ((row + offset).load_strided(count, stride) for row in place)
        return joined([each.shuffle(lanes, each.like(0)) for each in loaded])

    def store(self, argument: int, place: Place, offset: int, vector: Vector) -> None:
        block, stride = self.kernel.tiling.block, self.kernel.arguments[argument].channel_stride
        if self._rows_adjoin(argument):
            return (place[0] + offset).store(vector)
        count = min(block, self.kernel.channels)
        for i, row in enumerate(place):
            (row + offset).store_strided(
                vector.shuffle(range(i * block, i * block + count)), stride
            )
        return None

    def constant(self, step: Step) -> Vector:
        """Loaded anew for each vector: held for the whole tile, constants would spill its sums."""
        lanes = self.kernel.tiling.lanes
        if step.argument is None:
            return self.code.full(step.element, lanes, step.offset)
        return (self.pointers[step.argument] + step.offset).load(lanes, step.element)

    def _rows_adjoin(self, argument: int) -> bool:
        """Whether each row's block starts where that of the row before it ends."""
        access, block = self.kernel.arguments[argument], self.kernel.tiling.block
        strides = [*(axis.stride for axis in access.axes), access.channel_stride]
        return strides == [block, 1] and self.kernel.channels == block


def locate(number: Offset, axes: Sequence[Axis]) -> Offset:
    """The offset of the element with this number, counting along the last axis first."""
    offset: Offset = 0
    for axis in reversed(axes[1:]):
        number, along = divmod(number, axis.length)
        offset = offset + along * axis.stride
    return offset + number * axes[0].stride if axes else 0
