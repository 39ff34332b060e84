"""The constraint solver. It knows no operator: facts go in, and each anchor's type comes out."""

from requant.solver.candidates import FLOAT, Candidate, Interval, Scheme
from requant.solver.constraints import (
    Allow,
    Anchor,
    Cap,
    Centred,
    ChannelRatio,
    ConflictError,
    Constraint,
    Couple,
    Fixed,
    Floor,
    Link,
    Range,
    Salience,
    ScaleProduct,
    UnknownRangeError,
)
from requant.solver.solution import Cluster, Solution, solve

__all__ = [
    "FLOAT",
    "Allow",
    "Anchor",
    "Candidate",
    "Cap",
    "Centred",
    "ChannelRatio",
    "Cluster",
    "ConflictError",
    "Constraint",
    "Couple",
    "Fixed",
    "Floor",
    "Interval",
    "Link",
    "Range",
    "Salience",
    "ScaleProduct",
    "Scheme",
    "Solution",
    "UnknownRangeError",
    "solve",
]
