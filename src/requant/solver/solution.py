"""Solving, and what comes of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from requant.numerics.quantization import Quantization
from requant.solver.candidates import Candidate
from requant.solver.constraints import Anchor, Constraint, Fixed, Floor, Link, Range, Salience
from requant.solver.groups import Group, form_groups
from requant.solver.interval import Interval
from requant.solver.scales import Grid, settle_scales
from requant.solver.sharing import Share, share_types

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
    grids = settle_scales(shares)
    clusters = sorted((_cluster(s, grids.get(s)) for s in shares), key=lambda each: each.anchors)
    by_anchor = {anchor: cluster for cluster in clusters for anchor in cluster.anchors}
    needs = {anchor: group.need.clipped(group.cap(anchor)) for anchor, group in groups.items()}
    return Solution(tuple(clusters), by_anchor, needs, conversions)


def _limit_conversions(
    groups: Mapping[Anchor, Group], shares: Sequence[Share], conversions: Iterable[Link]
) -> None:
    """Put a floor under the scale that each conversion between integers leads to."""
    in_float = {group for share in shares if share.is_float for group in share.groups}
    for link in conversions:
        if in_float.isdisjoint(groups[anchor] for anchor in link.anchors):
            why = "it is requantized from there"
            floor = Floor(link.anchor, _FINEST_CONVERSION, (link.source,), why=why)
            groups[link.anchor].constraints.append(floor)


def _cluster(share: Share, grid: Grid | None) -> Cluster:
    anchors = tuple(sorted(anchor for group in share.groups for anchor in group.anchors))
    constraints = tuple(each for group in share.groups for each in group.constraints)
    if grid is None:
        return Cluster(anchors, share.candidates[0], None, constraints, (), ())
    reasons = tuple(grid.deciders), tuple(grid.raised_by)
    return Cluster(anchors, grid.candidate, grid.quantization, constraints, *reasons)
