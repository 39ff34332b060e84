"""Reading and writing TFLite files."""

from requant.formats.tflite.container import operator_names
from requant.formats.tflite.reader import read_tflite
from requant.formats.tflite.write_model import serialize_tflite, write_tflite

__all__ = ["operator_names", "read_tflite", "serialize_tflite", "write_tflite"]
