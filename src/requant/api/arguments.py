"""Models, samples and paths, from whatever the caller has."""

import os
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from requant.analysis.inventory import signature_keys
from requant.api.result import Result
from requant.api.streams import implied_pairs, open_for, port_pairs, with_pairs
from requant.data import Samples, SamplesLike, read_source
from requant.data.samples import noise
from requant.data.scaling import could_be_real
from requant.data.sources import sample_files
from requant.formats.loading import (
    Format,
    identify,
    is_hexagon_folder,
    load_model,
    load_module,
    model_files,
    stored_bytes,
)
from requant.formats.provenance import check_replaceable
from requant.formats.pytorch import is_pytorch_model
from requant.formats.tflite.container import stored_metadata, unpack
from requant.formats.tflite.normalization import stated_normalization
from requant.ir import Batch, Model
from requant.lowering import ARITHMETICS
from requant.options import (
    ReadOptions,
    RuntimeOptions,
    SampleOptions,
    WorkOptions,
)
from requant.passes.states import with_states
from requant.runtime.base import Ports, Runtime, feed, pair_ports
from requant.runtime.graph import GraphRuntime
from requant.runtime.streams import ports_of, streamed
from requant.support.diagnostics import note
from requant.support.errors import ModelError, OutputError, UsageError
from requant.support.files import PathLike, check_writable, read_file
from requant.targets.base import Feed
from requant.targets.catalog import find_target, suffix_for, target_of
from requant.targets.hexagon.folder import BLOBS_FILE, GRAPH_FILE
from requant.targets.hexagon.simulator import Simulator

ModelLike = PathLike | Model | Result
SampleOptionsT = TypeVar("SampleOptionsT", bound=SampleOptions)


def as_path(given: object) -> Path | None:
    return Path(given) if isinstance(given, str | os.PathLike) else None


def check_outputs(
    outputs: Sequence[PathLike | None], inputs: Sequence[object], *, first_is_folder: bool = False
) -> None:
    """Refuse before the work starts. Whatever is no path is passed over."""
    taken = set()
    for index, path in enumerate(map(as_path, outputs)):
        if path is None:
            continue
        check_writable(path, folder=first_is_folder and index == 0)
        if path.is_char_device():
            continue
        if os.path.realpath(path) in taken:
            raise OutputError(f"{path}: it is also another output. Choose another name.")
        taken.add(os.path.realpath(path))
        if path.exists() and any(map(path.samefile, _files_read(inputs))):
            raise OutputError(f"{path}: it is also an input. Choose another name.")
        check_replaceable(path)


def _files_read(inputs: Iterable[object]) -> Iterator[Path]:
    """Those that exist of the paths given, the samples in a folder, and a model's other files."""
    for given in inputs:
        path = as_path(given.source if isinstance(given, Model) else given)
        if path is None or not os.path.exists(path):  # noqa: PTH110 (for overlong names)
            continue
        files = [path, *sample_files(path)] if path.is_dir() else [path]
        if is_hexagon_folder(path):
            files += (path / GRAPH_FILE, path / BLOBS_FILE)
        elif path.is_dir() or path.is_file():  # A pipe can be read only once.
            with suppress(ModelError):  # It is no model, or loading it will say what is wrong.
                files += model_files(path)
        yield from filter(os.path.exists, files)


def load(path: object, *, example_inputs: object = None, **keywords: object) -> Model:
    """Read a model from its file, or take a PyTorch module with its `example_inputs`.

    `input_shape` fixes open dimensions, by input name. `inputs` and `outputs` cut the graph at
    named tensors. Channels-first pictures become NHWC, unless `keep_layout`.
    """
    options = ReadOptions.of(keywords)
    if is_pytorch_model(path):
        return load_module(path, example_inputs, options)
    if example_inputs is not None:
        raise UsageError("example_inputs applies only to a PyTorch module. Leave it out.")
    return as_model(path, options)


def as_model(model: object, options: ReadOptions) -> Model:
    if path := as_path(model):
        return load_model(path, options)
    if is_pytorch_model(model):
        raise UsageError("Pass a PyTorch module to requant.load first, with its example_inputs.")
    if not isinstance(model, Model | Result):
        raise UsageError(
            f"A model cannot be {type(model).__name__}. "
            "Pass a path, or what requant.load or requant.quantize returned."
        )
    if key := _reshaping(options):
        raise UsageError(f"{key} applies when a model is read. Pass it to requant.load.")
    return with_states(model.model if isinstance(model, Result) else model, options.state)


def as_runtime(model: ModelLike, options: RuntimeOptions) -> tuple[Runtime, str | None]:
    """An entry point that is ready to run, and the key of its signature."""
    like: str | None = options.like
    signature = options.signature
    if isinstance(model, Result):
        target = find_target(model.summary.target)
        if like is None and not target.is_exact:  # only its files tell what it computes
            with saved(model) as written:
                runtime, key = as_runtime(written, options)
            return with_pairs(runtime, port_pairs(model.model.graph())), key
        like = like or target.like
    elif (folder := as_path(model)) and is_hexagon_folder(folder):
        if key := "like" if like else _reshaping(options):
            option = key.replace("_", "-")
            raise UsageError(f"{folder} is simulated just as it is written. Leave --{option} out.")
        simulator = Simulator.open(folder)
        ports = with_states(Model((ports_of(simulator),), source=str(folder)), options.state)
        return streamed(simulator, ports.graph().states), None
    loaded = as_model(model, options)
    arithmetic = ARITHMETICS[like or target_of(loaded).like]
    runtime = GraphRuntime(loaded.graph(signature), arithmetic, threads=options.threads)
    return streamed(runtime, runtime.graph.states), signature or signature_keys(loaded)[0]


def as_on_device(model: ModelLike, options: RuntimeOptions) -> tuple[Runtime, str | None]:
    """Ports keep their layout, since the outputs are to be those of the file's own runtime."""
    return as_runtime(model, options.filled_from(ReadOptions.of({"keep_layout": True})))


@contextmanager
def saved(result: Result) -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        path = Path(folder, "model" + suffix_for(None, result.summary.target))
        result.save(path)
        yield path


def file_size(model: ModelLike) -> int | None:
    path = as_path(model)
    return stored_bytes(path) if path else None


def _reshaping(options: ReadOptions) -> str | None:
    """A keyword that is set, and that only a reader of graphs can carry out."""
    return next(
        (key for key in ("input_shape", "inputs", "outputs") if getattr(options, key)), None
    )


def with_stated_scale(options: SampleOptionsT, model: ModelLike) -> SampleOptionsT:
    """The options, knowing how the model's metadata says that pixels are scaled."""
    if isinstance(options, ReadOptions) and options.inputs:  # It speaks of the whole model's input.
        return options
    metadata: Mapping[str, bytes] = {}
    if isinstance(model, Model | Result):
        metadata = (model.model if isinstance(model, Result) else model).metadata
    elif path := as_path(model):
        with suppress(ModelError):  # Loading it will say what is wrong.
            if identify(path) is Format.TFLITE:
                metadata = stored_metadata(unpack(read_file(path)))
    return replace(options, stated_scale=stated_normalization(metadata))


def with_samples(
    read: Callable[[ReadOptions], Model], samples: SamplesLike, options: WorkOptions
) -> tuple[Model, list[Samples]]:
    """A model, with a state for each input that the samples lack, and the samples of each graph.

    Signatures share samples by input name, unless a key is `signature/input` or a signature.
    """
    model = read(options)
    keys = signature_keys(model)
    if isinstance(samples, Mapping) and len(keys) > 1 and all(key in samples for key in keys):
        sources = [read_source(samples[str(key)]) for key in keys]
    else:
        sources = [read_source(samples)] * len(keys)
    if pairs := dict(ChainMap(*map(implied_pairs, model.graphs, sources, keys))):
        model = read(replace(options, state={**options.state, **pairs}))  # Layouts depend on it.
    return model, [
        open_for(graph, source, options, key)
        for source, graph, key in zip(sources, model.graphs, keys, strict=True)
    ]


def noise_feed(count: int) -> Feed:
    return lambda inputs, signature=None: noise(inputs, count)


def calibration_feed(samples: Samples, count: int) -> Feed:
    """Some of a float model's samples, for the inputs of a model that was made from it."""

    def some(inputs: Ports, signature: str | None = None) -> Batch:
        return feed(samples.spread(count).read(), samples.input_types, inputs)

    return some


def with_codes_decoded(samples: Samples, quantized: Ports) -> Samples:
    """A float model's samples, where those that are codes of the quantized one are made real."""
    some = samples.glimpse()
    grids = {}
    for port, twin in pair_ports(samples.input_types, quantized, "inputs").items():
        column, type = samples.columns[twin], quantized[port]
        is_its_type = column.stored_type.name == type.dtype.numpy.name
        is_for_float = column.port.type.dtype.is_float and not column.options.normalizes
        if not (type.quantization and is_its_type and is_for_float):
            continue
        if not column.options.codes and could_be_real(some[twin], type):
            note(f"The {type.dtype} samples fit the range of {port}, so are taken as real values.")
        else:
            note(f"The {type.dtype} samples are taken as codes of {port}. --std 1 makes them real.")
            grids[twin] = type.quantization
    return samples.decoding(grids)
