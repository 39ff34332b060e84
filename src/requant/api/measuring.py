"""A model just quantized beside its source, on the calibration samples."""

from collections.abc import Sequence
from dataclasses import replace

from requant.analysis.compare import Comparison, compare_programs
from requant.analysis.inventory import signature_keys
from requant.analysis.outputs import tally_outputs
from requant.analysis.programs import GraphProgram
from requant.api.destination import MEASURED_SAMPLES
from requant.api.result import Measurement, Summary
from requant.diagnostics import collect_remarks
from requant.formats.samples import Samples
from requant.ir import DType, Graph
from requant.quantize.pipeline import Quantized
from requant.targets.base import Target
from requant.targets.catalog import find_target, suffix_for


def measure_outputs(
    quantized: Quantized, samples: Sequence[Samples], target: Target, threads: int | None
) -> tuple[Measurement, ...]:
    """One for each entry point that has samples."""
    keys, measurements = signature_keys(quantized.model), []
    for index, own in enumerate(samples):
        graph, some = quantized.model.graphs[index], own.spread(MEASURED_SAMPLES)
        like = None if _is_quick_in_litert(graph, target) else target.like
        reference = GraphProgram.of(quantized.source.graphs[index], None, threads)
        tally = tally_outputs(reference, GraphProgram.of(graph, like, threads), some, "Checking")
        measurements.append(
            Measurement(keys[index], tally.errors, len(some.rows), like or "LiteRT")
        )
    return tuple(measurements)


def measure_for_report(
    quantized: Quantized, samples: Samples, summary: Summary, threads: int | None
) -> Comparison:
    """The first entry point, layer by layer, with what was said in making it."""
    reference = GraphProgram.of(quantized.source.graph(), None, threads)
    program = GraphProgram.of(quantized.model.graph(), find_target(summary.target).like, threads)
    with collect_remarks():
        comparison = compare_programs(reference, program, samples)
    return replace(comparison, notes=summary.notes, warnings=summary.warnings)


def _is_quick_in_litert(graph: Graph, target: Target) -> bool:
    """LiteRT then spares us generating code. Its 16-bit kernels are slow."""
    is_wide = any(value.dtype is DType.INT16 for value in graph.values())
    return suffix_for(None, target.name) == ".tflite" and not is_wide
