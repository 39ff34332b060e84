"""Getting a model from whatever the caller has."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from requant.analysis.inventory import signature_keys
from requant.api.paths import as_path
from requant.api.result import Result
from requant.formats.foreign import is_hexagon_folder
from requant.formats.loading import load_model
from requant.ir import Model
from requant.lowering import ARITHMETICS, LITERT_REFERENCE
from requant.options import (
    ReadOptions,
    RuntimeOptions,
)
from requant.runtime.base import Runtime
from requant.runtime.runner import Runner
from requant.support.errors import UsageError
from requant.support.files import PathLike
from requant.targets.catalog import find_target, suffix_for
from requant.targets.hexagon.simulator import Simulator

ModelLike = PathLike | Model | Result


def load(path: PathLike, **keywords: object) -> Model:
    """Read a TFLite, ONNX, TOSA or frozen TensorFlow model.

    `input_shape` fixes open dimensions, by input name. `inputs` and `outputs` cut the graph at
    named tensors. Channels-first pictures become NHWC, unless `keep_layout`.
    """
    return as_model(path, ReadOptions.of(keywords))


def as_model(model: ModelLike, options: ReadOptions) -> Model:
    if path := as_path(model):
        return load_model(path, options)
    if not isinstance(model, Model | Result):
        raise UsageError(
            f"A model cannot be {type(model).__name__}. "
            "Pass a path, or what requant.load or requant.quantize returned."
        )
    if key := _reshaping(options):
        raise UsageError(f"{key} applies when a model is read. Pass it to requant.load.")
    return model.model if isinstance(model, Result) else model


def as_runtime(model: ModelLike, options: RuntimeOptions) -> tuple[Runtime, str | None]:
    """An entry point that is ready to run, and the key of its signature."""
    like: str | None = options.like
    signature = options.signature
    if isinstance(model, Result):
        target = find_target(model.summary.target)
        if like is None and not target.is_exact:  # only its files tell what it computes
            with saved(model) as written:
                return as_runtime(written, options)
        like = like or target.like
    elif (folder := as_path(model)) and is_hexagon_folder(folder):
        if key := "like" if like else _reshaping(options):
            option = key.replace("_", "-")
            raise UsageError(f"{folder} is simulated just as it is written. Leave --{option} out.")
        return Simulator.open(folder), None
    loaded = as_model(model, options)
    arithmetic = ARITHMETICS[like] if like else LITERT_REFERENCE
    runtime = Runner(loaded.graph(signature), arithmetic, threads=options.threads)
    return runtime, signature or signature_keys(loaded)[0]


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
    return path.stat().st_size if path else None


def _reshaping(options: ReadOptions) -> str | None:
    """A keyword that is set, and that only a reader of graphs can carry out."""
    return next(
        (key for key in ("input_shape", "inputs", "outputs") if getattr(options, key)), None
    )
