"""A quantized model beside its float original: outputs, accuracy, layers, and what to do."""

from dataclasses import dataclass
from typing import Literal

from requant.analysis.diagnosis import Finding, diagnose, worst_layers
from requant.analysis.figures import LayerFigures
from requant.analysis.layers import measure_layers
from requant.analysis.matching import match_values
from requant.analysis.outputs import BY_CHANCE, Accuracy, OutputFigures, measure_outputs
from requant.data import Samples
from requant.ir import Graph
from requant.runtime.base import Runtime, RuntimeFactory, pair_ports
from requant.runtime.graph import GraphRuntime
from requant.support.diagnostics import note

Verdict = Literal["good", "fair", "poor"]

_GOOD_DB, _FAIR_DB = 25.0, 15.0
_LOST_DB = 10.0
_GOOD_POINTS, _FAIR_POINTS = 1.0, 3.0


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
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


def compare_models(
    reference: Graph, load: RuntimeFactory, quantized: Runtime, samples: Samples
) -> Comparison:
    """`load` runs `reference`. Layers are compared too, where `quantized` runs a graph."""
    if isinstance(quantized, GraphRuntime):
        reference = _with_outputs_of(reference, quantized.graph)
    title = "Comparing outputs"
    outputs, top1 = measure_outputs(load(reference), quantized, samples, title, samples.labels)
    layers: tuple[LayerFigures, ...] = ()
    layer_samples = 0
    if isinstance(quantized, GraphRuntime):
        layers, layer_samples = measure_layers(reference, load, quantized, samples)
    if not layers:
        note("No inner layer could be paired with the float model's, so only outputs are shown.")
    verdict, headline = _verdict(outputs, top1, layers)
    findings = diagnose(layers, verdict == "good")
    count = len(samples.rows)
    return Comparison(verdict, headline, count, layer_samples, outputs, top1, findings, layers)


def _with_outputs_of(reference: Graph, quantized: Graph) -> Graph:
    """The float model with the quantized one's outputs, where those were split or cut."""
    ours, theirs = quantized.output_types, reference.output_types
    is_cut = any(port not in theirs and port in reference.by_name for port in ours)
    sizes = [sorted(type.size for type in side.values()) for side in (ours, theirs)]
    if not is_cut and sizes[0] == sizes[1]:
        return reference
    inputs = pair_ports(reference.input_types, quantized.input_types, "inputs")
    twins = match_values(reference, quantized, inputs)
    if not all(value in twins for value in quantized.outputs.values()):
        return reference
    return reference.with_outputs({port: twins[y] for port, y in quantized.outputs.items()})


def _verdict(
    outputs: tuple[OutputFigures, ...], top1: Accuracy | None, layers: tuple[LayerFigures, ...]
) -> tuple[Verdict, str]:
    worst = min(outputs, key=lambda output: output.sqnr_db)
    which = f"The worst output, {worst.name}," if len(outputs) > 1 else "The output"
    headline = f"{which} is {worst.sqnr_db:.1f} dB from float."
    verdict = _grade(worst.sqnr_db >= _GOOD_DB, worst.sqnr_db >= _FAIR_DB)
    if top1 and top1.float > BY_CHANCE:  # accuracy says more than SQNR
        lost = round(100 * (top1.float - top1.quantized), 6)
        verdict = _grade(lost <= _GOOD_POINTS, lost <= _FAIR_POINTS)
        headline = f"Top-1 goes from {top1.float:.1%} to {top1.quantized:.1%}. {headline}"
    for own, layer in worst_layers(layers)[:1]:
        if own < _LOST_DB:
            return "poor", f"{headline} The layer {layer.name} is all but lost."
    return verdict, headline


def _grade(is_good: bool, is_fair: bool) -> Verdict:
    return "good" if is_good else "fair" if is_fair else "poor"
