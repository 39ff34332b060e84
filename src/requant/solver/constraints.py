"""What can be said about anchors. Each statement is data, and carries its reason.

A reason is a clause that can stand alone: "the kernel writes probabilities in 256ths".
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from requant.numerics.dtypes import Array, DType
from requant.numerics.quantization import Quantization
from requant.solver.candidates import Candidate, Interval
from requant.support.errors import ModelError


class Anchor(NamedTuple):
    """A place that gets a type: a tensor where it is made, or as one operand of a `reader`."""

    tensor: str
    reader: str = ""
    operand: int = 0

    def __str__(self) -> str:
        return f"{self.tensor} (read by {self.reader})" if self.reader else self.tensor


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

    @property
    def anchors(self) -> tuple[Anchor, ...]:
        """Its own anchor, then the others that it mentions."""
        return (self.anchor,)

    @property
    def claim(self) -> str:
        """What it says of its anchor, in a few words."""
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self.claim} ({self.why})"


@dataclass(frozen=True, eq=False)
class Allow(Constraint):
    """Disable every candidate but these. `element` is the type that the tensor has now."""

    candidates: frozenset[Candidate]
    element: DType = DType.FLOAT32

    @property
    def claim(self) -> str:
        return f"from {self.element} to {' or '.join(sorted(map(str, self.candidates)))}"


@dataclass(frozen=True, eq=False)
class Range(Constraint):
    """The real values that must be held, for the tensor or for each index along `axis`.

    Ranges of equal salience widen each other. An infinite end says that it is not known.
    """

    low: float | Array
    high: float | Array
    salience: Salience = Salience.STATISTICS
    axis: int | None = None

    @property
    def ends(self) -> Interval:
        if self.axis is None:
            return Interval(float(self.low), float(self.high))
        return Interval(float(np.min(self.low)), float(np.max(self.high)))

    @property
    def claim(self) -> str:
        return f"range {self.ends}"


@dataclass(frozen=True, eq=False)
class Cap(Constraint):
    """Values beyond these do not occur, or do not matter. It narrows a range, never widens one."""

    low: float
    high: float

    @property
    def claim(self) -> str:
        return f"within {Interval(self.low, self.high)}"


@dataclass(frozen=True, eq=False)
class Fixed(Constraint):
    """An explicit scale and zero point. Two of equal salience conflict if they differ."""

    quantization: Quantization
    salience: Salience = Salience.REQUIRED

    @property
    def claim(self) -> str:
        return str(self.quantization)


@dataclass(frozen=True, eq=False)
class Couple(Constraint):
    """The two anchors have one type, scale and zero point."""

    other: Anchor

    @property
    def anchors(self) -> tuple[Anchor, ...]:
        return self.anchor, self.other

    @property
    def claim(self) -> str:
        return f"coupled to {self.other.tensor}"


@dataclass(frozen=True, eq=False)
class Link(Constraint):
    """The anchor reads the values of `source`.

    The two are coupled if their facts allow it. If not, or if `apart` asks for it, a conversion
    falls between them. Where two links exclude each other, that of the lower `position` holds.
    """

    source: Anchor
    position: int = 0
    apart: bool = False

    @property
    def anchors(self) -> tuple[Anchor, ...]:
        return self.anchor, self.source

    @property
    def claim(self) -> str:
        return f"the values of {self.source}"


@dataclass(frozen=True, eq=False)
class ScaleProduct(Constraint):
    """The anchor's scale is the product of the solved scales of `factors`, channel by channel."""

    factors: tuple[Anchor, ...]

    @property
    def anchors(self) -> tuple[Anchor, ...]:
        return self.anchor, *self.factors

    @property
    def claim(self) -> str:
        return f"the product of the scales of {' and '.join(a.tensor for a in self.factors)}"


@dataclass(frozen=True, eq=False)
class Floor(Constraint):
    """The scale is at least `least`, times the scales of `times`, over the scales of `over`."""

    least: float | Array
    times: tuple[Anchor, ...] = ()
    over: tuple[Anchor, ...] = ()

    @property
    def anchors(self) -> tuple[Anchor, ...]:
        return self.anchor, *self.times, *self.over

    @property
    def claim(self) -> str:
        terms = [f"a scale of at least {np.max(self.least):.3g}"]
        terms += (f"times that of {anchor.tensor}" for anchor in self.times)
        terms += (f"over that of {anchor.tensor}" for anchor in self.over)
        return " ".join(terms)


@dataclass(frozen=True, eq=False)
class ChannelRatio(Constraint):
    """No channel's scale is under `ratio` times the largest."""

    ratio: float

    @property
    def claim(self) -> str:
        return f"no scale under {self.ratio:.3g} of the largest"


@dataclass(frozen=True, eq=False)
class Centred(Constraint):
    """The range is spanned symmetrically, whatever the scheme. A fixed grid stays as it is."""

    @property
    def claim(self) -> str:
        return "zero in the middle code"


class ConflictError(ModelError):
    """Some facts cannot all hold. It names each, and where it came from."""

    def __init__(self, headline: str, facts: Iterable[Constraint], advice: str) -> None:
        self.facts = tuple(facts)
        super().__init__(headline, self.facts, advice)

    def __str__(self) -> str:
        headline, _, advice = self.args
        lines = sorted({f"  {fact.anchor}: {fact}" for fact in self.facts})
        return "\n".join([headline, *lines, advice])


class UnknownRangeError(ModelError):
    """No fact gives these tensors a finite range."""

    def __init__(self, tensors: Iterable[str]) -> None:
        self.tensors = tuple(sorted(set(tensors)))
        super().__init__(self.tensors)

    def __str__(self) -> str:
        lines = (f"  {tensor}" for tensor in self.tensors)
        advice = "Give each a range in a recipe, or cut it off with --inputs or --outputs."
        return "\n".join(["These tensors have no finite range:", *lines, advice])
