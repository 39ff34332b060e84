"""NumPy's .npy and .npz files. Only their headers are parsed, so nothing is ever unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from requant.data.pieces import Piece, Spool, check_numeric, map_array
from requant.ir import Shape
from requant.support.errors import SamplesError
from requant.support.limits import MAX_DECOMPRESSED_BYTES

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


def read_npz(path: Path) -> dict[str, Piece]:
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
                    pieces[key] = _unpack(file, f"{path}[{key}]", member.file_size)
            except _NotNumericError as complaint:
                complaints.append(complaint)
    if complaints and pieces.keys() <= {"y", "labels"}:
        raise complaints[0]
    return pieces


class _NotNumericError(SamplesError):
    pass


def _unpack(file: IO[bytes], origin: str, size: int) -> Piece:
    shape, fortran, dtype = _header(file, origin, size)
    spool = Spool()
    spool.write(origin, iter(partial(file.read, _CHUNK), b""))
    _check_length(origin, shape, dtype, spool.file.tell())
    return Piece(origin, shape, dtype, lambda: map_array(spool.file, 0, shape, dtype, fortran))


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
