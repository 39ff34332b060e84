"""The outputs of a quantized model beside the float model's, on the same samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from requant.analysis.programs import Program
from requant.errors import ModelError
from requant.execute.error import Energy, real, stored
from requant.execute.shards import map_shards
from requant.formats.samples import Samples
from requant.ir import Array, Batch, Shape, TensorType


@dataclass(frozen=True)
class OutputFigures:
    name: str
    sqnr_db: float
    largest_error: float


@dataclass
class OutputTally:
    """What some samples showed. `classes` holds each model's top class on the first output."""

    energies: dict[str, Energy] = field(default_factory=dict)
    largest: dict[str, float] = field(default_factory=dict)
    classes: list[Array] = field(default_factory=list)

    def merge(self, other: "OutputTally") -> None:
        for port, energy in other.energies.items():
            self.energies[port] = self.energies.get(port, Energy()) + energy
            self.largest[port] = max(self.largest.get(port, 0.0), other.largest[port])
        self.classes += other.classes

    @property
    def errors(self) -> tuple[OutputFigures, ...]:
        return tuple(
            OutputFigures(port, energy.sqnr_db, self.largest[port])
            for port, energy in self.energies.items()
        )


def pair_ports(
    reference: Mapping[str, TensorType], quantized: Mapping[str, TensorType], kind: str
) -> dict[str, str]:
    """For each port of the quantized model, the float model's: by name, or else by position."""
    if quantized.keys() <= reference.keys():
        pairs = {port: port for port in quantized}
    else:
        pairs = dict(zip(quantized, reference, strict=False))
    fit = all(quantized[ours].size == reference[theirs].size for ours, theirs in pairs.items())
    if not fit or len(pairs) != len(quantized):
        sides = (
            ", ".join(f"{port} {list(type.shape)}" for port, type in side.items())
            for side in (reference, quantized)
        )
        raise ModelError(
            "The models' {} differ: {} in the float one, {} in the quantized one. ".format(
                kind, *sides
            )
            + "Compare a model with the one that it was made from."
        )
    return pairs


def laid_out(batch: Array, shape: Shape) -> Array:
    """A batch of a tensor, in the shape that the other model gives it: NHWC or NCHW."""
    if batch.shape[1:] != shape and batch.ndim == 5:
        for order in ((0, 1, 3, 4, 2), (0, 1, 4, 2, 3)):
            if batch.transpose(order).shape[1:] == shape:
                return np.ascontiguousarray(batch.transpose(order))
    return batch.reshape(len(batch), *shape)


def feed(
    batch: Batch, reference: Mapping[str, TensorType], quantized: Mapping[str, TensorType]
) -> Batch:
    """Samples for the float model's inputs, as the quantized one's take them."""
    pairs = pair_ports(reference, quantized, "inputs")
    values = {port: real(batch[port], type) for port, type in reference.items()}
    return {
        port: stored(laid_out(values[pairs[port]], type.shape), type)
        for port, type in quantized.items()
    }


def tally_outputs(
    reference: Program, quantized: Program, samples: Samples, label: str
) -> OutputTally:
    pair_ports(reference.inputs, quantized.inputs, "inputs")
    pairs = pair_ports(reference.outputs, quantized.outputs, "outputs")
    keeps_classes = samples.rows_per_run if samples.all_labels is not None else 0
    total = OutputTally()
    for tally in map_shards(
        partial(_Both, reference, quantized, pairs, keeps_classes), samples, label
    ):
        total.merge(tally)
    return total


class _Both:
    def __init__(
        self, reference: Program, quantized: Program, pairs: Mapping[str, str], rows: int
    ) -> None:
        self._reference, self._quantized = reference, quantized
        self._run_reference, self._run_quantized = reference.start(), quantized.start()
        self._pairs, self._rows = pairs, rows

    def __call__(self, batch: Batch, first: int) -> OutputTally:
        wanted = self._run_reference(batch, first)
        given = self._run_quantized(
            feed(batch, self._reference.inputs, self._quantized.inputs), first
        )
        tally = OutputTally()
        for port, twin in self._pairs.items():
            actual = real(given[port], self._quantized.outputs[port])
            expected = laid_out(real(wanted[twin], self._reference.outputs[twin]), actual.shape[1:])
            tally.energies[port] = Energy.between(expected, actual)
            gap = np.abs(np.nan_to_num(actual.astype(np.float32) - expected))
            tally.largest[port] = float(gap.max(initial=0))
            if self._rows and not tally.classes and actual[0].size % self._rows == 0:
                rows = len(actual) * self._rows
                tally.classes = [np.stack([_top(expected, rows), _top(actual, rows)])]
        return tally


def _top(scores: Array, rows: int) -> Array:
    """A single score is the probability of class 1."""
    scores = scores.reshape(rows, -1)
    if scores.shape[1] > 1:
        return np.asarray(scores.argmax(axis=1), np.int32)
    return np.asarray(scores[:, 0] > 0.5 if scores.dtype.kind == "f" else scores[:, 0], np.int32)
