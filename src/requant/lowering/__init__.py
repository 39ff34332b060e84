"""Which integers each operator computes: its lowering to primitives, for a named arithmetic."""

from requant.lowering.arithmetic import (
    ARITHMETICS,
    LITERT_REFERENCE,
    TFLITE_MICRO,
    TOSA,
    Arithmetic,
)
from requant.lowering.driver import is_left_to_litert, lower

__all__ = [
    "ARITHMETICS",
    "LITERT_REFERENCE",
    "TFLITE_MICRO",
    "TOSA",
    "Arithmetic",
    "is_left_to_litert",
    "lower",
]
