"""Holding a quantized model against the float one that it was made from."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

from requant.analysis.compare import Comparison, compare_programs
from requant.analysis.inventory import has_codes, signature_keys
from requant.analysis.plausibility import check_samples
from requant.analysis.programs import GraphProgram
from requant.api.feeding import with_codes_decoded
from requant.api.keywords import Keywords, WorkKeywords, given, sample_options
from requant.api.models import ModelLike, as_model, as_program
from requant.api.paths import as_path, check_outputs
from requant.data import SamplesLike, open_samples
from requant.ir import Graph, Model
from requant.passes import simplify
from requant.quantizer.masks import tame_masks
from requant.runtime.program import DEFAULT_LIKE, Like, Program
from requant.runtime.shards import on_cluster
from requant.support.diagnostics import collect_remarks, note, warn
from requant.support.files import PathLike, write_file


def compare(
    float_model: ModelLike,
    quantized_model: ModelLike,
    samples: SamplesLike,
    *,
    like: Like | None = None,
    signature: str | None = None,
    report: PathLike | None = None,
    **options: Unpack[WorkKeywords],
) -> Comparison:
    """The error of each output and layer, and top-1 accuracy if the samples have labels.

    `inputs` and `outputs` cut the float model, as they did when the other was made.
    """
    keywords = given(options, WorkKeywords)
    check_outputs([report], [float_model, quantized_model, samples, keywords.get("labels")])
    with collect_remarks() as remarks, on_cluster(keywords.get("scheduler")):
        source = as_model(float_model, keywords)
        for_both = _for_both(float_model, quantized_model, keywords)
        quantized = as_program(quantized_model, like, signature, for_both)
        signature = signature or _same_entry_point(source, quantized)
        comparison = _compare(source, signature, quantized, samples, keywords)
    comparison = replace(comparison, notes=tuple(remarks.notes), warnings=tuple(remarks.warnings))
    if report is not None:
        from requant.analysis.report import render_report

        title = (as_path(quantized_model) or Path(source.source)).name
        write_file(Path(report), render_report(comparison, title).encode())
    return comparison


def _for_both(float_model: ModelLike, quantized_model: ModelLike, keywords: Keywords) -> Keywords:
    """Shapes are in the source's layout, so they hold only for a file of the same format."""
    first, second = as_path(float_model), as_path(quantized_model)
    keys = ["threads", "keep_layout"]
    if first and second and first.suffix.lower() == second.suffix.lower():
        keys.append("input_shape")
    return {key: keywords[key] for key in keys if key in keywords}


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
    keywords: Keywords,
) -> Comparison:
    graph = simplify(source.graph(signature))
    like = _reference_arithmetic(graph, quantized)
    opened = open_samples(samples, graph.input_types, sample_options(keywords), signature)
    opened = with_codes_decoded(opened, quantized.inputs)
    check_samples(graph, opened)
    with collect_remarks():  # an attention mask's huge constant is no part of the signal
        graph = tame_masks(graph, opened)
    reference = GraphProgram.of(graph, like, keywords.get("threads"))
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
