"""Making a model for a target."""

from collections.abc import Sequence
from pathlib import Path

from requant.analysis.explain import Explanation, explain_tensor
from requant.analysis.plausibility import check_samples
from requant.api.destination import MEASURED_SAMPLES, Destination
from requant.api.feeding import calibration_feed, samples_by_graph
from requant.api.measuring import measure_errors
from requant.api.models import ModelLike, as_model
from requant.api.paths import also_writing, check_outputs
from requant.api.reporting import report_on
from requant.api.result import Result
from requant.data import Samples, SamplesLike
from requant.ir import DType
from requant.ops import FakeQuant
from requant.options import (
    ConvertOptions,
    ExplainOptions,
    QuantizeCommandOptions,
    QuantizeOptions,
)
from requant.passes import set_io_types, to_signed
from requant.quantizer.pipeline import Quantized, quantize_model
from requant.quantizer.recipe import Recipe, format_recipe, with_recipe
from requant.runtime.shards import on_cluster
from requant.support.diagnostics import collect_remarks, note
from requant.support.errors import UsageError
from requant.support.files import PathLike, write_file
from requant.targets.base import Target
from requant.targets.catalog import check_source, find_target, target_for


def quantize(
    model: ModelLike,
    samples: SamplesLike | None = None,
    output: PathLike | None = None,
    **keywords: object,
) -> Result:
    """Turn a float or quantization-aware model into an integer one, and save it if `output`.

    The options are those of `requant quantize`, and override a recipe's. A model whose every range
    was trained needs no samples.
    """
    options = with_recipe(QuantizeCommandOptions.of(keywords))
    report, save_recipe = options.report, options.save_recipe
    destination, threads = Destination.of(output, options), options.threads
    inputs = [model, samples, options.labels]
    check_outputs([output, report, save_recipe], inputs, first_is_folder=destination.is_folder)
    if report and samples is None:
        raise UsageError("--report shows the error on samples. Pass --samples too.")

    with collect_remarks() as remarks, on_cluster(options.scheduler):
        quantized, opened = _quantize(model, samples, destination.target, options)
        if opened:
            destination = destination.fed_by(calibration_feed(opened[0], MEASURED_SAMPLES))
        artifact = destination.write(quantized.model)
        errors = measure_errors(quantized, opened, destination.target, threads)
    result = destination.result(model, quantized.model, artifact, remarks, errors)

    texts = {}
    if report:
        title = Path(output or report).name
        texts[report] = report_on(quantized, opened[0], result.summary, title, threads)
    if save_recipe:
        texts[save_recipe] = format_recipe(Recipe(options, quantized.layers))
    with also_writing(texts):
        if output is not None:
            result.save(output)
    return result


def convert(model: ModelLike, output: PathLike | None = None, **keywords: object) -> Result:
    """Give a model another format or other I/O types, and save it if `output`. Scales stay."""
    options = ConvertOptions.of(keywords)
    destination = Destination.of(output, options)
    check_outputs([output], [model], first_is_folder=destination.is_folder)
    port_types = options.input_type, options.output_type
    with collect_remarks() as remarks:
        converted = as_model(model, options)
        check_source(converted, destination.target.name)
        if destination.options.suffix == ".tflite" or DType.INT8 in port_types:
            converted = converted.map(to_signed)
        converted = converted.map(lambda graph: set_io_types(graph, *port_types))
        artifact = destination.write(converted)
        if any(isinstance(n.op, FakeQuant) for graph in converted.graphs for n in graph.nodes):
            note("The model has trained ranges, which `requant quantize` makes integer layers of.")
    result = destination.result(model, converted, artifact, remarks)
    if output is not None:
        result.save(output)
    return result


def explain(
    model: ModelLike,
    tensor: str,
    samples: SamplesLike | None = None,
    **keywords: object,
) -> Explanation:
    """Why `quantize`, with these options, gives a tensor its type, scale and zero point."""
    options = with_recipe(ExplainOptions.of(keywords))
    check_outputs([options.graphviz], [model, samples, options.recipe])
    target = find_target(target_for(None, options.target))
    with collect_remarks(), on_cluster(options.scheduler):
        quantized, _ = _quantize(model, samples, target, options)
    explanation = explain_tensor(quantized, tensor)
    if options.graphviz:
        write_file(options.graphviz, explanation.graphviz.encode())
    return explanation


def _quantize(
    model: ModelLike, samples: SamplesLike | None, target: Target, options: QuantizeOptions
) -> tuple[Quantized, Sequence[Samples]]:
    source = as_model(model, options)
    check_source(source)
    opened = [] if samples is None else samples_by_graph(source, samples, options)
    quantized = quantize_model(source, opened or None, target.description, options)
    for graph, own in zip(quantized.source.graphs, opened, strict=False):
        check_samples(graph, own)
    return quantized, opened
