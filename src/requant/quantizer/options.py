"""What the user asks of quantization."""

import math
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from requant.ir import DType
from requant.support.errors import UsageError

ACTIVATION_TYPES = (DType.INT8, DType.INT16)
WEIGHT_TYPES = (DType.INT8, DType.INT4)
PORT_TYPES = (DType.FLOAT32, DType.INT8, DType.UINT8, DType.INT16)


class Effort(StrEnum):
    MINMAX = "minmax"
    DEFAULT = "default"
    MAX = "max"


@dataclass(frozen=True)
class QuantizeOptions:
    activations: DType = DType.INT8
    weights: DType = DType.INT8
    per_tensor: bool = False
    symmetric: bool = False
    power_of_two: bool = False
    input_type: DType | None = None
    """None is the integer type of the layer beside each port. So too for `output_type`."""
    output_type: DType | None = None
    effort: Effort = Effort.DEFAULT
    min_sqnr: float | None = None
    recipe: Path | None = None
    split_outputs: bool = False
    """Make an output that joins parts of very different ranges into an output for each part."""
    threads: int | None = None

    def __post_init__(self) -> None:
        choices = {
            "--activations": (self.activations, ACTIVATION_TYPES),
            "--weights": (self.weights, WEIGHT_TYPES),
            "--input-type": (self.input_type, PORT_TYPES),
            "--output-type": (self.output_type, PORT_TYPES),
        }
        for option, (given, known) in choices.items():
            if given is not None and given not in known:
                listed = ", ".join(map(str, known))
                raise UsageError(f"{option} cannot be {given}. Choose from {listed}.")
        if self.min_sqnr is not None and not math.isfinite(self.min_sqnr):
            raise UsageError(f"--min-sqnr cannot be {self.min_sqnr}. Give a figure in dB.")
