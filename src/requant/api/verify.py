"""Holding the executor against the real runtimes."""

from dataclasses import dataclass
from pathlib import Path

from requant.analysis.inventory import inventories
from requant.api.arguments import as_path, noise_feed, samples_feed, saved, with_stated_scale
from requant.api.result import Result
from requant.data import SamplesLike
from requant.formats.c_folder import CFolder, is_c_folder
from requant.formats.loading import Format, identify, is_hexagon_folder, load_model
from requant.ir import Model
from requant.options import (
    VerifyOptions,
)
from requant.support.diagnostics import collect_remarks
from requant.support.errors import ModelError, UsageError
from requant.support.files import PathLike
from requant.support.processes import time_limit
from requant.targets.base import Check, Feed, Target
from requant.targets.catalog import find_target, target_of

_VERIFIED_AS = {Format.TFLITE: "litert", Format.TOSA: "tosa", Format.ONNX: "qnn"}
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
    count = options.count
    feed = noise_feed(count) if samples is None else samples_feed(samples, options, count)
    if path := as_path(model):
        return _verify(path, str(path), feed, options)
    if not isinstance(model, Result):
        raise UsageError("verify checks what was written. Pass a path, or a Result.")
    with saved(model) as written:
        return _verify(written, "The result", feed, options)


def _verify(path: Path, name: str, feed: Feed, options: VerifyOptions) -> Verification:
    own, model = _as_written(path, name)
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
    with time_limit(options.timeout or _patience(model, options.count)):
        checks = tuple(target.verify(path, feed))
    statuses = {each.status for each in checks}
    return Verification("passed" in statuses and "failed" not in statuses, checks)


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
        model = load_model(path)
    implied, recorded = find_target(_VERIFIED_AS[format]), target_of(model)
    return recorded if recorded.suffixes == implied.suffixes else implied, model


def _patience(model: Model, count: int) -> float:
    """Seconds in which the slowest runtime would finish, several times over."""
    values = (value for graph in model.graphs for value in graph.values())
    work = sum(each.macs for each in inventories(model)) + 100 * sum(v.type.size for v in values)
    return _LEAST_SECONDS + count * work / _OPERATIONS_A_SECOND
