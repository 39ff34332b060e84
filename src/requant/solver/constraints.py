"""What can be said about anchors. Each statement is data, and carries its reason.

A reason is a clause that can follow a colon: "the kernel writes probabilities in 256ths".
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from requant.numerics.dtypes import Array, DType
from requant.numerics.quantization import Quantization
from requant.solver.candidates import Candidate


class Anchor(NamedTuple):
    """A place that gets a type: a tensor where it is made, or as one operand of a `reader`."""

    tensor: str
    reader: str = ""
    operand: int = 0

    def __str__(self) -> str:
        return f"{self.tensor}, as {self.reader} reads it" if self.reader else self.tensor


class Salience(IntEnum):
    """Where a fact comes from. A higher one overrides a lower one."""

    STATISTICS = 0
    PROPOSED = 1
    TRAINED = 2
    RECIPE = 3
    REQUIRED = 4


@dataclass(frozen=True, eq=False)
class Constraint:
    anchor: Anchor
    why: str = field(kw_only=True)


@dataclass(frozen=True, eq=False)
class Allow(Constraint):
    """Disable every candidate but these. `element` is the type that the tensor has now."""

    candidates: frozenset[Candidate]
    element: DType = DType.FLOAT32


@dataclass(frozen=True, eq=False)
class Range(Constraint):
    """The real values that must be held, for the tensor or for each index along `axis`.

    Ranges of equal salience widen each other. An infinite end says that it is not known.
    """

    low: float | Array
    high: float | Array
    salience: Salience = Salience.STATISTICS
    axis: int | None = None


@dataclass(frozen=True, eq=False)
class Cap(Constraint):
    """Values beyond these do not occur, or do not matter. It narrows a range, never widens one."""

    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Fixed(Constraint):
    """An explicit scale and zero point. Two of equal salience conflict if they differ."""

    quantization: Quantization
    salience: Salience = Salience.REQUIRED


@dataclass(frozen=True, eq=False)
class Couple(Constraint):
    """The two anchors have one type, scale and zero point."""

    other: Anchor


@dataclass(frozen=True, eq=False)
class Link(Constraint):
    """The anchor reads the values of `source`.

    The two are coupled if their facts allow it. If not, or if `apart` asks for it, a conversion
    falls between them.
    """

    source: Anchor
    apart: bool = False


@dataclass(frozen=True, eq=False)
class Product(Constraint):
    """The anchor's scale is the product of the solved scales of `factors`, channel by channel."""

    factors: tuple[Anchor, ...]


@dataclass(frozen=True, eq=False)
class Floor(Constraint):
    """The scale is at least `least`, times the scales of `times`, over the scales of `over`."""

    least: float | Array
    times: tuple[Anchor, ...] = ()
    over: tuple[Anchor, ...] = ()


@dataclass(frozen=True, eq=False)
class Spread(Constraint):
    """No channel's scale is under `ratio` times the largest."""

    ratio: float
