"""Holding the executor against the real runtimes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from requant.analysis.inventory import inventories
from requant.analysis.sample_checks import check_codes
from requant.api.arguments import as_path, saved, with_stated_scale
from requant.api.result import Result
from requant.api.streams import implied_pairs, open_for, port_pairs
from requant.data import SamplesLike, Source, open_samples, read_source
from requant.data.samples import noise
from requant.formats.c_folder import CFolder, is_c_folder
from requant.formats.loading import Format, identify, is_hexagon_folder, load_model
from requant.ir import Batch, Graph, Model
from requant.lowering import ARITHMETICS
from requant.options import ReadOptions, VerifyOptions
from requant.passes.states import pair_states, with_states
from requant.runtime.base import Ports
from requant.runtime.graph import GraphRuntime
from requant.runtime.streams import with_true_states
from requant.support.diagnostics import collect_remarks
from requant.support.errors import ModelError, UsageError
from requant.support.files import PathLike
from requant.support.processes import time_limit
from requant.targets.base import Check, Target
from requant.targets.catalog import find_target, target_of

_VERIFIED_AS = {Format.TFLITE: "litert", Format.TOSA: "tosa", Format.ONNX: "qnn"}
_SAMPLES, _STEPS = 4, 100
_LEAST_SECONDS, _OPERATIONS_A_SECOND = 30, 10**7


@dataclass(frozen=True)
class Verification:
    """`passed` means that the target's runtime ran it, and none disagreed, crashed or hung."""

    passed: bool
    checks: tuple[Check, ...]


def verify(
    model: PathLike | Result,
    samples: SamplesLike | None = None,
    **keywords: object,
) -> Verification:
    """Hold the executor against each installed real runtime, on `count` samples or on noise."""
    options = with_stated_scale(VerifyOptions.of(keywords), model)
    source = None if samples is None else read_source(samples)
    if path := as_path(model):
        return _verify(path, str(path), source, options)
    if not isinstance(model, Result):
        raise UsageError("verify checks what was written. Pass a path, or a Result.")
    with saved(model) as written:
        return _verify(written, "The result", source, options, port_pairs(model.model.graph()))


def _verify(
    path: Path,
    name: str,
    source: Source | None,
    options: VerifyOptions,
    known: Mapping[str, str] | None = None,
) -> Verification:
    own, model = _as_written(path, name)
    model = with_states(model, options.state).map(partial(pair_states, pairs=known or {}))
    target = find_target(options.target) if options.target else own
    if (
        target.verify is None
        or target.suffixes != own.suffixes
        or (path.is_dir() and target != own)
    ):
        raise UsageError(
            f"{name}: it is written for {own.name}, and {target.name} cannot run it. "
            "Leave --target out."
        )
    with time_limit(options.timeout or _patience(model, options)):
        checks = tuple(target.verify(path, partial(_feed, model, target, source, options)))
    statuses = {each.status for each in checks}
    return Verification("passed" in statuses and "failed" not in statuses, checks)


def _feed(
    model: Model,
    target: Target,
    source: Source | None,
    options: VerifyOptions,
    inputs: Ports,
    signature: str | None = None,
) -> Batch:
    """The ports of a state hold what the executor feeds back, which the step before has checked."""
    graph = model.graph(signature)
    if source:
        graph = pair_states(graph, implied_pairs(graph, source, signature))
    count = _count(graph, options)
    if not graph.states and source is None:
        return noise(inputs, count)
    if source is None:
        samples = open_samples(noise(graph.signals, count), graph.signals).as_streams()
    elif graph.states:
        samples = open_for(graph, source, options, signature)[:count]
    else:
        samples = open_samples(source, inputs, options, signature).spread(count)
    if source:
        samples = check_codes(samples)
    if inputs.keys() - samples.columns.keys():
        load = partial(GraphRuntime, arithmetic=ARITHMETICS[target.like])
        samples = with_true_states(samples, graph, load)
    return {port: values for port, values in samples.read().items() if port in inputs}


def _count(graph: Graph, options: VerifyOptions) -> int:
    return options.count or (_STEPS if graph.states else _SAMPLES)


def _as_written(path: Path, name: str) -> tuple[Target, Model]:
    """The target that a file or folder is for, and the model in it."""
    if is_hexagon_folder(path):
        raise ModelError(
            f"{name}: Hexagon NN runs only on a Hexagon DSP, so no runtime here can verify it. "
            "`requant run` simulates the folder, and `requant compare` holds that against float."
        )
    with collect_remarks():  # They are about quantizing the model again.
        if is_c_folder(path):
            folder = CFolder.read(path)
            return find_target(folder.target), load_model(path / folder.model_file)
        if (format := identify(path)) not in _VERIFIED_AS:
            raise ModelError(
                f"{name}: no runtime here can run it. Name a .tflite, .tosa or Q/DQ .onnx file."
            )
        model = load_model(path, ReadOptions(keep_layout=True))
    implied, recorded = find_target(_VERIFIED_AS[format]), target_of(model)
    return recorded if recorded.suffixes == implied.suffixes else implied, model


def _patience(model: Model, options: VerifyOptions) -> float:
    """Seconds in which the slowest runtime would finish, several times over."""
    values = (value for graph in model.graphs for value in graph.values())
    work = sum(each.macs for each in inventories(model)) + 100 * sum(v.type.size for v in values)
    count = max(_count(graph, options) for graph in model.graphs)
    return _LEAST_SECONDS + count * work / _OPERATIONS_A_SECOND
