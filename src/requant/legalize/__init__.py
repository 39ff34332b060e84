"""What a target cannot do, as a table of limits, and the rewrites that get round them.

`limits` has the table's form and the driver. The other modules are cures and decompositions that
several targets share. Those in `arithmetic` make tensors that need ranges, so they come only before
calibration.
"""

from requant.legalize.limits import (
    Families,
    Limit,
    Limits,
    Phase,
    always,
    data_type,
    during,
    has_computed_parameters,
    operand_type,
    rank_limit,
)
from requant.passes.batch import close_batch

__all__ = [
    "Families",
    "Limit",
    "Limits",
    "Phase",
    "always",
    "close_batch",
    "data_type",
    "during",
    "has_computed_parameters",
    "operand_type",
    "rank_limit",
]
