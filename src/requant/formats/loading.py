"""Telling a model's format from its bytes, and calling the reader for it."""

import os
from enum import Enum
from pathlib import Path

from requant.formats.foreign import refuse_folder, refuse_foreign
from requant.formats.graphdef import read_graphdef
from requant.formats.tflite import read_tflite
from requant.formats.tosa import read_tosa
from requant.ir import Model
from requant.options import ReadOptions
from requant.passes import simplify
from requant.support import extras
from requant.support.errors import ModelError
from requant.support.files import read_file


class Format(Enum):
    TFLITE = "TFLite"
    TOSA = "TOSA"
    ONNX = "ONNX"
    GRAPHDEF = "TensorFlow GraphDef"


_BY_IDENTIFIER = {b"TFL3": Format.TFLITE, b"TOSA": Format.TOSA}
_BY_SUFFIX = {".onnx": Format.ONNX, ".pb": Format.GRAPHDEF}
# A protobuf has no magic number, but ONNX starts with its version and a GraphDef with a node.
_BY_FIRST_FIELD = {b"\x08": Format.ONNX, b"\x0a": Format.GRAPHDEF}


def identify(path: Path) -> Format:
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        refuse_folder(path)
    head = read_file(path, size=16)
    if head[4:8] in _BY_IDENTIFIER:
        return _BY_IDENTIFIER[head[4:8]]
    refuse_foreign(path, head)
    suffix = path.suffix.lower()
    if suffix in _BY_SUFFIX:
        return _BY_FIRST_FIELD.get(head[:1], _BY_SUFFIX[suffix])
    raise ModelError(
        f"{path}: this is not a TFLite, ONNX, TOSA or frozen TensorFlow model. "
        "Check that it is the right file, and that it was copied whole."
    )


def load_model(path: Path, options: ReadOptions | None = None) -> Model:
    """A training framework's graph is simplified, so that it is as a converter would leave it."""
    options = options or ReadOptions()
    match identify(path):
        case Format.TFLITE:
            return read_tflite(read_file(path), str(path), options)
        case Format.TOSA:
            return read_tosa(read_file(path), str(path), options)
        case Format.ONNX:
            extras.require("onnx", extra="onnx", purpose=f"Reading {path}")
            from requant.formats.onnx import read_onnx

            return read_onnx(path, options).map(simplify)
        case Format.GRAPHDEF:
            return read_graphdef(read_file(path), str(path), options).map(simplify)
