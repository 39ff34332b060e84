"""Mixed precision: which layers need wider types than the rest. Choices are a recipe's entries."""

from requant.quantizer.precision.four_bits import keep_in_int8
from requant.quantizer.precision.widening import widen_to_reach

__all__ = ["keep_in_int8", "widen_to_reach"]
