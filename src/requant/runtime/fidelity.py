"""How far quantized values are from float ones."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from requant.data import Samples
from requant.ir import Array, Batch
from requant.runtime.base import Runtime, laid_out, run_real
from requant.runtime.streams import real_outputs

EXACT_DB = 200.0
"""What no error at all is reported as, since JSON has no infinity."""


@dataclass(frozen=True)
class Energy:
    """Sums of squares, of the reference and of the difference from it. They merge by addition."""

    signal: float = 0.0
    noise: float = 0.0

    @staticmethod
    def between(reference: Array, actual: Array) -> "Energy":
        wanted = reference.astype(np.float64).ravel()
        with np.errstate(invalid="ignore", over="ignore"):
            error = actual.ravel() - wanted
            return Energy(float(wanted @ wanted), float(error @ error))

    def __add__(self, other: "Energy") -> "Energy":
        return Energy(self.signal + other.signal, self.noise + other.noise)

    @property
    def sqnr_db(self) -> float:
        if self.noise == 0:
            return EXACT_DB
        if not (self.signal > 0 and math.isfinite(self.noise)):
            return -EXACT_DB
        return max(min(10 * math.log10(self.signal / self.noise), EXACT_DB), -EXACT_DB)


@dataclass(frozen=True)
class Deviation:
    """The error of one output. Refinement, the summary and `compare` all go by this measure."""

    energy: Energy
    largest: float

    def merge(self, other: "Deviation") -> "Deviation":
        return Deviation(self.energy + other.energy, max(self.largest, other.largest))


def deviations(expected: Batch, actual: Batch) -> Iterator[tuple[str, Deviation]]:
    """For each output, from the real values that the two models give on some samples."""
    for port, values in actual.items():
        gap = np.abs(np.nan_to_num(values.astype(np.float32) - expected[port]))
        yield port, Deviation(Energy.between(expected[port], values), float(gap.max(initial=0)))


class ModelPair:
    """A quantized model beside its float original. `twins` names each output's counterpart."""

    def __init__(self, reference: Runtime, quantized: Runtime, twins: Mapping[str, str]) -> None:
        self._reference, self._quantized, self._twins = reference, quantized, twins

    def run(self, batch: Batch, first: int = 0) -> tuple[Batch, Batch]:
        """The real values that each gives, by the quantized model's ports and in its layout."""
        given = self._reference.inputs
        floats = run_real(self._reference, batch, given, first)
        return self._matched(floats, run_real(self._quantized, batch, given, first))

    def on(self, samples: Samples, size: int | None = None) -> Iterator[tuple[Batch, Batch]]:
        """As `run`, on a choice of samples."""
        both = (real_outputs(each, samples, size) for each in (self._reference, self._quantized))
        return map(self._matched, *both)

    def _matched(self, floats: Batch, actual: Batch) -> tuple[Batch, Batch]:
        types = self._quantized.outputs
        expected = {
            port: laid_out(floats[twin], types[port].shape) for port, twin in self._twins.items()
        }
        return expected, {port: actual[port] for port in expected}
