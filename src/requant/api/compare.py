"""Holding a quantized model against the float one that it was made from."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from requant.analysis.compare import Comparison, compare_models
from requant.analysis.detection import Detecting
from requant.analysis.inventory import has_codes, signature_keys
from requant.analysis.report import render_report
from requant.analysis.sample_checks import check_samples
from requant.api.arguments import (
    ModelLike,
    as_model,
    as_path,
    as_runtime,
    check_outputs,
    with_codes_decoded,
    with_stated_scale,
)
from requant.api.streams import implied_pairs, open_for, port_pairs, with_pairs
from requant.data import SamplesLike, Source, read_source
from requant.data.boxes import read_boxes
from requant.ir import Graph, Model
from requant.lowering import LITERT_REFERENCE
from requant.options import (
    CompareOptions,
    RuntimeOptions,
)
from requant.passes import simplify
from requant.quantizer.masks import tame_masks
from requant.runtime.base import Runtime, RuntimeFactory
from requant.runtime.graph import GraphRuntime
from requant.runtime.litert import LiteRTRuntime
from requant.runtime.shards import on_cluster
from requant.runtime.streams import step_of, with_true_states
from requant.support import extras
from requant.support.diagnostics import collect_remarks, note, warn
from requant.support.files import write_file
from requant.targets.base import DEFAULT_SIGNATURE


def compare(
    float_model: ModelLike,
    quantized_model: ModelLike,
    samples: SamplesLike,
    **keywords: object,
) -> Comparison:
    """The error of each output and layer, and top-1 accuracy or mAP if there are labels.

    `inputs` and `outputs` cut the float model, as they did when the other was made.
    """
    options = with_stated_scale(CompareOptions.of(keywords), float_model)
    check_outputs([options.report], [float_model, quantized_model, samples, options.labels])
    with collect_remarks() as remarks, on_cluster(options.scheduler):
        source = as_model(float_model, options)
        reading = _for_both(float_model, quantized_model, options)
        quantized, key = as_runtime(quantized_model, reading)
        signature = options.signature or _same_entry_point(source, key)
        found = read_source(samples)
        if pairs := implied_pairs(source.graph(signature), found, signature):
            source = as_model(float_model, replace(options, state={**options.state, **pairs}))
        comparison = _compare(source, signature, quantized, found, options)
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
    is_one_graph = second and second.suffix.lower() != ".tflite"
    signature = None if is_one_graph else options.signature
    return replace(
        options, input_shape=shapes, inputs=(), outputs=(), state={}, signature=signature
    )


def _same_entry_point(source: Model, wanted: str | None) -> str | None:
    """Another tool may have put the signatures in another order."""
    keys = signature_keys(source)
    key = next(key for key in (wanted, DEFAULT_SIGNATURE, keys[0]) if key in keys)
    if len(keys) > 1:
        note(f"These figures are for the signature {key}. --signature picks another.")
    return key


def _compare(
    source: Model,
    signature: str | None,
    quantized: Runtime,
    samples: Source,
    options: CompareOptions,
) -> Comparison:
    boxes = None
    if isinstance(options.labels, Path) and options.labels.suffix.lower() == ".json":
        extras.require("pycocotools", extra="coco", purpose="mAP")
        boxes, options = read_boxes(options.labels, samples.files), replace(options, labels=None)
    graph = simplify(source.graph(signature))
    load = _reference_runtime(graph, step_of(quantized), options.threads)
    quantized = with_pairs(quantized, port_pairs(graph))
    opened = open_for(graph, samples, options, signature)
    opened = with_codes_decoded(opened, quantized.inputs)
    check_samples(graph, opened)
    opened = with_true_states(opened, graph, load)
    with collect_remarks():  # an attention mask's huge constant is no part of the signal
        graph = tame_masks(graph, opened)
    return compare_models(graph, load, quantized, opened, Detecting(options.detector, boxes))


def _reference_runtime(graph: Graph, quantized: Runtime, threads: int | None) -> RuntimeFactory:
    """Two integer models share an arithmetic, or its differences would pass for theirs."""
    if not has_codes(graph):
        return partial(LiteRTRuntime, threads=threads)
    if not isinstance(quantized, GraphRuntime):
        return partial(GraphRuntime, arithmetic=LITERT_REFERENCE, threads=threads)
    if not has_codes(quantized.graph):
        warn("The first model is quantized, and the second is not. Name the float one first.")
    return partial(GraphRuntime, arithmetic=quantized.arithmetic, threads=threads)
