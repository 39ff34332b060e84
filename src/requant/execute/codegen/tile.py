"""Where in its loop nest a kernel is, and so where each of its arguments is to be read."""

from collections.abc import Sequence
from dataclasses import dataclass

from requant.execute.codegen.code import Code, Offset, Pointer
from requant.execute.codegen.vectors import Vector
from requant.execute.isa import InstructionSet
from requant.execute.plan.kernels import Axis, Kernel


@dataclass(frozen=True)
class Tile:
    code: Code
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

    def load(self, argument: int, place: Pointer) -> Vector:
        """A block of channels, in their own order. Lanes beyond the last channel repeat it."""
        block, stride = self.kernel.tiling.block, self.kernel.arguments[argument].channel_stride
        lanes = min(block, self.kernel.channels)
        return place.load_strided(lanes, stride).shuffle(min(i, lanes - 1) for i in range(block))


def locate(number: Offset, axes: Sequence[Axis]) -> Offset:
    """The offset of the element with this number, counting along the last axis first."""
    offset: Offset = 0
    for axis in reversed(axes[1:]):
        number, along = divmod(number, axis.length)
        offset = offset + along * axis.stride
    return offset + number * axes[0].stride if axes else 0
