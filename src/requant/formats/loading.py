"""Telling a model's format from its bytes, and calling its reader or its framework."""

import os
from enum import Enum
from pathlib import Path
from typing import NoReturn

from requant.formats.c_folder import CFolder, is_c_folder
from requant.formats.graphdef import read_graphdef
from requant.formats.keras import HDF5_MAGIC, read_keras
from requant.formats.pytorch import export_archive, export_module
from requant.formats.saved_model import GRAPH_FILE, export_saved_model
from requant.formats.tflite import read_tflite
from requant.formats.tosa import read_tosa
from requant.ir import Model
from requant.options import ReadOptions
from requant.passes import simplify
from requant.passes.states import with_states
from requant.support import extras
from requant.support.errors import ModelError
from requant.support.files import read_file

_CHECKPOINTS = (".pt", ".pth", ".safetensors")


def is_hexagon_folder(path: Path) -> bool:
    return os.path.lexists(path / "graph.json")


def refuse_folder(path: Path) -> NoReturn:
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
    if head.startswith(b"version https:"):
        raise ModelError(f"{path}: this is a Git LFS pointer, not the model. Run: git lfs pull")
    if suffix in _CHECKPOINTS:
        raise ModelError(
            f"{path}: this is a checkpoint, which needs the model's own code. In PyTorch, save a "
            ".pt2 with torch.export.save, or pass the module to requant.load: see docs/pytorch.md."
        )
    if suffix == ".mlir":
        raise ModelError(f"{path}: requant writes MLIR but does not read it. Use the .tosa form.")


class Format(Enum):
    TFLITE = "TFLite"
    TOSA = "TOSA"
    ONNX = "ONNX"
    GRAPHDEF = "TensorFlow GraphDef"
    KERAS = "Keras"
    PYTORCH = "PyTorch"
    SAVED_MODEL = "TensorFlow SavedModel"


_BY_IDENTIFIER = {b"TFL3": Format.TFLITE, b"TOSA": Format.TOSA}
_CONTAINERS = {
    **dict.fromkeys((".h5", ".hdf5", ".keras"), Format.KERAS),
    ".pt2": Format.PYTORCH,
}
_PROTOBUFS = {".onnx": Format.ONNX, ".pb": Format.GRAPHDEF}
# A protobuf has no magic number, but ONNX starts with its version and a GraphDef with a node.
_BY_FIRST_FIELD = {b"\x08": Format.ONNX, b"\x0a": Format.GRAPHDEF}

FRAMEWORK_SUFFIXES = frozenset({*_CHECKPOINTS, *_CONTAINERS, ".pb"})
"""Of what training frameworks write, and requant never does."""


def identify(path: Path) -> Format:
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        if os.path.lexists(path / GRAPH_FILE):
            return Format.SAVED_MODEL
        refuse_folder(path)
    head = read_file(path, size=16)
    if head[4:8] in _BY_IDENTIFIER:
        return _BY_IDENTIFIER[head[4:8]]
    refuse_foreign(path, head)
    suffix = path.suffix.lower()
    if head.startswith(HDF5_MAGIC) or suffix in _CONTAINERS:
        return _CONTAINERS.get(suffix, Format.KERAS)
    if path.name == GRAPH_FILE and not head.startswith(b"\x0a"):
        return Format.SAVED_MODEL
    if suffix in _PROTOBUFS:
        return _BY_FIRST_FIELD.get(head[:1], _PROTOBUFS[suffix])
    raise ModelError(
        f"{path}: this is not a TFLite, Keras, ONNX, PyTorch, TensorFlow or TOSA model. "
        "Check that it is the right file, and that it was copied whole."
    )


def model_files(path: Path) -> set[Path]:
    """Those that exist of the files that hold a model and its weights."""
    files = {path}
    match identify(path):
        case Format.SAVED_MODEL:
            folder = path if path.is_dir() else path.parent
            files = {folder / GRAPH_FILE, *folder.glob("variables/*")}
        case Format.ONNX if extras.is_installed("onnx"):
            from requant.formats.onnx.parser import external_files

            files |= external_files(read_file(path), path)
    return set(filter(os.path.isfile, files))


def stored_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in model_files(path))


def load_model(path: Path, options: ReadOptions | None = None) -> Model:
    """A training framework's graph is simplified, so that it is as a converter would leave it."""
    options = options or ReadOptions()
    return with_states(_read(path, options), options.state)


def _read(path: Path, options: ReadOptions) -> Model:
    match identify(path):
        case Format.TFLITE:
            return read_tflite(read_file(path), str(path), options)
        case Format.TOSA:
            return read_tosa(read_file(path), str(path), options)
        case Format.ONNX:
            extras.require("onnx", extra="onnx", purpose=f"Reading {path}")
            return _read_onnx(path, options)
        case Format.GRAPHDEF:
            return read_graphdef(read_file(path), str(path), options).map(simplify)
        case Format.KERAS:
            return read_keras(read_file(path), str(path), options).map(simplify)
        case Format.PYTORCH:
            return _read_onnx(path, options, export_archive(path))
        case Format.SAVED_MODEL:
            return read_tflite(export_saved_model(path), str(path), options)


def load_module(module: object, example_inputs: object, options: ReadOptions) -> Model:
    """A PyTorch model that is in memory."""
    model = _read_onnx(Path(type(module).__name__), options, export_module(module, example_inputs))
    return with_states(model, options.state)


def _read_onnx(path: Path, options: ReadOptions, exported: bytes | None = None) -> Model:
    from requant.formats.onnx import read_onnx

    return read_onnx(path, options, exported).map(simplify)
