"""The page about a model just quantized."""

from dataclasses import replace
from functools import partial

from requant.analysis.compare import compare_models
from requant.analysis.report import render_report
from requant.api.measuring import measurable
from requant.api.result import Summary
from requant.data import Samples
from requant.lowering import ARITHMETICS
from requant.quantizer.pipeline import Quantized
from requant.runtime.floating import FloatRunner
from requant.runtime.runner import Runner
from requant.support.diagnostics import collect_remarks
from requant.support.errors import ModelError
from requant.targets.catalog import find_target


def report_on(
    quantized: Quantized, samples: Samples, summary: Summary, title: str, threads: int | None
) -> str:
    """The first entry point, layer by layer, with what was said in making it."""
    source, graph = measurable(quantized, 0)
    if not graph.outputs:
        raise ModelError("No output has a fixed shape to measure. Leave --report out.")
    arithmetic = ARITHMETICS[find_target(summary.target).like]
    with collect_remarks():
        runtime = Runner(graph, arithmetic, threads=threads)
        comparison = compare_models(source, partial(FloatRunner, threads=threads), runtime, samples)
    return render_report(replace(comparison, notes=summary.notes, warnings=summary.warnings), title)
