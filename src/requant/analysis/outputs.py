"""The outputs of a quantized model beside the float model's, on the same samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from requant.analysis.accuracy import Choices, choose
from requant.analysis.ports import feed, laid_out, pair_ports
from requant.data import Samples
from requant.ir import Batch
from requant.runtime.fidelity import Energy, real
from requant.runtime.program import Program
from requant.runtime.shards import map_shards


@dataclass(frozen=True)
class OutputFigures:
    name: str
    sqnr_db: float
    largest_error: float


@dataclass
class OutputTally:
    """What some samples showed."""

    energies: dict[str, Energy] = field(default_factory=dict)
    largest: dict[str, float] = field(default_factory=dict)
    choices: list[Choices] = field(default_factory=list)

    def merge(self, other: "OutputTally") -> None:
        for port, energy in other.energies.items():
            self.energies[port] = self.energies.get(port, Energy()) + energy
            self.largest[port] = max(self.largest.get(port, 0.0), other.largest[port])
        self.choices += other.choices

    @property
    def errors(self) -> tuple[OutputFigures, ...]:
        return tuple(
            OutputFigures(port, energy.sqnr_db, self.largest[port])
            for port, energy in self.energies.items()
        )


def tally_outputs(
    reference: Program, quantized: Program, samples: Samples, label: str, scores: str | None = None
) -> OutputTally:
    """`scores` names an output of the quantized model, whose choice of class is wanted too."""
    pair_ports(reference.inputs, quantized.inputs, "inputs")
    pairs = pair_ports(reference.outputs, quantized.outputs, "outputs")
    both = partial(_Both, reference, quantized, pairs, scores, samples.rows_per_run)
    total = OutputTally()
    for tally in map_shards(both, samples, label):
        total.merge(tally)
    return total


class _Both:
    def __init__(
        self,
        reference: Program,
        quantized: Program,
        pairs: Mapping[str, str],
        scores: str | None,
        rows_per_run: int,
    ) -> None:
        self._reference, self._quantized = reference, quantized
        self._run_reference, self._run_quantized = reference.start(), quantized.start()
        self._pairs, self._scores, self._rows_per_run = pairs, scores, rows_per_run

    def __call__(self, batch: Batch, first: int) -> OutputTally:
        reference, quantized = self._reference, self._quantized
        floats = self._run_reference(batch, first)
        codes = self._run_quantized(feed(batch, reference.inputs, quantized.inputs), first)
        tally = OutputTally()
        for port, twin in self._pairs.items():
            actual = real(codes[port], quantized.outputs[port])
            wanted = laid_out(real(floats[twin], reference.outputs[twin]), actual.shape[1:])
            tally.energies[port] = Energy.between(wanted, actual)
            gap = np.abs(np.nan_to_num(actual.astype(np.float32) - wanted))
            tally.largest[port] = float(gap.max(initial=0))
            if port == self._scores:
                rows = len(actual) * self._rows_per_run
                tally.choices.append(choose(wanted.reshape(rows, -1), actual.reshape(rows, -1)))
        return tally
