"""Getting a model from whatever the caller has."""

import os
from pathlib import Path
from typing import Unpack

from requant.analysis.programs import DEFAULT_LIKE, GraphProgram, HexagonProgram, Program
from requant.api.keywords import Keywords, ModelKeywords, given, read_options
from requant.api.result import Result
from requant.errors import UsageError
from requant.files import PathLike
from requant.formats.loading import load_model
from requant.ir import Model

ModelLike = PathLike | Model | Result


def load(path: PathLike, **options: Unpack[ModelKeywords]) -> Model:
    """Read a TFLite, ONNX, TOSA or frozen TensorFlow model.

    `input_shape` fixes open dimensions, by input name. `inputs` and `outputs` cut the graph at
    named tensors. Channels-first pictures become NHWC, unless `keep_layout`.
    """
    return load_model(Path(path), read_options(given(options, ModelKeywords)))


def as_model(model: ModelLike, keywords: Keywords) -> Model:
    if isinstance(model, str | os.PathLike):
        return load_model(Path(model), read_options(keywords))
    if not isinstance(model, Model | Result):
        raise UsageError(
            f"A model cannot be {type(model).__name__}. "
            "Pass a path, or what requant.load or requant.quantize returned."
        )
    for key in ("input_shape", "inputs", "outputs"):
        if keywords.get(key):
            raise UsageError(f"{key} applies when a model is read. Pass it to requant.load.")
    return model.model if isinstance(model, Result) else model


def hexagon_folder(model: ModelLike) -> Path | None:
    if isinstance(model, str | os.PathLike) and os.path.lexists(Path(model, "graph.json")):
        return Path(model)
    return None


def as_program(
    model: ModelLike, like: str | None, signature: str | None, keywords: Keywords
) -> Program:
    if folder := hexagon_folder(model):
        if like is not None:
            raise UsageError(f"{folder} is simulated as Hexagon NN computes. Leave --like out.")
        return HexagonProgram.of(folder)
    graph = as_model(model, keywords).graph(signature)
    default = model.like if isinstance(model, Result) else DEFAULT_LIKE
    return GraphProgram.of(graph, like or default, keywords.get("threads"))
