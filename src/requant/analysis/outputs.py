"""The outputs of a quantized model beside the float model's: their error, and top-1 accuracy."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from requant.analysis.drift import Drift, PeriodErrors, Periods
from requant.analysis.sample_checks import CURE
from requant.data import Samples
from requant.ir import Array, Batch, Graph, TensorType
from requant.runtime.base import Ports, Runtime, pair_ports
from requant.runtime.fidelity import ModelPair
from requant.runtime.measure import CellLayout, Errors, Moments, OutputFigures, find_parts
from requant.runtime.observers import merged
from requant.runtime.shards import map_shards
from requant.runtime.streams import for_results, over
from requant.support.diagnostics import note, warn

BY_CHANCE = 0.2
"""A float model that gets no more right than this has labels that do not belong to it."""
_MOST_CLASSES = 2**16
_CLEARLY = 0.15
"""How much of the way from chance to all right a trained model gets, at the least."""
_MOSTLY = 0.8
"""Where this share of the labels is one class, beating chance is too much to ask."""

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
    is_credible: bool
    """Whether the float model does as a trained one would on its own samples and labels."""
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


def choose(both: Array) -> Choices:
    """From each model's scores, a row for each sample."""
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
    by_chance = _by_chance(floats, labels)
    is_varied = np.bincount(np.unique(labels, return_inverse=True)[1]).max() < _MOSTLY * len(labels)
    needed = by_chance + _CLEARLY * (1 - by_chance) if is_varied else 0
    is_credible = right > max(needed, BY_CHANCE)
    if _follows_text_order(floats, labels):
        is_credible = False
        warn(
            "The float model numbers the classes in the text order of their names: 0, 1, 10, 11, 2 "
            "and so on. Give each sample's number in that order with --labels."
        )
    elif not is_credible:
        warn(f"The float model agrees with only {right:.1%} of the labels. Check them. {CURE}")
    quantized, agreement = float(np.mean(ours == labels)), 1 - len(flipped) / len(labels)
    return Accuracy(quantized, agreement, flipped, is_credible, right)


def _by_chance(answers: Array, labels: Array) -> float:
    """The share that these answers would get right in any order."""
    classes, counts = np.unique(labels, return_counts=True)
    answered = Counter(answers.tolist())
    return float(counts @ [answered[each] for each in classes.tolist()]) / len(labels) ** 2


def _follows_text_order(answers: Array, labels: Array) -> bool:
    """The labels may lack some of the classes, or may not start at 0."""
    needed = max(1.5 * float(np.mean(answers == labels)), 0.5)
    present = np.unique(labels)
    for classes in (present, np.arange(min(present[-1], _MOST_CLASSES) + 1)):
        numbers = np.searchsorted(np.sort(classes.astype(str)), labels.astype(str))
        if np.mean(answers == numbers) > needed:
            return True
    return False


@dataclass(frozen=True)
class Regression:
    """The root of the mean squared difference from real-valued labels."""

    output: str
    quantized: float
    baseline: float
    """That of always answering the labels' mean."""
    float: float  # last, since it hides the type of that name


def _predicting_output(outputs: Ports, targets: Array, rows_per_run: int) -> str | None:
    width = targets[0].size * rows_per_run
    port = next((port for port, type in outputs.items() if type.size == width), None)
    if port is None:
        note("No output has a value for each of a sample's labels, so they are not used.")
    return port


def _measure_regression(output: str, targets: Array, answers: Sequence[Array]) -> Regression:
    wanted = targets.reshape(len(targets), -1).astype(np.float64)
    floats, ours = np.concatenate(answers, axis=1)[:, : len(wanted)]

    def rmse(found: Array) -> float:
        return float(np.sqrt(np.mean(np.square(found - wanted))))

    return Regression(output, rmse(ours), rmse(wanted.mean(axis=0)), rmse(floats))


def measure_outputs(
    graph: Graph,
    reference: Runtime,
    quantized: Runtime,
    samples: Samples,
    watch: Callable[[Batch, Batch], None] | None = None,
) -> tuple[tuple[OutputFigures, ...], Accuracy | None, Regression | None, tuple[Drift, ...]]:
    """The error of each output of `graph`, and with labels how well both models answer them.

    `watch` is shown both models' outputs, shard by shard and in order.
    """
    samples = samples.steps(range(len(samples))) if samples.stream_starts else samples
    periods = Periods.of(samples) if samples.stream_starts else None
    reference, quantized = (over(for_results(each), samples) for each in (reference, quantized))
    pair_ports(reference.inputs, quantized.inputs, "inputs")
    twins = pair_ports(reference.outputs, quantized.outputs, "outputs")
    labels, targets, per_run = samples.labels, samples.targets, samples.rows_per_run
    scores = None if labels is None else scoring_output(quantized.outputs, labels, per_run)
    values = (
        None
        if targets is None or scores
        else _predicting_output(quantized.outputs, targets, per_run)
    )
    layouts = {
        port: CellLayout.of(graph.outputs[twins[port]], labels).in_shape(type.shape)
        for port, type in quantized.outputs.items()
    }
    pair, answer = ModelPair(reference, quantized, twins), scores or values
    wanted = [port for port in layouts if watch or port == answer]
    task = partial(_measure_shard, pair, layouts, periods, wanted)
    moments, errors, answers = dict[str, Moments](), dict[str, Errors](), list[Array]()
    in_time: dict[str, PeriodErrors] = {}
    for more_moments, more_errors, more_in_time, kept in map_shards(
        task, samples, "Comparing outputs"
    ):
        in_time = merged([*in_time.items(), *more_in_time.items()])
        moments = merged([*moments.items(), *more_moments.items()])
        errors = merged([*errors.items(), *more_errors.items()])
        if watch:
            watch(*kept)
        if answer:
            both = np.stack([side[answer] for side in kept])
            rows = both.reshape(2, both.shape[1] * per_run, -1)
            answers.append(choose(rows) if scores else rows)
    figures = tuple(
        OutputFigures.of(port, find_parts(layout, moments[port]), errors[port])
        for port, layout in layouts.items()
    )
    drift = tuple(
        periods.drift(port, each, variance)
        for port, each in in_time.items()
        if periods and (variance := moments[port].variance(range(len(layouts[port].sizes))))
    )
    if labels is not None and scores:
        return figures, measure_accuracy(labels, answers), None, drift
    if targets is not None and values:
        return figures, None, _measure_regression(values, targets, answers), drift
    return figures, None, None, drift


def _measure_shard(
    pair: ModelPair,
    layouts: Mapping[str, CellLayout],
    periods: Periods | None,
    wanted: Sequence[str],
    batch: Batch,
    first: int,
) -> tuple[dict[str, Moments], dict[str, Errors], dict[str, PeriodErrors], list[Batch]]:
    """The figures, and each model's values at the `wanted` ports."""
    expected, actual = pair.run(batch, first)
    moments = {port: Moments.of(each, expected[port]) for port, each in layouts.items()}
    errors = {port: Errors.of(each, expected[port], actual[port]) for port, each in layouts.items()}
    in_time = {
        port: periods.errors(expected[port], actual[port], first) for port in layouts if periods
    }
    kept = [{port: side[port] for port in wanted} for side in (expected, actual)]
    return moments, errors, in_time, kept
