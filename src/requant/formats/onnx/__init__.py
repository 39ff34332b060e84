"""Reading ONNX models. Importing this needs the extra `onnx`."""

from requant.formats.onnx.reader import read_onnx

__all__ = ["read_onnx"]
