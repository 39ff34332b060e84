"""All that differs between processors: a core may offer its own kernel for any group."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from requant.backends.c.function import CFunction
from requant.plan.cascades import Needs
from requant.plan.fusion import Group
from requant.prims.bounds import Bounds


@dataclass(frozen=True)
class CKernel:
    """One way to compute a group.

    It is called for whole stripes of rows, in ascending order; only the last may be short. Its
    result may overlap its operands, so it finishes each stripe before it writes to the next, and
    reads no earlier row than the stripe needs. An operand of the epilogue may lie exactly where
    the result does. The rows of a stripe of the result are adjacent; an operand's need not be.
    """

    write: Callable[[CFunction], None]
    """Writes the body. Its packed weights and its routines go into the function's `constants`."""
    cycles: int
    """An estimate, for all rows."""
    needs: Needs = field(default_factory=Needs)


class Timing(NamedTuple):
    """Cycles, with memory that never waits. Other instructions count as one."""

    load: int
    branch: int
    """At the end of a loop."""


@dataclass(frozen=True)
class Core:
    name: str
    timing: Timing
    kernel: Callable[[Group, Bounds], CKernel | None] = lambda group, bounds: None
    """None leaves the group to the portable kernel."""
    header: str | None = None
    """What its kernels call: a template, by the end of its name."""
    channel_multiple: int = 1
    """Pruning leaves channels in multiples of this."""


M4_TIMING = Timing(load=2, branch=3)
M55_TIMING = Timing(load=1, branch=2)

PORTABLE = Core("c", M4_TIMING)
