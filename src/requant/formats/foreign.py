"""Models that we know but cannot read as graphs, and what to do with each."""

import os
from pathlib import Path
from textwrap import indent
from typing import NoReturn

from requant.support.errors import ModelError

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
