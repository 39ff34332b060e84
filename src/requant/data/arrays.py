"""Samples as they were found, in memory or in NumPy's files, of which nothing is ever unpickled."""

import math
import os
import tempfile
import tokenize
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from requant.data.labels import Labels, names_labels
from requant.ir import Array, Shape
from requant.support.errors import OutputError, SamplesError
from requant.support.limits import MAX_DECOMPRESSED_BYTES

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
class Source:
    origin: str
    arrays: Mapping[str, Sequence[Piece]]
    """Those under each key, in order. Pictures, sound and tables need an input to give a shape."""
    labels: Labels = field(default_factory=Labels)
    """One for each file."""
    files: Sequence[Path] = field(default=(), repr=False)
    """The files of a folder, or the one file that holds no arrays."""


class Spool:
    """A temporary file for arrays that can be read only once, or only from the start."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as its pieces)
        weakref.finalize(self, _discard, self.file)

    def write(self, origin: str, chunks: Iterable[bytes]) -> int:
        """Append, and return where the bytes start."""
        offset = self.file.seek(0, os.SEEK_END)
        for chunk in chunks:
            try:
                self.file.write(chunk)
                self.file.flush()
            except OSError as error:
                raise OutputError(
                    f"{origin}: cannot hold it in {tempfile.gettempdir()} ({error.strerror}). "
                    "Free some space there, or set TMPDIR to another folder."
                ) from None
        return offset

    def keep(self, origin: str, array: Array) -> Piece:
        shape, dtype = array.shape, array.dtype
        offset = self.write(origin, [array.tobytes()])
        return Piece(origin, shape, dtype, lambda: map_array(self.file, offset, shape, dtype))


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, closing tries the failed write again.
        file.close()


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


_CHUNK = 2**20
_DAMAGE = (
    EOFError,
    NotImplementedError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_npy(path: Path) -> Piece:
    with _reading(str(path)), path.open("rb") as file:
        shape, fortran, dtype = _header(file, str(path), path.stat().st_size)
        load = partial(map_array, path, file.tell(), shape, dtype, fortran)
    return Piece(str(path), shape, dtype, load)


def read_npz(path: Path, spool: Spool) -> dict[str, Piece]:
    """The numeric arrays of an archive. Others, such as class names, are passed over."""
    pieces, complaints = {}, []
    with _reading(str(path)), zipfile.ZipFile(path) as archive:
        members = [each for each in archive.infolist() if each.filename.endswith(".npy")]
        if sum(member.file_size for member in members) > MAX_DECOMPRESSED_BYTES:
            raise SamplesError(
                f"{path}: it unpacks to more than the limit of {MAX_DECOMPRESSED_BYTES >> 30} GB. "
                "Save the samples as .npy, which is read in place."
            )
        for member in members:
            key = member.filename.removesuffix(".npy")
            try:
                with archive.open(member) as file:
                    pieces[key] = _unpack(file, f"{path}[{key}]", member.file_size, spool)
            except _NotNumericError as complaint:
                complaints.append(complaint)
    if complaints and all(map(names_labels, pieces)):
        raise complaints[0]
    return pieces


class _NotNumericError(SamplesError):
    pass


def _unpack(file: IO[bytes], origin: str, size: int, spool: Spool) -> Piece:
    shape, fortran, dtype = _header(file, origin, size)
    offset = spool.write(origin, iter(partial(file.read, _CHUNK), b""))
    _check_length(origin, shape, dtype, spool.file.tell() - offset)
    return Piece(origin, shape, dtype, lambda: map_array(spool.file, offset, shape, dtype, fortran))


def _header(file: IO[bytes], origin: str, size: int) -> tuple[Shape, bool, np.dtype[Any]]:
    stream: Any = npy  # its readers carry no annotations
    major, _ = stream.read_magic(file)
    read = stream.read_array_header_1_0 if major == 1 else stream.read_array_header_2_0
    shape, fortran, dtype = read(file)
    try:
        check_numeric(origin, dtype)
    except SamplesError as error:
        raise _NotNumericError(*error.args) from None
    _check_length(origin, shape, dtype, size - file.tell())
    return shape, fortran, dtype


def _check_length(origin: str, shape: Shape, dtype: np.dtype[Any], available: int) -> None:
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > available:
        raise SamplesError(
            f"{origin}: the file is cut off before the end of its {list(shape)} values. "
            "Copy or save it again."
        )


@contextmanager
def _reading(origin: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise SamplesError(
            f"{origin}: it is cut off, damaged, or not a NumPy file ({error}). "
            "Save it again with np.save or np.savez."
        ) from None
