"""Top-1 accuracy: which output holds the classes, and how often each model picks the label."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from requant.ir import Array, TensorType
from requant.runtime.base import Ports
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
