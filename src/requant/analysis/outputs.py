"""The outputs of a quantized model beside the float model's, on the same samples."""

from dataclasses import dataclass
from functools import partial

from requant.analysis.accuracy import Accuracy, Choices, choose, measure_accuracy, scoring_output
from requant.data import Samples
from requant.ir import Array, Batch
from requant.runtime.base import Runtime
from requant.runtime.fidelity import Deviation, ModelPair, deviations
from requant.runtime.observers import merged
from requant.runtime.ports import pair_ports
from requant.runtime.shards import map_shards


@dataclass(frozen=True)
class OutputFigures:
    name: str
    sqnr_db: float
    largest_error: float


def measure_outputs(
    reference: Runtime,
    quantized: Runtime,
    samples: Samples,
    title: str,
    labels: Array | None = None,
) -> tuple[tuple[OutputFigures, ...], Accuracy | None]:
    """The error of each output, and with `labels` the accuracy of the one that holds classes."""
    pair_ports(reference.inputs, quantized.inputs, "inputs")
    twins = pair_ports(reference.outputs, quantized.outputs, "outputs")
    per_run = samples.rows_per_run
    scores = None if labels is None else scoring_output(quantized.outputs, labels, per_run)
    task = partial(_measure_shard, ModelPair(reference, quantized, twins), scores, per_run)
    errors, choices = dict[str, Deviation](), list[Choices]()
    for more_errors, more_choices in map_shards(task, samples, title):
        errors = merged([*errors.items(), *more_errors])
        choices += more_choices
    figures = (OutputFigures(port, e.energy.sqnr_db, e.largest) for port, e in errors.items())
    top1 = measure_accuracy(labels, choices) if labels is not None and choices else None
    return tuple(figures), top1


def _measure_shard(
    pair: ModelPair, scores: str | None, rows_per_run: int, batch: Batch, first: int
) -> tuple[list[tuple[str, Deviation]], list[Choices]]:
    expected, actual = pair.run(batch, first)
    errors = list(deviations(expected, actual))
    if scores is None:
        return errors, []
    rows = len(actual[scores]) * rows_per_run
    return errors, [choose(expected[scores].reshape(rows, -1), actual[scores].reshape(rows, -1))]
