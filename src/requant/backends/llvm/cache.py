"""Object code on disk. Whatever goes wrong with it costs only the time to compile again."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from requant.support.errors import OutputError
from requant.support.files import write_file

_FORMAT = b"requant code 1\n"
_SUFFIX = ".code"
_MOST_BYTES = 2**26
_TRIMS_TO_A_FILL = 16


def name_for(*parts: str | bytes) -> str:
    """A name for an entry, or a function, that depends on just these."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8))
        digest.update(data)
    return "f" + digest.hexdigest()[:40]


def code_cache() -> "Cache":
    chosen = os.environ.get("REQUANT_CACHE")
    return _cache_in(Path(chosen) if chosen else user_cache_path("requant", appauthor=False))


@cache
def _cache_in(folder: Path) -> "Cache":
    return Cache(folder, _MOST_BYTES)


class Cache:
    """Entries are written whole or not at all, so any number of processes can share a folder."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self.folder, self.most_bytes = folder, most_bytes
        self._bytes_until_trim = 0

    def read(self, name: str) -> bytes | None:
        path = self._path(name)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        data = entry[len(_header(path, b"")) :]
        if not entry.startswith(_header(path, data)):
            return None
        with suppress(OSError):
            os.utime(path)
        return data

    def write(self, name: str, data: bytes) -> None:
        if len(data) > self.most_bytes:
            return
        path = self._path(name)
        with suppress(OSError, OutputError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_file(path, _header(path, data) + data)
        # Listing the folder takes longer than compiling a kernel, so few writes but the first do.
        self._bytes_until_trim -= len(data)
        if self._bytes_until_trim <= 0:
            self._bytes_until_trim = self.most_bytes // _TRIMS_TO_A_FILL
            with suppress(OSError):
                self._remove_models()
            with suppress(OSError):
                self._trim()

    def _remove_models(self) -> None:
        """Version 0.1 kept compiled models here, with their weights; some perhaps half written."""
        models = self.folder / "models"
        for path in (*models.glob(f"*{_SUFFIX}"), *models.glob(".requant-*.tmp")):
            _remove_if_ours(path)
        models.rmdir()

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
                _remove_if_ours(path)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}{_SUFFIX}"


def _header(path: Path, data: bytes) -> bytes:
    """It ties the data to its name, so that a damaged or misplaced entry is never run."""
    digest = hashlib.sha256(path.name.encode())
    digest.update(data)
    return _FORMAT + digest.digest()


def _remove_if_ours(path: Path) -> None:
    """The user may have chosen a folder that holds other things too."""
    with suppress(OSError):
        with path.open("rb") as file:
            is_ours = file.read(len(_FORMAT)) == _FORMAT
        if is_ours:
            path.unlink()
