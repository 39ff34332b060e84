"""What the user can ask for."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from requant.ir import Array, DType, Shape
from requant.support.errors import UsageError, suggest
from requant.support.files import PathLike


@dataclass(frozen=True)
class ReadOptions:
    """Names are ports or tensors of the source model, and shapes are in its own layout."""

    input_shape: Mapping[str, Shape] = field(default_factory=dict)
    inputs: tuple[str, ...] = ()
    """Tensors that become the inputs. What computes them is dropped, supported or not."""
    outputs: tuple[str, ...] = ()
    keep_layout: bool = False
    """Leave channels-first pictures so at the ports, instead of making them NHWC."""


SamplesLike = PathLike | Array | Mapping[str, Array] | Iterable[Any] | Callable[[], Iterable[Any]]
Resizing = Literal["stretch", "crop", "letterbox"]


@dataclass(frozen=True)
class SampleOptions:
    """Samples become (x - mean) / std; each is one value, or one per channel."""

    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    resize: Resizing | None = None
    bgr: bool = False
    labels: PathLike | Sequence[int] | Array | None = None

    def __post_init__(self) -> None:
        if self.mean is not None and not _are_finite(self.mean):
            raise UsageError(f"--mean cannot be {self.mean!r}. Give finite numbers.")
        if self.std is not None and not (_are_finite(self.std) and np.all(self.std)):
            raise UsageError(f"--std cannot be {self.std!r}. Give finite numbers other than 0.")
        if self.resize not in (None, *get_args(Resizing)):
            hint = suggest(str(self.resize), get_args(Resizing))
            raise UsageError(f"--resize cannot be {self.resize!r}. {hint}")

    @property
    def normalizes(self) -> bool:
        return self.mean is not None or self.std is not None


def _are_finite(numbers: object) -> bool:
    values = np.asarray(numbers)
    return values.dtype.kind in "iuf" and bool(np.isfinite(values).all())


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
