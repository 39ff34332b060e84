"""What a runtime's arithmetic consists of. The runtimes themselves are in `arithmetics`."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum

from requant import ops
from requant.ir import Node, Registry, Value
from requant.lowering.term import Term
from requant.numerics.tables import RealFunction
from requant.support import host

RescalePolicy = Callable[[Node, Term, float], Term]
"""From a convolution's or a matrix product's sums, and a bound on their size, to its codes."""

ActivationPolicy = Callable[[Term, ops.Clamp, Value], Term]
"""From codes, and the fused activation of the layer whose result they are, to clamped codes."""

TablePolicy = Callable[[Node, Term, RealFunction], Term]
"""From a pointwise operator's operand, and its function in float32, to its codes."""

Override = Callable[..., Term | Sequence[Term] | None]
"""A lowering that may return None, to pass."""

Fault = Callable[..., str | None]
"""It takes a node, and says what goes wrong if the kernel accepts that but computes nonsense.

That mostly comes of memory that it never set, which no lowering can predict. Ours gives what the
layer means, and the user is warned.
"""


class Machine(Enum):
    """What a runtime's kernels were compiled for."""

    X86_64 = "x86-64"
    ARM64 = "arm64"
    WINDOWS = "windows"
    """x86-64 too, but by Microsoft's compiler."""

    @property
    def has_neon(self) -> bool:
        """Whether kernels written for NEON are built. GCC and Clang imitate it on x86-64."""
        return self is not Machine.WINDOWS

    @property
    def fuses(self) -> bool:
        """Whether the compiler makes one instruction of a float `a * b + c`, which rounds once."""
        return self is Machine.ARM64

    @property
    def saturates(self) -> bool:
        """Whether a float too large for int32 converts to the highest value, and not the lowest."""
        return self is Machine.ARM64


def _this_machine() -> Machine:
    if host.architecture() == "aarch64":
        return Machine.ARM64
    return Machine.WINDOWS if sys.platform == "win32" else Machine.X86_64


THIS_MACHINE = _this_machine()


@dataclass(frozen=True)
class Arithmetic:
    """Whose integers a lowering reproduces: how that runtime departs from the common lowerings.

    It is known by its name. Its functions must stand at a module's top level, so that it pickles.
    """

    name: str
    rescale: RescalePolicy = field(compare=False, repr=False)
    tabulate: TablePolicy = field(compare=False, repr=False)
    activate: ActivationPolicy = field(compare=False, repr=False)
    overrides: Sequence[Registry[Override]] = field(default=(), compare=False, repr=False)
    """Tried in order before the common lowering, on Quantize and on nodes that read codes."""
    faults: Registry[Fault] = field(default_factory=Registry, compare=False, repr=False)
    fallback: Callable[[Node, bool], "Arithmetic | None"] | None = field(
        default=None, compare=False, repr=False
    )
    """For a node that this runtime declines, the arithmetic of the kernels that take it.

    It is also told whether the graph's batch is open.
    """
    approximations: Registry[Fault] = field(default_factory=Registry, compare=False, repr=False)
    """For a node whose kernel is sound but is not reproduced exactly: how far off that is."""
    machine: Machine = Machine.X86_64
    delegates: bool = False
    """Whether float layers run on LiteRT's default kernels, and not on its reference ones."""

    def for_node(self, node: Node, open_batch: bool = False) -> "Arithmetic":
        """The arithmetic that computes `node`: this one, or one that it falls back on."""
        other = self.fallback(node, open_batch) if self.fallback else None
        return other.for_node(node, open_batch) if other else self

    def distance(self, node: Node) -> str | None:
        """How far the lowering of `node` may be from the kernel; None if it is exact."""
        approximation = self.for_node(node).approximations.find(node.op)
        return approximation(node) if approximation else None
