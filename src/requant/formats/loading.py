"""Telling a model's format from its bytes, and calling its reader or saying how to export it."""

import os
from enum import Enum
from pathlib import Path
from textwrap import indent
from typing import NoReturn

from requant.formats.c_folder import CFolder, is_c_folder
from requant.formats.graphdef import read_graphdef
from requant.formats.tflite import read_tflite
from requant.formats.tosa import read_tosa
from requant.ir import Model
from requant.options import ReadOptions
from requant.passes import simplify
from requant.support import extras
from requant.support.errors import ModelError
from requant.support.files import read_file

_SAVED_MODEL = """import tensorflow as tf
converter = tf.lite.TFLiteConverter.from_saved_model({path!r})
open("model.tflite", "wb").write(converter.convert())"""

_KERAS = """import tensorflow as tf
converter = tf.lite.TFLiteConverter.from_keras_model(tf.keras.models.load_model({path!r}))
open("model.tflite", "wb").write(converter.convert())"""

_PYTORCH = """import torch
model = ...  # your module, with the weights of {path!r} loaded
torch.onnx.export(model.eval(), (example_input,), "model.onnx")"""


def is_hexagon_folder(path: Path) -> bool:
    return os.path.lexists(path / "graph.json")


def refuse_folder(path: Path) -> NoReturn:
    if (path / "saved_model.pb").exists():
        _export(path, "a TensorFlow SavedModel", _SAVED_MODEL, path)
    if is_hexagon_folder(path):
        raise ModelError(
            f"{path}: this is a Hexagon NN graph, which only run and compare take. "
            "Name the model that it was made from."
        )
    if is_c_folder(path):
        raise ModelError(
            f"{path}: this is generated C, which only verify takes. It computes what "
            f"{path / CFolder.read(path).model_file} does with --like tflite-micro: name that file."
        )
    raise ModelError(f"{path}: this is a folder. Name the model's file.")


def refuse_foreign(path: Path, head: bytes) -> None:
    """Raise if the file, which starts with `head`, is of a kind that we know but do not read."""
    suffix = path.suffix.lower()
    if path.name == "saved_model.pb" and not head.startswith(b"\x0a"):
        _export(path, "a TensorFlow SavedModel", _SAVED_MODEL, path.parent)
    if suffix in (".h5", ".hdf5", ".keras") or head.startswith(b"\x89HDF"):
        _export(path, "a Keras model", _KERAS, path)
    if suffix in (".pt", ".pt2", ".pth", ".safetensors"):
        _export(path, "a PyTorch model", _PYTORCH, path)
    if head.startswith(b"version https:"):
        raise ModelError(f"{path}: this is a Git LFS pointer, not the model. Run: git lfs pull")
    if suffix == ".mlir":
        raise ModelError(f"{path}: requant writes MLIR but does not read it. Use the .tosa form.")


def _export(path: Path, kind: str, lines: str, loaded: Path) -> NoReturn:
    script = indent(lines.format(path=str(loaded)), "    ")
    raise ModelError(
        f"{path}: this is {kind}, which only its own framework can read. "
        f"Export it, and give requant the result:\n\n{script}"
    )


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


def stored_bytes(path: Path) -> int:
    """The size of a model that has been read, with the files that hold its weights."""
    files = {path}
    if path.is_file() and identify(path) is Format.ONNX:
        from requant.formats.onnx.parser import external_files

        files.update(each for each in external_files(read_file(path), path) if each.is_file())
    return sum(file.stat().st_size for file in files)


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
