"""Solving: each share's scales from its own facts, then raised by its floors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from requant.numerics.dtypes import Array
from requant.numerics.quantization import Quantization
from requant.solver.candidates import Candidate, Interval, Scheme
from requant.solver.constraints import (
    Anchor,
    Centred,
    ChannelRatio,
    ConflictError,
    Constraint,
    Fixed,
    Floor,
    Link,
    Range,
    Salience,
    ScaleProduct,
    UnknownRangeError,
)
from requant.solver.groups import (
    CoupledGroup,
    Share,
    form_groups,
    most_salient,
    of_kind,
    propagate,
    share_types,
)

_LARGEST_SCALE = float(np.finfo(np.float32).max)


class Scaling:
    """The scales and zero points of an integer share, while they are being settled."""

    def __init__(self, share: Share) -> None:
        self.candidate = share.candidates[0]
        self.constraints = [each for group in share.groups for each in group.constraints]
        self.products = of_kind(self.constraints, ScaleProduct)
        self.floors = of_kind(self.constraints, Floor)
        self.spreads = of_kind(self.constraints, ChannelRatio)
        self.raised_by: list[Constraint] = []
        self.axis: int | None = None

        pinned = [group for group in share.groups if group.is_pinned]
        deciding = most_salient(pinned) or share.groups
        self.deciders = [fact for group in deciding for fact in group.deciders]
        self.fixed = next(iter(of_kind(self.deciders, Fixed)), None)
        need = Interval.hull(group.need for group in deciding)
        if self.fixed:
            self.base, self.zero_points = self._take(self.fixed)
        elif self.candidate.scheme is Scheme.EXPLICIT and self.products:
            self.base, self.zero_points = np.zeros(1), np.zeros(1)
        elif self.candidate.scheme is Scheme.EXPLICIT or not need.is_finite:
            raise UnknownRangeError(_lacking_a_range(share))
        else:
            fitting = self.candidate
            if of_kind(self.constraints, Centred):
                fitting = replace(fitting, scheme=Scheme.SYMMETRIC)
            self.base, self.zero_points = fitting.fit(*self._ranges(share, need))
        self.scales = self.base

    @property
    def sources(self) -> list[Anchor]:
        """The anchors whose scales it depends on."""
        return [source for each in (*self.products, *self.floors) for source in each.anchors[1:]]

    @property
    def quantization(self) -> Quantization:
        if self.axis is None:
            return Quantization.per_tensor(self.scales.item(), self.zero_points.item())
        return Quantization.per_channel(self.scales, self.axis, self.zero_points)

    def update(self, scalings: Mapping[Anchor, "Scaling"]) -> bool:
        """Work the scales out afresh from those of its sources. It says whether they changed."""

        def product(anchors: Sequence[Anchor]) -> Array:
            return math.prod((scalings[each].scales for each in anchors), start=np.ones(1))

        demands = [
            (each, each.least * product(each.times) / product(each.over)) for each in self.floors
        ]
        before, self.scales, self.raised_by = self.scales, self.base, []
        if self.products and not self.fixed:
            self.scales = self._multiply(
                scalings, [product(each.factors) for each in self.products]
            )
        self._raise_to(demands)
        self._raise_to([(each, each.ratio * self.scales.max()) for each in self.spreads])
        if not self.scales.max() <= _LARGEST_SCALE:
            raise self.conflict("its scale is too large for float32")
        return not np.array_equal(before, self.scales)

    def conflict(self, trouble: str) -> ConflictError:
        facts = [*self.deciders, *self.products, *self.raised_by]
        place = min(fact.anchor for fact in facts)
        return ConflictError(f"{place}: {trouble}.", facts, "Change these layers' ranges or types.")

    def _take(self, fixed: Fixed) -> tuple[Array, Array]:
        given = fixed.quantization
        exempt = fixed.salience is Salience.REQUIRED
        if not exempt and not all(map(self.candidate.admits, given.zero_points)):
            raise self.conflict(f"{self.candidate} cannot have this zero point")
        self.axis = given.axis
        return np.array(given.scales), np.array(given.zero_points)

    def _ranges(self, share: Share, need: Interval) -> tuple[Array, Array]:
        """The ends to span: for each channel if the type and every fact allow it."""
        ranges = [(g, fact) for g in share.groups for fact in of_kind(g.deciders, Range)]
        axes = {fact.axis for _, fact in ranges}
        if not self.candidate.per_channel or len(axes) != 1 or axes == {None}:
            return np.array([need.low]), np.array([need.high])
        (self.axis,) = axes
        low = np.min([np.clip(fact.low, *group.cap_on(fact)) for group, fact in ranges], axis=0)
        high = np.max([np.clip(fact.high, *group.cap_on(fact)) for group, fact in ranges], axis=0)
        return low.astype(np.float64), high.astype(np.float64)

    def _multiply(self, scalings: Mapping[Anchor, "Scaling"], products: Sequence[Array]) -> Array:
        if not all(np.array_equal(each, products[0]) for each in products):
            raise self.conflict("it is handed different scales")
        if any(scalings[factor].axis is not None for factor in self.products[0].factors):
            self.axis = 0
        return products[0]

    def _raise_to(self, demands: Sequence[tuple[Constraint, Array]]) -> None:
        unraised = self.scales
        for constraint, demand in demands:
            least = np.max(demand, keepdims=True) if self.axis is None else demand
            # Beyond float32, which is where these end up, the caller reports it.
            with np.errstate(over="ignore"):
                short = least.astype(np.float32) > unraised
                if not short.any():
                    continue
                rounded = self.candidate.round_up(np.maximum(least, unraised))
            self.scales = np.where(short, np.maximum(self.scales, rounded), self.scales)
            self.raised_by.append(constraint)
        if self.raised_by and self.fixed and self.fixed.salience is Salience.REQUIRED:
            raise self.conflict("its scale is fixed, but too small")


def settle_scales(shares: Sequence[Share]) -> dict[Share, Scaling]:
    """A scaling for each share that is not float."""
    settled: dict[Share, Scaling] = {}
    lacking: list[str] = []
    for share in shares:
        try:
            if not share.is_float:
                settled[share] = Scaling(share)
        except UnknownRangeError as error:
            lacking += error.tensors
    if lacking:
        raise UnknownRangeError(lacking)
    scalings = {
        a: scaling for s, scaling in settled.items() for group in s.groups for a in group.anchors
    }
    sources = {
        scaling: [scalings[anchor] for anchor in scaling.sources] for scaling in settled.values()
    }
    if unsettled := propagate(sources, lambda scaling: scaling.update(scalings)):
        raise unsettled.conflict("its scale would have to exceed itself")
    return settled


def _lacking_a_range(share: Share) -> list[str]:
    """The tensors whose own ranges are unknown, or else all that share the type."""
    unknown = [
        fact.anchor.tensor
        for group in share.groups
        for fact in group.deciders
        if not group.stated(fact).is_finite
    ]
    return unknown or [anchor.tensor for group in share.groups for anchor in group.anchors]


_FINEST_CONVERSION = 2.0**-16
"""The least scale after a conversion, as a share of that before it.

No type has codes enough to gain from finer steps, and kernels overflow on them.
"""


@dataclass(frozen=True, eq=False)
class Cluster:
    """Anchors that have one type, and how they came by it."""

    anchors: tuple[Anchor, ...]
    candidate: Candidate
    quantization: Quantization | None
    """None for float."""
    constraints: tuple[Constraint, ...]
    """All that was said of its anchors."""
    deciders: tuple[Range | Fixed, ...]
    """The ranges or scales that nothing overrode."""
    raised_by: tuple[Constraint, ...]
    """The floors that made its scale larger than the deciders would have it."""

    @property
    def salience(self) -> Salience:
        return max((fact.salience for fact in self.deciders), default=Salience.STATISTICS)


@dataclass(frozen=True, eq=False)
class Solution:
    clusters: tuple[Cluster, ...]
    by_anchor: Mapping[Anchor, Cluster]
    needs: Mapping[Anchor, Interval]
    """The real values that each anchor had to hold, before it shared a type with others."""
    conversions: Mapping[Link, str]
    """For each link that did not hold: why."""

    def __getitem__(self, anchor: Anchor) -> Cluster:
        return self.by_anchor[anchor]


def solve(constraints: Iterable[Constraint], candidates: Sequence[Candidate]) -> Solution:
    """Give each anchor the first of `candidates` that suits it, with a scale and a zero point.

    The order of `constraints` does not matter.
    """
    groups = form_groups(list(constraints), candidates)
    shares, conversions = share_types(groups)
    _limit_conversions(groups, shares, conversions)
    scalings = settle_scales(shares)
    clusters = sorted((_cluster(s, scalings.get(s)) for s in shares), key=lambda each: each.anchors)
    by_anchor = {anchor: cluster for cluster in clusters for anchor in cluster.anchors}
    needs = {anchor: group.need.clipped(group.cap(anchor)) for anchor, group in groups.items()}
    return Solution(tuple(clusters), by_anchor, needs, conversions)


def _limit_conversions(
    groups: Mapping[Anchor, CoupledGroup], shares: Sequence[Share], conversions: Iterable[Link]
) -> None:
    """Put a floor under the scale that each conversion between integers leads to."""
    in_float = {group for share in shares if share.is_float for group in share.groups}
    for link in conversions:
        if in_float.isdisjoint(groups[anchor] for anchor in link.anchors):
            why = "it is requantized from there"
            floor = Floor(link.anchor, _FINEST_CONVERSION, (link.source,), why=why)
            groups[link.anchor].constraints.append(floor)


def _cluster(share: Share, scaling: Scaling | None) -> Cluster:
    anchors = tuple(sorted(anchor for group in share.groups for anchor in group.anchors))
    constraints = tuple(each for group in share.groups for each in group.constraints)
    if scaling is None:
        return Cluster(anchors, share.candidates[0], None, constraints, (), ())
    reasons = tuple(scaling.deciders), tuple(scaling.raised_by)
    return Cluster(anchors, scaling.candidate, scaling.quantization, constraints, *reasons)
