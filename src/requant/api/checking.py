"""Looking into models: what they hold, what they lose, and whether runtimes agree with us."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

from requant.analysis.compare import Comparison, compare_programs
from requant.analysis.fit import Fit, fit_to
from requant.analysis.inventory import Inventory
from requant.analysis.plausibility import check_samples
from requant.analysis.programs import GraphProgram, Like
from requant.api.feeding import DEFAULT_COUNT, make_feed
from requant.api.keywords import (
    Keywords,
    ModelKeywords,
    SampleKeywords,
    TargetName,
    WorkKeywords,
    given,
    sample_options,
)
from requant.api.models import ModelLike, as_model, as_program, hexagon_folder
from requant.api.result import Result, inventories
from requant.diagnostics import collect_remarks
from requant.errors import ModelError, UsageError
from requant.execute.shards import on_cluster
from requant.files import PathLike, check_writable, write_file
from requant.formats.loading import Format, identify
from requant.formats.samples import SamplesLike, open_samples
from requant.passes import simplify
from requant.quantize.masks import tame_masks
from requant.targets.base import Check
from requant.targets.catalog import TARGET_NAMES, find_target, suffix_for

_VERIFIED_AS = {Format.TFLITE: "litert", Format.TOSA: "tosa", Format.ONNX: "qnn"}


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

    Samples, and options that cut or shape a model, are for the float model.
    """
    keywords = given(options, WorkKeywords)
    if report is not None:
        check_writable(Path(report))
    with collect_remarks() as remarks, on_cluster(keywords.get("scheduler")):
        source = as_model(float_model, keywords)
        reference = GraphProgram.of(
            simplify(source.graph(signature)), None, keywords.get("threads")
        )
        for_both: Keywords = {
            key: keywords[key] for key in ("threads", "keep_layout") if key in keywords
        }
        quantized = as_program(quantized_model, like, signature, for_both)
        opened = open_samples(samples, reference.inputs, sample_options(keywords))
        check_samples(reference.graph, opened)
        with collect_remarks():  # an attention mask's huge constant is no part of the signal
            reference = replace(reference, graph=tame_masks(reference.graph, opened))
        comparison = compare_programs(reference, quantized, opened)
    comparison = replace(comparison, notes=tuple(remarks.notes), warnings=tuple(remarks.warnings))
    if report is not None:
        from requant.analysis.report import render_report

        is_path = isinstance(quantized_model, str | os.PathLike)
        title = Path(str(quantized_model) if is_path else source.source).name
        write_file(Path(report), render_report(comparison, title).encode())
    return comparison


@dataclass(frozen=True)
class Verification:
    """`passed` means that some runtime ran the model, and that none disagreed."""

    passed: bool
    checks: tuple[Check, ...]


def verify(
    model: PathLike | Result,
    samples: SamplesLike | None = None,
    *,
    count: int = DEFAULT_COUNT,
    **options: Unpack[SampleKeywords],
) -> Verification:
    """Hold the executor against each installed real runtime, on `count` samples or on noise."""
    if isinstance(model, Result):
        with TemporaryDirectory() as folder:
            path = Path(folder, "model" + suffix_for(None, model.summary.target))
            model.save(path)
            return verify(path, samples, count=count, **options)
    if count < 1:
        raise UsageError(f"--count cannot be {count}. Give 1 or more.")
    if not isinstance(model, str | os.PathLike):
        raise UsageError("verify checks what was written. Pass a path, or a Result.")
    name = "hexagon-nn" if hexagon_folder(model) else _VERIFIED_AS.get(identify(Path(model)))
    check = find_target(name).verify if name else None
    if check is None:
        raise ModelError(
            f"{model}: no runtime here can run it. Name a .tflite, .tosa or Q/DQ .onnx file."
        )
    checks = tuple(check(Path(model), make_feed(samples, given(options, SampleKeywords), count)))
    statuses = {each.status for each in checks}
    return Verification("passed" in statuses and "failed" not in statuses, checks)


@dataclass(frozen=True)
class Inspection:
    source: str
    bytes: int | None
    graphs: tuple[Inventory, ...]
    metadata: tuple[str, ...]
    attachments: tuple[str, ...]
    targets: tuple[Fit, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def inspect(
    model: ModelLike, *, target: TargetName | None = None, **options: Unpack[ModelKeywords]
) -> Inspection:
    """A model's ports, operators and costs, and the layers that each target, or one, declines."""
    targets = [find_target(name) for name in ([target] if target else TARGET_NAMES)]
    with collect_remarks() as remarks:
        loaded = as_model(model, given(options, ModelKeywords))
    size = Path(model).stat().st_size if isinstance(model, str | os.PathLike) else None
    fits = tuple(fit_to(loaded, each) for each in targets)
    beside = tuple(loaded.metadata), tuple(loaded.attachments)
    said = tuple(remarks.notes), tuple(remarks.warnings)
    return Inspection(loaded.source, size, inventories(loaded), *beside, fits, *said)
