"""The outputs of a quantized model beside the float model's: their error, and top-1 accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from requant.data import Samples
from requant.ir import Array, Batch, TensorType
from requant.runtime.base import Ports, Runtime, pair_ports
from requant.runtime.fidelity import Deviation, ModelPair, deviations
from requant.runtime.observers import merged
from requant.runtime.shards import map_shards
from requant.support.diagnostics import note, warn

BY_CHANCE = 0.2
"""A float model that gets no more right than this has labels that do not belong to it."""

Choices = Array
"""A row for each model and a column for each sample: a class, or as a float its only score."""


@dataclass(frozen=True)
class Flip:
    """A sample on whose class the two models disagree."""

    sample: int
    label: int
    float: int
    quantized: int


@dataclass(frozen=True)
class Accuracy:
    """Shares of the samples whose top class is their label."""

    quantized: float
    agreement: float
    """The share on which the two models give the same class."""
    flipped: tuple[Flip, ...]
    float: float  # last, since it hides the type of that name


def scoring_output(outputs: Ports, labels: Array, rows_per_run: int) -> str | None:
    """The first output that is a list of scores long enough for the labels, or else the first."""
    highest = int(labels.max())
    classes = {port: _classes(type, rows_per_run) for port, type in outputs.items()}
    possible = [port for port, count in classes.items() if count > min(highest, 2)]
    if not possible:
        note("No output holds a score for each class, so the labels are not used.")
        return None

    def unlikeness(port: str) -> tuple[bool, bool]:
        return classes[port] <= highest, classes[port] not in outputs[port].shape

    port = min(possible, key=unlikeness)
    if classes[port] <= highest:
        warn(f"The labels run up to {highest}, but {port} has {classes[port]} classes. Check them.")
    if len(outputs) > 1:
        note(f"Top-1 is that of the output {port}.")
    return port


def _classes(type: TensorType, rows_per_run: int) -> int:
    """How many classes an output can tell apart. One score tells two; an integer is a class."""
    width, rest = divmod(type.size, rows_per_run)
    if rest or width != 1:
        return 0 if rest else width
    return 2 if type.dtype.is_float or type.quantization else 2**31


def choose(wanted: Array, actual: Array) -> Choices:
    """From each model's scores, a row for each sample."""
    both = np.stack([wanted, actual])
    return np.asarray(both.argmax(axis=2) if both.shape[2] > 1 else both[..., 0])


def measure_accuracy(labels: Array, choices: Sequence[Choices]) -> Accuracy:
    both = np.concatenate(choices, axis=1)[:, : len(labels)]
    if both.dtype.kind == "f":
        is_probability = 0 <= both[0].min() <= both[0].max() <= 1
        both = both > (0.5 if is_probability else 0)
    floats, ours = both
    flipped = tuple(
        Flip(int(i), int(labels[i]), int(floats[i]), int(ours[i]))
        for i in np.flatnonzero(floats != ours)
    )
    right, shifted = (float(np.mean(floats == labels + shift)) for shift in (0, 1))
    if shifted > max(4 * right, BY_CHANCE):
        warn(
            f"The float model agrees with {right:.1%} of the labels, but with {shifted:.1%} when "
            "they are raised by 1. If its class 0 is the background, add 1 to the labels."
        )
    return Accuracy(float(np.mean(ours == labels)), 1 - len(flipped) / len(labels), flipped, right)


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
