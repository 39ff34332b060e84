"""Telling the files that requant wrote, and may write again, from other people's work."""

import mimetypes
import os
from collections.abc import Iterable
from pathlib import Path

from requant.formats.c_source import C_SUFFIXES
from requant.formats.loading import FRAMEWORK_SUFFIXES
from requant.formats.tflite import read_tflite, recorded_target
from requant.support.diagnostics import collect_remarks
from requant.support.errors import ModelError, OutputError
from requant.support.files import read_file

_SOURCE_CODE = frozenset({*C_SUFFIXES, ".inc", ".ino", ".py", ".rs", ".s"})
_MODELS = frozenset({".mlir", ".onnx", ".tflite", ".tosa"})
_DATA = frozenset({".elf", ".gz", ".hex", ".md", ".npy", ".npz", ".pkl", ".toml", ".yaml", ".yml"})
_MARK = b"written by requant"
_ONNX_PRODUCER = b"\x12\x07requant"


def names_a_format(suffix: str) -> bool:
    """Whether it promises some kind of contents, as .txt does, and .bin or .v2 does not."""
    _, standard = mimetypes.MimeTypes().types_map  # Python's own, the same on every system
    is_standard = suffix in standard and suffix != ".bin"
    return is_standard or suffix in _SOURCE_CODE | FRAMEWORK_SUFFIXES | _MODELS | _DATA


def check_replaceable(path: Path) -> None:
    """An output that is named takes the place of an earlier result, but not of anyone's source."""
    head, suffix = _head(path), path.suffix.lower()
    if head and suffix in _SOURCE_CODE and not _is_marked(path):
        raise _foreign(path, "source code")
    is_foreign_onnx = suffix == ".onnx" and head.startswith(b"\x08") and _ONNX_PRODUCER not in head
    if is_foreign_onnx or (head and suffix in FRAMEWORK_SUFFIXES):
        raise _foreign(path, "a model")
    if head[4:8] == b"TFL3" and _is_float_original(path):
        raise _foreign(path, "a float model")


def check_replaceable_in(folder: Path, names: Iterable[str]) -> None:
    """Source code says that requant wrote it, and so vouches for the data written beside it."""
    paths = [path for name in names if _head(path := folder / name)]
    is_ours = any(map(_is_marked, paths))
    for path in paths:
        check_replaceable(path)
        if not _is_marked(path) and (not is_ours or path.suffix == ".txt"):
            raise _foreign(path, "a file")


def _head(path: Path) -> bytes:
    """Nothing, where there is nothing to lose."""
    has_contents = os.path.isfile(path) and path.stat().st_size  # noqa: PTH113 (for overlong names)
    return read_file(path, OutputError, size=128) if has_contents else b""


def _is_marked(path: Path) -> bool:
    return _MARK in _head(path).partition(b"\n")[0].lower()


def _is_float_original(path: Path) -> bool:
    """Version 0.1.0 left no record, so any integer model may be an earlier result."""
    try:
        with collect_remarks():
            model = read_tflite(read_file(path))
    except ModelError:
        return False
    values = (value for graph in model.graphs for value in graph.values())
    return not (recorded_target(model) or any(value.is_quantized for value in values))


def _foreign(path: Path, kind: str) -> OutputError:
    return OutputError(
        f"{path}: it is {kind} that requant did not write, and would be lost. "
        "Choose another output, or remove that file."
    )
