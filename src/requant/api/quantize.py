"""Making a model for a target: `quantize`, `convert` and `explain`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from requant.analysis.compare import FAIR_DB, compare_models
from requant.analysis.explain import Explanation, explain_tensor
from requant.analysis.inventory import inventories, signature_keys
from requant.analysis.report import render_report
from requant.analysis.sample_checks import check_samples
from requant.analysis.support import slow_layers
from requant.api.arguments import (
    ModelLike,
    as_model,
    as_path,
    calibration_feed,
    check_outputs,
    file_size,
    noise_feed,
    with_samples,
    with_stated_scale,
)
from requant.api.result import Result, Summary, header_beside
from requant.backends.c.array import CArray
from requant.data import Samples, SamplesLike
from requant.formats.c_source import C_SUFFIXES
from requant.ir import DType, Graph, Model
from requant.lowering import ARITHMETICS
from requant.ops import FakeQuant
from requant.options import (
    ConvertOptions,
    ExplainOptions,
    QuantizeCommandOptions,
    QuantizeOptions,
    ReadOptions,
)
from requant.passes import set_io_types, to_signed
from requant.quantizer.measurement import Measurement
from requant.quantizer.pipeline import Quantized, quantize_model
from requant.quantizer.recipe import Recipe, format_recipe, with_recipe
from requant.runtime.graph import GraphRuntime
from requant.runtime.litert import LiteRTRuntime
from requant.runtime.shards import on_cluster
from requant.runtime.streams import streamed, with_true_states
from requant.support.diagnostics import Remarks, collect_remarks, note
from requant.support.errors import ModelError, UsageError
from requant.support.files import PathLike, also_writing, write_file
from requant.targets.base import Artifact, Target, WriteOptions
from requant.targets.catalog import check_source, find_target, suffix_for, target_for

MEASURED_SAMPLES = 32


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
    inputs = [model, samples, options.labels, options.recipe]
    check_outputs([output, report, save_recipe], inputs, first_is_folder=destination.is_folder)
    if report and samples is None:
        raise UsageError("--report shows the error on samples. Pass --samples too.")

    with collect_remarks() as remarks, on_cluster(options.scheduler):
        quantized, opened = _quantize(model, samples, destination.target, options)
        if opened:
            destination = destination.knowing(opened[0])
        artifact = destination.write(quantized.model)
        errors = _measurements(quantized)
        figures = (each.sqnr_db for error in errors for each in error.outputs)
        if not report and any(each is not None and each < FAIR_DB for each in figures):
            note("The model is far from float. --report FILE.html shows where the accuracy goes.")
    result = destination.result(model, quantized.model, artifact, remarks, errors)

    texts = {}
    if report:
        title = Path(output or report).name
        texts[report] = report_on(quantized, opened[0], result.summary, title, threads)
    if save_recipe:
        texts[save_recipe] = format_recipe(_recipe(options, quantized))
    with also_writing(texts):
        if output is not None:
            result.save(output)
    return result


def convert(model: ModelLike, output: PathLike | None = None, **keywords: object) -> Result:
    """Give a model another format or other I/O types, and save it if `output`. Scales stay."""
    options = ConvertOptions.of(keywords)
    destination = Destination.of(output, options)
    check_outputs([output], [model], first_is_folder=destination.is_folder)
    for key in sorted(options.given & {"mean", "std", "bgr"}):
        if output is not None and not destination.is_c and options.names(key):
            raise UsageError(f"--{key} goes into C code, and {output} holds none. Leave it out.")
    port_types = options.input_type, options.output_type
    with collect_remarks() as remarks:
        converted = destination.target.entry_points(as_model(model, options), options.signature)
        check_source(converted, destination.target.name)
        if destination.options.suffix in (".tflite", *C_SUFFIXES) or DType.INT8 in port_types:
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
    check_outputs([options.graphviz], [model, samples, options.labels, options.recipe])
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
    def read(reading: ReadOptions) -> Model:
        source = target.entry_points(as_model(model, reading), options.signature)
        check_source(source)
        return source

    if samples is None:
        source, opened = read(options), list[Samples]()
    else:
        source, opened = with_samples(read, samples, with_stated_scale(options, model))
        load = partial(LiteRTRuntime, threads=options.threads)
        opened = list(map(partial(with_true_states, load=load), opened, source.graphs))
    excess = partial(_excess_flash, target, options) if options.flash else None
    quantized = quantize_model(source, opened or None, target.description, options, excess=excess)
    graphs = quantized.source.graphs
    opened = [own.retyped(graph.input_types) for graph, own in zip(graphs, opened, strict=False)]
    for graph, own in zip(graphs, opened, strict=False):
        check_samples(graph, own)
    return quantized, opened


def _excess_flash(target: Target, options: QuantizeOptions, graph: Graph) -> int:
    """With the fastest kernels, which give way only once int4 has saved what it can."""
    footprint = target.footprint_of(Model((graph,)), WriteOptions(ram=options.ram))
    return footprint.flash - options.flash if footprint and options.flash else 0


@dataclass(frozen=True)
class Destination:
    target: Target
    options: WriteOptions

    @staticmethod
    def of(output: PathLike | None, options: ConvertOptions) -> "Destination":
        path = as_path(output)
        name = target_for(path, options.target)
        if options.single_rounding and name != "tosa":
            raise UsageError(f"--single-rounding applies to the target tosa, not {name}.")
        for key in sorted(options.given & {"name", "ram", "flash"}):
            if not find_target(name).footprint:
                raise UsageError(f"--{key} applies to the targets that write C, not {name}.")
        suffix = suffix_for(path, name)
        if path:
            header_beside(path)  # to refuse before the work starts
        writing = WriteOptions(suffix=suffix, feed=noise_feed(MEASURED_SAMPLES))
        return Destination(find_target(name), writing.filled_from(options))

    @property
    def is_folder(self) -> bool:
        return not self.options.suffix

    @property
    def is_c(self) -> bool:
        return self.options.suffix in C_SUFFIXES or self.target.footprint is not None

    def knowing(self, samples: Samples) -> Self:
        feed, names = calibration_feed(samples, MEASURED_SAMPLES), samples.all_labels.names
        return replace(self, options=replace(self.options, feed=feed, class_names=names))

    def write(self, model: Model) -> Artifact:
        return self.target.write(model, self.options)

    def result(
        self,
        source: ModelLike,
        model: Model,
        artifact: Artifact,
        remarks: Remarks,
        errors: tuple[Measurement, ...] = (),
    ) -> Result:
        with collect_remarks():
            respelled = model.map(self.target.with_own_states)
        as_written = respelled.map(lambda graph: self.target.ports(graph, self.options))
        summary = Summary(
            target=self.target.name,
            source_bytes=file_size(source),
            bytes=_size(artifact),
            graphs=inventories(model, as_written),
            errors=errors,
            notes=tuple(remarks.notes),
            warnings=tuple(remarks.warnings),
            outside_xnnpack=slow_layers(model, self.target),
            footprint=self.target.footprint_of(model, self.options),
            arena=artifact.arena if isinstance(artifact, CArray) else None,
        )
        return Result(model, summary, artifact, self.options)


def _size(artifact: Artifact) -> int:
    if isinstance(artifact, CArray):
        return len(artifact.flatbuffer)
    return sum(map(len, artifact.values())) if isinstance(artifact, Mapping) else len(artifact)


def _measurements(quantized: Quantized) -> tuple[Measurement, ...]:
    """One for each entry point that has samples."""
    pairs = zip(signature_keys(quantized.model), quantized.measurements, strict=True)
    return tuple(replace(each, signature=key) for key, each in pairs if each and each.outputs)


def _recipe(options: QuantizeOptions, quantized: Quantized) -> Recipe:
    """Where the floor has decided, the recipe names the activations' type: that ends the search."""
    if quantized.layers or options.min_sqnr is not None:
        options = replace(options, given=options.given | {"activations"})
    return Recipe(options, quantized.layers)


def measurable(quantized: Quantized, index: int) -> Iterator[Graph]:
    """An entry point in float and in codes, without outputs whose shape depends on the data."""
    for model in (quantized.source, quantized.model):
        graph = model.graphs[index]
        fixed = {port: y for port, y in graph.outputs.items() if y.dtype is not DType.FOREIGN}
        yield graph.with_outputs(fixed)


def report_on(
    quantized: Quantized, samples: Samples, summary: Summary, title: str, threads: int | None
) -> str:
    """The first entry point, layer by layer, with what was said in making it."""
    source, graph = measurable(quantized, 0)
    if not graph.outputs:
        raise ModelError("No output has a fixed shape to measure. Leave --report out.")
    arithmetic = ARITHMETICS[find_target(summary.target).like]
    with collect_remarks():
        runtime = streamed(GraphRuntime(graph, arithmetic, threads=threads), graph.states)
        comparison = compare_models(
            source, partial(LiteRTRuntime, threads=threads), runtime, samples
        )
    return render_report(replace(comparison, notes=summary.notes, warnings=summary.warnings), title)
