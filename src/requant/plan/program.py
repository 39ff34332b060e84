"""A plan: the calls that compute one sample, and where their buffers lie."""

from collections.abc import Mapping
from dataclasses import dataclass

from requant.backends.llvm.isa import InstructionSet
from requant.plan.kernels import Kernel
from requant.plan.views import Buffer, View


@dataclass(frozen=True, eq=False)
class Call:
    """A kernel, and for each of its arguments the view at whose start it points."""

    kernel: Kernel
    arguments: tuple[View, ...]
    layer: str

    def moved(self, distances: Mapping[Buffer, int]) -> "Call":
        """The same work, so many elements further on in some of its buffers."""
        views = (
            view.with_axes(view.axes, distances.get(view.buffer, 0)) for view in self.arguments
        )
        return Call(self.kernel, tuple(views), self.layer)


@dataclass(frozen=True, eq=False)
class Schedule:
    isa: InstructionSet
    calls: tuple[Call, ...]
    offsets: Mapping[Buffer, int]
    """In bytes, within the arena: the working memory of one thread."""
    arena_bytes: int
