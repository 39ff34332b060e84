"""Where in its loop nest a kernel is, and so where each of its arguments is to be read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from requant.backends.llvm.code import FunctionBuilder, Offset, Pointer
from requant.backends.llvm.isa import InstructionSet
from requant.backends.llvm.vectors import Vector, joined
from requant.plan.kernels import Axis, Kernel, Tap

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
        """A vector in the order of the channels. Lanes beyond the last channel repeat it."""
        block, stride = self.kernel.tiling.block, self.kernel.arguments[argument].channel_stride
        count = min(block, self.kernel.channels)
        lanes = [min(lane, count - 1) for lane in range(block)]
        return joined([(row + offset).load_strided(count, stride).shuffle(lanes) for row in place])

    def store(self, argument: int, place: Place, offset: int, vector: Vector) -> None:
        block, stride = self.kernel.tiling.block, self.kernel.arguments[argument].channel_stride
        count = min(block, self.kernel.channels)
        for i, row in enumerate(place):
            (row + offset).store_strided(
                vector.shuffle(range(i * block, i * block + count)), stride
            )


def locate(number: Offset, axes: Sequence[Axis]) -> Offset:
    """The offset of the element with this number, counting along the last axis first."""
    offset: Offset = 0
    for axis in reversed(axes[1:]):
        number, along = divmod(number, axis.length)
        offset = offset + along * axis.stride
    return offset + number * axes[0].stride if axes else 0
