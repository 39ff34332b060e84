"""Compiled things on disk. Whatever goes wrong with them costs only the time to compile again."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from requant.support.errors import OutputError
from requant.support.files import write_file

_FORMAT = b"requant code 1\n"
_SUFFIX = ".code"
_TRIM_ONE_IN = 64
_LARGE_SHARE = 0.001


def name_for(*parts: str | bytes) -> str:
    """A name for an entry, or a function, that depends on just these."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8))
        digest.update(data)
    return "f" + digest.hexdigest()[:40]


def code_cache() -> "Cache":
    return Cache(_home(), most_bytes=2**26)


def _home() -> Path:
    if chosen := os.environ.get("REQUANT_CACHE"):
        return Path(chosen)
    from platformdirs import user_cache_path

    return user_cache_path("requant", appauthor=False)


class Cache:
    """Entries are written whole or not at all, so any number of processes can share a folder."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self.folder, self.most_bytes = folder, most_bytes

    def read(self, name: str) -> bytes | None:
        path = self._path(name)
        try:
            with path.open("rb", buffering=0) as file:
                header, data = file.read(len(_header(path, b""))), file.readall()
        except OSError:
            return None
        if header != _header(path, data):
            return None
        with suppress(OSError):
            os.utime(path)
        return data

    def write(self, name: str, data: bytes) -> None:
        if len(data) > self.most_bytes:
            return
        path = self._path(name)
        header = _header(path, data)
        with suppress(OSError, OutputError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_file(path, header + data)
            # Listing the folder takes longer than compiling a kernel, so only some writes do it.
            if header[-1] % _TRIM_ONE_IN == 0 or len(data) > _LARGE_SHARE * self.most_bytes:
                self._trim()

    def _trim(self) -> None:
        """Remove the entries that have gone unused the longest, until the rest fit."""
        entries = []
        for path in self.folder.glob(f"*{_SUFFIX}"):
            with suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.most_bytes:
                path.unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}{_SUFFIX}"


def _header(path: Path, data: bytes) -> bytes:
    """It ties the data to its name, so that a damaged or misplaced entry is never run."""
    digest = hashlib.sha256(path.name.encode())
    digest.update(data)
    return _FORMAT + digest.digest()
