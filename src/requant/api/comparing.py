"""Holding a quantized model against the float one that it was made from."""

from dataclasses import replace
from pathlib import Path

from requant.analysis.compare import Comparison, compare_programs
from requant.analysis.inventory import has_codes, signature_keys
from requant.analysis.plausibility import check_samples
from requant.analysis.programs import GraphProgram
from requant.analysis.report import render_report
from requant.api.feeding import with_codes_decoded
from requant.api.models import ModelLike, as_model, as_program
from requant.api.paths import as_path, check_outputs
from requant.data import SamplesLike, open_samples
from requant.ir import Graph, Model
from requant.options import (
    CompareOptions,
    RuntimeOptions,
)
from requant.passes import simplify
from requant.quantizer.masks import tame_masks
from requant.runtime.program import DEFAULT_LIKE, Program
from requant.runtime.shards import on_cluster
from requant.support.diagnostics import collect_remarks, note, warn
from requant.support.files import write_file


def compare(
    float_model: ModelLike,
    quantized_model: ModelLike,
    samples: SamplesLike,
    **keywords: object,
) -> Comparison:
    """The error of each output and layer, and top-1 accuracy if the samples have labels.

    `inputs` and `outputs` cut the float model, as they did when the other was made.
    """
    options = CompareOptions.of(keywords)
    check_outputs([options.report], [float_model, quantized_model, samples, options.labels])
    with collect_remarks() as remarks, on_cluster(options.scheduler):
        source = as_model(float_model, options)
        quantized = as_program(quantized_model, _for_both(float_model, quantized_model, options))
        signature = options.signature or _same_entry_point(source, quantized)
        comparison = _compare(source, signature, quantized, samples, options)
    comparison = replace(comparison, notes=tuple(remarks.notes), warnings=tuple(remarks.warnings))
    if options.report:
        title = (as_path(quantized_model) or Path(source.source)).name
        write_file(options.report, render_report(comparison, title).encode())
    return comparison


def _for_both(
    float_model: ModelLike, quantized_model: ModelLike, options: RuntimeOptions
) -> RuntimeOptions:
    """Shapes are in the source's layout, so they hold only for a file of the same format."""
    first, second = as_path(float_model), as_path(quantized_model)
    is_alike = first and second and first.suffix.lower() == second.suffix.lower()
    shapes = options.input_shape if is_alike else {}
    return replace(options, input_shape=shapes, inputs=(), outputs=())


def _same_entry_point(source: Model, quantized: Program) -> str | None:
    """Another tool may have put the signatures in another order."""
    keys = signature_keys(source)
    key = quantized.signature if quantized.signature in keys else keys[0]
    if len(keys) > 1:
        note(f"These figures are for the signature {key}. --signature picks another.")
    return key


def _compare(
    source: Model,
    signature: str | None,
    quantized: Program,
    samples: SamplesLike,
    options: RuntimeOptions,
) -> Comparison:
    graph = simplify(source.graph(signature))
    like = _reference_arithmetic(graph, quantized)
    opened = open_samples(samples, graph.input_types, options, signature)
    opened = with_codes_decoded(opened, quantized.inputs)
    check_samples(graph, opened)
    with collect_remarks():  # an attention mask's huge constant is no part of the signal
        graph = tame_masks(graph, opened)
    reference = GraphProgram.of(graph, like, options.threads)
    return compare_programs(reference, quantized, opened)


def _reference_arithmetic(graph: Graph, quantized: Program) -> str | None:
    """Two integer models share one, or the runtimes' differences would pass for theirs."""
    if not has_codes(graph):
        return None
    if not isinstance(quantized, GraphProgram):
        return DEFAULT_LIKE
    if not has_codes(quantized.graph):
        warn("The first model is quantized, and the second is not. Name the float one first.")
    return quantized.like
