"""Holding the executor against the real runtimes."""

from dataclasses import dataclass
from pathlib import Path

from requant.api.arguments import as_path, noise_feed, samples_feed, saved
from requant.api.result import Result
from requant.data import SamplesLike
from requant.formats.c_folder import CFolder, is_c_folder
from requant.formats.loading import Format, identify, is_hexagon_folder
from requant.options import (
    VerifyOptions,
)
from requant.support.errors import ModelError, UsageError
from requant.support.files import PathLike
from requant.targets.base import Check, Feed
from requant.targets.catalog import find_target

_VERIFIED_AS = {Format.TFLITE: "litert", Format.TOSA: "tosa", Format.ONNX: "qnn"}


@dataclass(frozen=True)
class Verification:
    """`passed` means that some runtime ran the model, and that none disagreed."""

    passed: bool
    checks: tuple[Check, ...]


def verify(
    model: PathLike | Result,
    samples: SamplesLike | None = None,
    **keywords: object,
) -> Verification:
    """Hold the executor against each installed real runtime, on `count` samples or on noise."""
    options = VerifyOptions.of(keywords)
    count = options.count
    feed = noise_feed(count) if samples is None else samples_feed(samples, options, count)
    if path := as_path(model):
        return _verify(path, str(path), feed)
    if not isinstance(model, Result):
        raise UsageError("verify checks what was written. Pass a path, or a Result.")
    with saved(model) as written:
        return _verify(written, "The result", feed)


def _verify(path: Path, name: str, feed: Feed) -> Verification:
    if is_hexagon_folder(path):
        raise ModelError(
            f"{name}: Hexagon NN runs only on a Hexagon DSP, so no runtime here can verify it. "
            "`requant run` simulates the folder, and `requant compare` holds that against float."
        )
    target = CFolder.read(path).target if is_c_folder(path) else _VERIFIED_AS.get(identify(path))
    check = find_target(target).verify if target else None
    if check is None:
        raise ModelError(
            f"{name}: no runtime here can run it. Name a .tflite, .tosa or Q/DQ .onnx file."
        )
    checks = tuple(check(path, feed))
    statuses = {each.status for each in checks}
    return Verification("passed" in statuses and "failed" not in statuses, checks)
