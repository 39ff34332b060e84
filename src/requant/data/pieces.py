"""Samples as they were found, before any model has a say."""

import math
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from requant.ir import Array, Shape
from requant.support.errors import SamplesError

UNNAMED = ""
"""The key of samples that do not say which input they are for."""


@dataclass(frozen=True, slots=True)
class Piece:
    """An array of one sample or of many. `load` maps it anew, so that no page of it stays."""

    origin: str
    shape: Shape
    dtype: np.dtype[Any]
    load: Callable[[], Array]

    @staticmethod
    def of(origin: str, array: Array) -> "Piece":
        return Piece(origin, array.shape, array.dtype, lambda: array)


@dataclass(frozen=True)
class Table:
    """Rows of text. Only the size of an input tells which columns are its values."""

    path: Path


Part = Piece | Table | Path
"""A bare path is a picture, which only an input can give a size."""


@dataclass(frozen=True)
class Source:
    origin: str
    columns: Mapping[str, Sequence[Part]]
    """The parts under each key, in order."""
    labels: Array | None = None
    files: Sequence[Path] = field(default=(), repr=False)
    """For a folder, the file behind each part."""


class Spool:
    """A temporary file for arrays that can be read only once, or only from the start."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as its pieces)
        weakref.finalize(self, self.file.close)

    def write(self, origin: str, chunks: Iterable[bytes]) -> int:
        """Append, and return where the bytes start."""
        offset = self.file.seek(0, os.SEEK_END)
        for chunk in chunks:
            try:
                self.file.write(chunk)
                self.file.flush()
            except OSError as error:
                raise SamplesError(
                    f"{origin}: cannot unpack it to a temporary file ({error.strerror}). "
                    "Free some disk space, or save the samples as .npy."
                ) from None
        return offset

    def keep(self, origin: str, array: Array) -> Piece:
        shape, dtype = array.shape, array.dtype
        offset = self.write(origin, [array.tobytes()])
        return Piece(origin, shape, dtype, lambda: map_array(self.file, offset, shape, dtype))


def map_array(
    file: IO[bytes] | Path, offset: int, shape: Shape, dtype: np.dtype[Any], fortran: bool = False
) -> Array:
    if not math.prod(shape):
        return np.empty(shape, dtype)
    return np.asarray(np.memmap(file, dtype, "r", offset, shape, "F" if fortran else "C"))


def check_numeric(origin: str, dtype: np.dtype[Any]) -> None:
    if dtype.hasobject:
        raise SamplesError(
            f"{origin}: it holds Python objects, which requant never unpickles. "
            "Save one numeric array, such as np.stack(samples)."
        )
    if dtype.kind not in "biuf":
        raise SamplesError(f"{origin}: it holds {dtype}, not real numbers. Save a numeric array.")
