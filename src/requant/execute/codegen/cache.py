"""Object code on disk. Whatever goes wrong with it costs only the time to compile again."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from requant.errors import OutputError
from requant.files import write_file

_FORMAT = b"requant code 1\n"
_SUFFIX = ".code"
_MOST_BYTES = 2**26
_TRIM_ONE_IN = 64


class CodeCache:
    """Entries are written whole or not at all, so any number of processes can share a folder."""

    def __init__(self, folder: Path, most_bytes: int = _MOST_BYTES) -> None:
        self.folder, self.most_bytes = folder, most_bytes

    @classmethod
    def default(cls) -> "CodeCache":
        if chosen := os.environ.get("REQUANT_CACHE"):
            return cls(Path(chosen))
        from platformdirs import user_cache_path

        return cls(user_cache_path("requant", appauthor=False))

    def get(self, name: str, make: Callable[[], bytes]) -> bytes:
        path = self.folder / f"{name}{_SUFFIX}"
        code = self._read(path)
        if code is None:
            code = make()
            with suppress(OSError, OutputError):
                self._write(path, code)
        return code

    def trim(self) -> None:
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

    def _read(self, path: Path) -> bytes | None:
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        code = entry[len(_header(path, b"")) :]
        if not entry.startswith(_header(path, code)):
            return None
        with suppress(OSError):
            os.utime(path)
        return code

    def _write(self, path: Path, code: bytes) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        header = _header(path, code)
        write_file(path, header + code)
        # Listing the folder takes longer than compiling a kernel, so only some writes do it.
        if header[-1] % _TRIM_ONE_IN == 0 or len(code) * _TRIM_ONE_IN > self.most_bytes:
            self.trim()


def _header(path: Path, code: bytes) -> bytes:
    """It ties the code to its name, so that a damaged or misplaced entry is never run."""
    return _FORMAT + hashlib.sha256(path.name.encode() + code).digest()
