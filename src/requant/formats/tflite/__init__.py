"""Reading and writing TFLite files."""

from requant.formats.tflite.container import operator_names, recorded_target, with_target
from requant.formats.tflite.reader import read_tflite
from requant.formats.tflite.write_model import serialize_tflite, write_tflite

__all__ = [
    "operator_names",
    "read_tflite",
    "recorded_target",
    "serialize_tflite",
    "with_target",
    "write_tflite",
]
