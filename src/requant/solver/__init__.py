"""The constraint solver. It knows no operator: facts go in, and each anchor's type comes out."""

from requant.solver.candidates import FLOAT, Candidate, Scheme
from requant.solver.constraints import (
    Allow,
    Anchor,
    Cap,
    Constraint,
    Couple,
    Fixed,
    Floor,
    Link,
    Product,
    Range,
    Salience,
    Spread,
)

__all__ = [
    "FLOAT",
    "Allow",
    "Anchor",
    "Candidate",
    "Cap",
    "Constraint",
    "Couple",
    "Fixed",
    "Floor",
    "Link",
    "Product",
    "Range",
    "Salience",
    "Scheme",
    "Spread",
]
