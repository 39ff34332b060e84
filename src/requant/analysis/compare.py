"""A quantized model beside its float original: outputs, accuracy, layers, and what to do."""

from dataclasses import dataclass

import numpy as np

from requant.analysis.diagnosis import Finding, diagnose, worst_layers
from requant.analysis.layers import LayerFigures, measure_layers
from requant.analysis.matching import match_values
from requant.analysis.outputs import OutputFigures, pair_ports, tally_outputs
from requant.analysis.programs import GraphProgram, Program
from requant.diagnostics import note, warn
from requant.formats.samples import Samples
from requant.ir import Array

_GOOD_DB, _FAIR_DB = 25.0, 15.0
_LOST_DB = 10.0
_GOOD_POINTS, _FAIR_POINTS = 1.0, 3.0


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
    float: float


@dataclass(frozen=True)
class Comparison:
    verdict: str
    """"good", "fair" or "poor"."""
    headline: str
    samples: int
    layer_samples: int
    """Layers are measured on a spread of the samples."""
    outputs: tuple[OutputFigures, ...]
    top1: Accuracy | None
    findings: tuple[Finding, ...]
    layers: tuple[LayerFigures, ...]
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def compare_programs(reference: Program, quantized: Program, samples: Samples) -> Comparison:
    layers: tuple[LayerFigures, ...] = ()
    layer_samples = 0
    if isinstance(reference, GraphProgram) and isinstance(quantized, GraphProgram):
        reference = with_outputs_of(reference, quantized)
        layers, layer_samples = measure_layers(reference, quantized, samples)
    tally = tally_outputs(reference, quantized, samples, "Comparing outputs")
    if not layers:
        note("No inner layer could be paired with the float model's, so only outputs are shown.")
    labels = samples.labels
    top1 = None if labels is None or not tally.classes else _accuracy(labels, tally.classes)
    verdict, headline = _judge(tally.errors, top1, layers)
    findings = diagnose(layers, verdict == "good")
    count = len(samples.rows)
    return Comparison(verdict, headline, count, layer_samples, tally.errors, top1, findings, layers)


def with_outputs_of(reference: GraphProgram, quantized: GraphProgram) -> GraphProgram:
    """The float model with the quantized one's outputs, where those were split or cut."""
    ours, theirs = quantized.outputs.values(), reference.outputs.values()
    if sorted(type.size for type in ours) == sorted(type.size for type in theirs):
        return reference
    inputs = pair_ports(reference.inputs, quantized.inputs, "inputs")
    twins = match_values(reference.graph, quantized.graph, inputs)
    if not all(value in twins for value in quantized.graph.outputs.values()):
        return reference
    outputs = {port: twins[value] for port, value in quantized.graph.outputs.items()}
    return GraphProgram.of(reference.graph.with_outputs(outputs), reference.like, reference.threads)


def _accuracy(labels: Array, classes: list[Array]) -> Accuracy:
    floats, ours = np.concatenate(classes, axis=1)[:, : len(labels)]
    flipped = tuple(
        Flip(int(i), int(labels[i]), int(floats[i]), int(ours[i]))
        for i in np.flatnonzero(floats != ours)
    )
    right, shifted = (float(np.mean(floats == labels + shift)) for shift in (0, 1))
    if shifted > max(4 * right, 0.2):
        warn(
            f"The float model agrees with {right:.1%} of the labels, but with {shifted:.1%} when "
            "they are raised by 1. If its class 0 is the background, add 1 to the labels."
        )
    return Accuracy(float(np.mean(ours == labels)), 1 - len(flipped) / len(labels), flipped, right)


def _judge(
    outputs: tuple[OutputFigures, ...], top1: Accuracy | None, layers: tuple[LayerFigures, ...]
) -> tuple[str, str]:
    worst = min(outputs, key=lambda output: output.sqnr_db)
    which = f"The worst output, {worst.name}," if len(outputs) > 1 else "The output"
    headline = f"{which} is {worst.sqnr_db:.1f} dB from float."
    grade = (worst.sqnr_db < _GOOD_DB) + (worst.sqnr_db < _FAIR_DB)
    # Accuracy says more than SQNR, unless the labels plainly do not belong to the model.
    if top1 and top1.float > 0.2:
        points = 100 * (top1.float - top1.quantized)
        grade = (points > _GOOD_POINTS) + (points > _FAIR_POINTS)
        headline = f"Top-1 goes from {top1.float:.1%} to {top1.quantized:.1%}. {headline}"
    for own, layer in worst_layers(layers)[:1]:
        if own < _LOST_DB:
            grade = 2
            headline += f" The layer {layer.name} is all but lost."
    return ("good", "fair", "poor")[grade], headline
