"""Making a model for a target."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from requant.analysis.explain import Explanation, explain_tensor
from requant.analysis.outputs import feed, tally_outputs
from requant.analysis.plausibility import check_samples
from requant.analysis.programs import GraphProgram
from requant.api.feeding import make_feed, samples_by_graph
from requant.api.keywords import (
    ConvertKeywords,
    Keywords,
    QuantizeKeywords,
    choice,
    dtype_of,
    fields_from,
    given,
)
from requant.api.models import ModelLike, as_model
from requant.api.result import (
    Measurement,
    Result,
    Summary,
    inventories,
    signature_keys,
    size_of,
    spelling,
)
from requant.diagnostics import Remarks, collect_remarks
from requant.errors import UsageError
from requant.execute.shards import on_cluster
from requant.files import PathLike, check_writable, write_file
from requant.formats.samples import Samples, SamplesLike
from requant.ir import Batch, DType, Graph, Model, TensorType
from requant.passes import set_io_types, to_signed
from requant.quantize.options import (
    ACTIVATION_TYPES,
    PORT_TYPES,
    WEIGHT_TYPES,
    Effort,
    QuantizeOptions,
)
from requant.quantize.pipeline import Quantized, quantize_model
from requant.quantize.recipe import Recipe, format_recipe, read_recipe
from requant.targets.base import Artifact, Target, WriteOptions
from requant.targets.catalog import check_source, find_target, suffix_for, target_for

_MEASURED_SAMPLES = 32
_TYPE_OPTIONS = {
    "activations": ACTIVATION_TYPES,
    "weights": WEIGHT_TYPES,
    "input_type": PORT_TYPES,
    "output_type": PORT_TYPES,
}


def quantize(
    model: ModelLike,
    samples: SamplesLike | None = None,
    output: PathLike | None = None,
    *,
    report: PathLike | None = None,
    save_recipe: PathLike | None = None,
    **options: Unpack[QuantizeKeywords],
) -> Result:
    """Turn a float or quantization-aware model into an integer one, and save it if `output`.

    The options are those of `requant quantize`, and override a recipe's. A model whose every range
    was trained needs no samples.
    """
    keywords = _with_recipe(given(options, QuantizeKeywords))
    target, writing = _destination(output, keywords)
    for path in filter(None, (report, save_recipe)):
        check_writable(Path(path))
    if report and samples is None:
        raise UsageError("--report shows the error on samples. Pass --samples too.")
    with collect_remarks() as remarks, on_cluster(keywords.get("scheduler")):
        quantized, opened = _quantize(model, samples, target, keywords)
        if opened:
            writing = replace(writing, feed=lambda inputs: _as_inputs(opened[0], inputs))
        artifact = target.write(quantized.model, writing)
        errors = _measure(quantized, opened, target, keywords)
    result = _result(model, quantized.model, target, artifact, writing, remarks, errors)
    page = report and _page(quantized, result, opened, keywords, Path(output or report).name)
    if output is not None:
        result.save(output)
    if report and page:
        write_file(Path(report), page.encode())
    if save_recipe:
        write_file(Path(save_recipe), _recipe_of(quantized, keywords).encode())
    return result


def convert(
    model: ModelLike, output: PathLike | None = None, **options: Unpack[ConvertKeywords]
) -> Result:
    """Give a model another format or other I/O types, and save it if `output`. Scales stay."""
    keywords = given(options, ConvertKeywords)
    target, writing = _destination(output, keywords)
    input_type, output_type = (
        dtype_of(keywords, key, PORT_TYPES) for key in ("input_type", "output_type")
    )
    with collect_remarks() as remarks:
        converted = as_model(model, keywords)
        check_source(converted, target.name)
        if writing.suffix == ".tflite" or DType.INT8 in (input_type, output_type):
            converted = converted.map(to_signed)
        converted = converted.map(lambda graph: set_io_types(graph, input_type, output_type))
        artifact = target.write(converted, writing)
    result = _result(model, converted, target, artifact, writing, remarks, ())
    if output is not None:
        result.save(output)
    return result


def explain(
    model: ModelLike,
    tensor: str,
    samples: SamplesLike | None = None,
    **options: Unpack[QuantizeKeywords],
) -> Explanation:
    """Why `quantize`, with these options, gives a tensor its type, scale and zero point."""
    keywords = _with_recipe(given(options, QuantizeKeywords))
    target = find_target(target_for(None, keywords.get("target")))
    with collect_remarks(), on_cluster(keywords.get("scheduler")):
        quantized, _ = _quantize(model, samples, target, keywords)
    return explain_tensor(quantized, tensor)


def quantize_options(keywords: Keywords) -> QuantizeOptions:
    settings = fields_from(keywords, QuantizeOptions)
    for key in _TYPE_OPTIONS.keys() & keywords.keys():
        settings[key] = dtype_of(keywords, key, _TYPE_OPTIONS[key])
    if "effort" in keywords:
        settings["effort"] = Effort(choice("effort", keywords["effort"], list(map(str, Effort))))
    return QuantizeOptions(**settings)


def _with_recipe(keywords: Keywords) -> Keywords:
    if "recipe" not in keywords:
        return keywords
    path = Path(keywords["recipe"])
    return {**read_recipe(path).options, **keywords, "recipe": path}


def _destination(output: PathLike | None, keywords: Keywords) -> tuple[Target, WriteOptions]:
    path = None if output is None else Path(output)
    name = target_for(path, keywords.get("target"))
    suffix = suffix_for(path, name)
    if keywords.get("single_rounding") and name != "tosa":
        raise UsageError(f"--single-rounding applies to the target tosa, not {name}.")
    if path is not None:
        check_writable(path, folder=not suffix)
    flags = fields_from(keywords, WriteOptions)
    for key in flags.keys() & _TYPE_OPTIONS.keys():
        flags[key] = str(dtype_of(keywords, key, PORT_TYPES))
    noise = make_feed(None, keywords, _MEASURED_SAMPLES)
    return find_target(name), WriteOptions(spelling(suffix), feed=noise, **flags)


def _quantize(
    model: ModelLike, samples: SamplesLike | None, target: Target, keywords: Keywords
) -> tuple[Quantized, Sequence[Samples]]:
    options = quantize_options(keywords)
    source = as_model(model, keywords)
    check_source(source)
    opened = [] if samples is None else samples_by_graph(source, samples, keywords)
    quantized = quantize_model(source, opened or None, target.description, options)
    for graph, own in zip(quantized.source.graphs, opened, strict=False):
        check_samples(graph, own)
    return quantized, opened


def _as_inputs(samples: Samples, inputs: Mapping[str, TensorType]) -> Batch:
    """Some calibration samples, for the inputs of the model that was made from them."""
    types = {port: column.port.type for port, column in samples.columns.items()}
    return feed(samples.spread(_MEASURED_SAMPLES).read(), types, inputs)


def _measure(
    quantized: Quantized, opened: Sequence[Samples], target: Target, keywords: Keywords
) -> tuple[Measurement, ...]:
    measurements = []
    graphs = zip(quantized.source.graphs, quantized.model.graphs, opened, strict=False)
    for key, (source, graph, samples) in zip(signature_keys(quantized.model), graphs, strict=False):
        like = None if _is_quick_in_litert(graph, target) else target.like
        reference = GraphProgram.of(source, None, keywords.get("threads"))
        program = GraphProgram.of(graph, like, keywords.get("threads"))
        some = samples.spread(_MEASURED_SAMPLES)
        errors = tally_outputs(reference, program, some, "Checking").errors
        measurements.append(Measurement(key, errors, len(some.rows), like or "LiteRT"))
    return tuple(measurements)


def _page(
    quantized: Quantized, result: Result, opened: Sequence[Samples], keywords: Keywords, title: str
) -> str:
    """The report on the first entry point, from the calibration samples."""
    from requant.analysis.compare import compare_programs
    from requant.analysis.report import render_report

    reference = GraphProgram.of(quantized.source.graph(), None, keywords.get("threads"))
    program = GraphProgram.of(result.model.graph(), result.like, keywords.get("threads"))
    with collect_remarks():
        comparison = compare_programs(reference, program, opened[0])
    summary = result.summary
    return render_report(replace(comparison, notes=summary.notes, warnings=summary.warnings), title)


def _recipe_of(quantized: Quantized, keywords: Keywords) -> str:
    """What gives the same types again, without the search."""
    unsaved = ("labels", "min_sqnr", "recipe", "scheduler", "threads")
    options = {key: value for key, value in keywords.items() if key not in unsaved}
    return format_recipe(Recipe(options, quantized.layers))


def _is_quick_in_litert(graph: Graph, target: Target) -> bool:
    """LiteRT then spares us generating code. Its 16-bit kernels are slow."""
    is_wide = any(value.dtype is DType.INT16 for value in graph.values())
    return suffix_for(None, target.name) == ".tflite" and not is_wide


def _result(
    source: ModelLike,
    model: Model,
    target: Target,
    artifact: Artifact,
    writing: WriteOptions,
    remarks: Remarks,
    errors: tuple[Measurement, ...],
) -> Result:
    source_bytes = Path(source).stat().st_size if isinstance(source, str | os.PathLike) else None
    graphs = inventories(model, model.map(lambda graph: target.ports(graph, writing)))
    said = tuple(remarks.notes), tuple(remarks.warnings)
    summary = Summary(target.name, source_bytes, size_of(artifact), graphs, errors, *said)
    return Result(model, summary, artifact, writing)
