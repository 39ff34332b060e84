"""TOSA 1.0, to and from primitives: primitives <> `Program` <> flatbuffer or MLIR text."""

from requant.formats.tosa.encode import encode
from requant.formats.tosa.program import Program
from requant.formats.tosa.reader import read_tosa
from requant.formats.tosa.serialize import to_flatbuffer, to_mlir

__all__ = ["Program", "encode", "read_tosa", "to_flatbuffer", "to_mlir"]
