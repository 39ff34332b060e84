"""Zip archives that hold a model, whose members may not unpack to more than a model could."""

import io
import zipfile
import zlib
from collections.abc import Callable

from requant.formats.importer import MalformedError, require
from requant.support.limits import MAX_FILE_BYTES

_SMALL_BYTES, _BEST_COMPRESSION = 2**26, 100
_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError)
# zipfile puts no bound on one step of the other methods.
_BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


def unzip(data: bytes, kind: str, is_wanted: Callable[[str], bool] = bool) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = [entry for entry in archive.infolist() if is_wanted(entry.filename)]
            size = sum(entry.file_size for entry in entries)
            most = min(max(len(data) * _BEST_COMPRESSION, _SMALL_BYTES), MAX_FILE_BYTES)
            require(size <= most, f"it would unpack to {size:,} bytes")
            return {entry.filename: _member(archive, entry) for entry in entries}
    except _FAULTS:
        raise MalformedError(f"this is no {kind}, or is damaged") from None


def _member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    require(entry.compress_type in _BOUNDED_METHODS, f"{entry.filename} is packed unusually")
    with archive.open(entry) as file:
        return file.read(entry.file_size)
