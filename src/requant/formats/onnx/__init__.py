"""Reading ONNX models."""

from pathlib import Path

from requant import extras
from requant.formats.options import ReadOptions
from requant.ir import Model


def read_onnx(path: Path, options: ReadOptions | None = None) -> Model:
    """The model in `path`, with its constants folded and its pictures NHWC."""
    extras.require("onnx", extra="onnx", purpose="Reading an ONNX model")
    from requant.formats.onnx.reader import read

    return read(path, options or ReadOptions())
