"""Which integers each operator computes: its lowering to primitives, for a named arithmetic."""

from requant.lowering.arithmetic import Arithmetic
from requant.lowering.arithmetics import ARITHMETICS
from requant.lowering.arithmetics.litert import LITERT
from requant.lowering.arithmetics.litert_reference import LITERT_REFERENCE
from requant.lowering.arithmetics.tflite_micro import TFLITE_MICRO
from requant.lowering.arithmetics.tosa import TOSA
from requant.lowering.arithmetics.xnnpack_limits import XNNPACK_LIMITS, why_not_xnnpack
from requant.lowering.driver import is_left_to_litert, lower

__all__ = [
    "ARITHMETICS",
    "LITERT",
    "LITERT_REFERENCE",
    "TFLITE_MICRO",
    "TOSA",
    "XNNPACK_LIMITS",
    "Arithmetic",
    "is_left_to_litert",
    "lower",
    "why_not_xnnpack",
]
