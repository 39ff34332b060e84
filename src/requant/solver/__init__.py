"""The constraint solver. It knows no operator: facts go in, and each anchor's type comes out."""

from requant.solver.candidates import FLOAT, Candidate, Interval, Scheme
from requant.solver.constraints import (
    Allow,
    Anchor,
    Cap,
    ConflictError,
    Constraint,
    Couple,
    Fixed,
    Floor,
    Link,
    Product,
    Range,
    Salience,
    Spread,
    UnknownRangeError,
)
from requant.solver.solution import Cluster, Solution, solve

__all__ = [
    "FLOAT",
    "Allow",
    "Anchor",
    "Candidate",
    "Cap",
    "Cluster",
    "ConflictError",
    "Constraint",
    "Couple",
    "Fixed",
    "Floor",
    "Interval",
    "Link",
    "Product",
    "Range",
    "Salience",
    "Scheme",
    "Solution",
    "Spread",
    "UnknownRangeError",
    "solve",
]
