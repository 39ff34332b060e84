"""Graph rewrites. A pass takes a graph and returns a new one."""

from requant.passes.io_types import set_io_types, to_signed
from requant.passes.simplification import simplify

__all__ = ["set_io_types", "simplify", "to_signed"]
