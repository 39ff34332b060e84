"""A quantized model beside its float original: outputs, accuracy, layers, and what to do."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from requant.analysis.detection import Detecting, Detections, box_observer
from requant.analysis.diagnosis import Finding, diagnose, worst_layers
from requant.analysis.drift import Drift
from requant.analysis.figures import LayerFigures
from requant.analysis.layers import measure_layers
from requant.analysis.matching import match_values
from requant.analysis.outputs import Accuracy, Regression, measure_outputs
from requant.data import Samples
from requant.data.labels import Labels
from requant.ir import Graph
from requant.runtime.base import Runtime, RuntimeFactory, pair_ports
from requant.runtime.graph import GraphRuntime
from requant.runtime.measure import OutputFigures
from requant.runtime.streams import states_of, step_of, streamed
from requant.support.diagnostics import note
from requant.support.wording import counted

Verdict = Literal["good", "fair", "poor"]
_ORDER: tuple[Verdict, ...] = ("good", "fair", "poor")

_GOOD_DB, FAIR_DB = 25.0, 15.0
_LOST_DB = 10.0
_GOOD_POINTS, _FAIR_POINTS = 1.0, 3.0
_GOOD_GROWTH, _FAIR_GROWTH = 1.1, 1.5
_GOOD_SHARED, _FAIR_SHARED = 0.9, 0.75
_ENOUGH_DETECTIONS = 20
_LEAST_MAP50 = 0.05
_DOUBT = "The float model itself misses the labels, so they or the samples are misread."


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
    rmse: Regression | None = None
    drift: tuple[Drift, ...] = ()
    """For a model with state, each output's error against time."""
    detections: Detections | None = None


def compare_models(
    reference: Graph,
    load: RuntimeFactory,
    quantized: Runtime,
    samples: Samples,
    detecting: Detecting | None = None,
) -> Comparison:
    """`load` runs `reference`. Layers are compared too, where `quantized` runs a graph."""
    whole, step = reference, step_of(quantized)
    if isinstance(step, GraphRuntime):
        reference = _with_outputs_of(reference, step.graph)
    boxes = box_observer(whole, reference, load, quantized, samples, detecting or Detecting())
    if boxes:  # Folders of its pictures are no classes.
        samples = replace(samples, all_labels=Labels())
    original = streamed(load(reference), reference.states)
    watch = boxes.add if boxes else None
    outputs, top1, rmse, drift = measure_outputs(reference, original, quantized, samples, watch)
    detections = boxes.detections() if boxes else None
    layers: tuple[LayerFigures, ...] = ()
    layer_samples = 0
    if isinstance(step, GraphRuntime):
        layers, layer_samples = measure_layers(reference, load, step, states_of(quantized), samples)
    if not layers:
        note("No inner layer could be paired with the float model's, so only outputs are shown.")
    verdict, headline = _verdict(outputs, top1, rmse, layers)
    if detections:
        verdict, headline = _by_detections(detections, verdict, headline)
    findings = diagnose(layers, verdict == "good")
    count = len(samples.rows)
    return Comparison(
        verdict,
        headline,
        count,
        layer_samples,
        outputs,
        top1,
        findings,
        layers,
        rmse=rmse,
        drift=drift,
        detections=detections,
    )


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
    outputs: tuple[OutputFigures, ...],
    top1: Accuracy | None,
    rmse: Regression | None,
    layers: tuple[LayerFigures, ...],
) -> tuple[Verdict, str]:
    verdict, headline = _by_sqnr(outputs)
    if top1:
        headline = f"Top-1 goes from {top1.float:.1%} to {top1.quantized:.1%}. {headline}"
    if rmse:
        headline = f"RMSE goes from {rmse.float:.3g} to {rmse.quantized:.3g}. {headline}"
    # Labels say more than SQNR, if the float model knows them.
    if (top1 and not top1.is_credible) or (rmse and rmse.float > rmse.baseline):
        return "poor", f"{_DOUBT} {headline}"
    by_labels: Verdict | None = None
    if top1:
        lost = round(100 * (top1.float - top1.quantized), 6)
        by_labels = _grade(lost <= _GOOD_POINTS, lost <= _FAIR_POINTS)
    if rmse:
        growth = rmse.quantized / rmse.float if rmse.float else math.inf
        is_slight = rmse.quantized <= rmse.baseline * 10 ** (-_GOOD_DB / 20)
        by_labels = _grade(growth <= _GOOD_GROWTH or is_slight, growth <= _FAIR_GROWTH)
    # They vouch for one output, and not for the parts of it that they hardly feel.
    is_vouched_for = len(outputs) == 1 and not outputs[0].parts
    if by_labels:
        verdict = by_labels if is_vouched_for else max(verdict, by_labels, key=_ORDER.index)
    for cost, layer in worst_layers(layers):
        if cost < _GOOD_DB and (layer.own_sqnr_db or 0) < _LOST_DB:
            return "poor", f"{headline} The layer {layer.name} is all but lost."
    return verdict, headline


def _by_detections(found: Detections, verdict: Verdict, headline: str) -> tuple[Verdict, str]:
    """They say more than SQNR, most of which is about boxes that nobody will see."""
    survival = f"Of {counted(found.float, 'detection')} in float, {found.survived:,} survive."
    if found.map and found.map50:
        change = f"mAP goes from {found.map.float:.1%} to {found.map.quantized:.1%}. {survival}"
        if found.map50.float < _LEAST_MAP50:
            return "poor", f"{_DOUBT} {change}"
        lost = 100 * (found.map.float - found.map.quantized)
        return _grade(lost <= _GOOD_POINTS, lost <= _FAIR_POINTS), change
    if found.float < _ENOUGH_DETECTIONS:
        return verdict, f"{headline} {survival}"
    shared = 2 * found.survived / (found.float + found.quantized)
    return _grade(shared >= _GOOD_SHARED, shared >= _FAIR_SHARED), survival


def _by_sqnr(outputs: tuple[OutputFigures, ...]) -> tuple[Verdict, str]:
    rated = [(each.sqnr_db, each) for each in outputs if each.sqnr_db is not None]
    if not rated:
        is_exact = not any(each.largest_error for each in outputs)
        return _grade(
            is_exact, True
        ), "No output varies on these samples, so the error has no ratio."
    sqnr, worst = min(rated, key=lambda pair: pair[0])
    which = f"The output {worst.title}" if worst.part else "The output"
    which = f"The worst output, {worst.title}," if len(outputs) > 1 else which
    return _grade(sqnr >= _GOOD_DB, sqnr >= FAIR_DB), f"{which} is {sqnr:.1f} dB from float."


def _grade(is_good: bool, is_fair: bool) -> Verdict:
    return "good" if is_good else "fair" if is_fair else "poor"
