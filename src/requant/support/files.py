"""Reading files with clear errors, and writing them whole or not at all."""

import io
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from requant.support.errors import ModelError, OutputError, RequantError
from requant.support.limits import MAX_FILE_BYTES

PathLike = str | os.PathLike[str]


def read_file(path: Path, error: type[RequantError] = ModelError, size: int | None = None) -> bytes:
    """The bytes, or the first `size`, of a file that is neither missing, empty nor too large."""
    try:
        with path.open("rb") as file:
            length = os.fstat(file.fileno()).st_size
            if length > MAX_FILE_BYTES:
                raise error(f"{path}: the file is over the limit of 2 GB. Use a smaller one.")
            data = file.read(size or length)
    except OSError as failure:
        raise error(f"{path}: cannot read it ({_cause(failure)}). Check the path.") from None
    if not data:
        raise error(f"{path}: the file is empty. Copy or export it again.")
    return data


def check_writable(path: Path, *, folder: bool = False) -> None:
    """Fail before long work, not after it, where `path` plainly cannot be written."""
    if _is_device(path) and not folder:
        return
    parent = path.resolve().parent
    if not os.path.isdir(parent):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        raise _unwritable(path, f"there is no folder {path.parent}")
    if os.path.exists(path) and path.is_dir() != folder:  # noqa: PTH110
        raise _unwritable(path, "it is a file" if folder else "it is a folder")
    if not os.access(parent, os.W_OK):
        raise _unwritable(path, "its folder is read-only")
    if os.path.exists(path) and not os.access(path, os.W_OK):  # noqa: PTH110
        raise _unwritable(path, "it is read-only")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only when the block ends without an error."""
    check_writable(path)
    if _is_device(path):
        with _reporting(path), io.BufferedWriter(_Device(path, "w")) as device:
            yield device
        return
    destination = path.resolve()
    with _reporting(path), _folder_beside(destination) as folder:
        draft = folder / "draft"
        with draft.open("wb") as file:
            yield file
        if destination.exists():
            shutil.copymode(destination, draft)
        draft.replace(destination)


def write_file(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


@contextmanager
def also_writing(texts: Mapping[Path, str]) -> Iterator[None]:
    """Write these files aside first, and put them in place once the block has written its own."""
    with ExitStack() as pending:
        for path, text in texts.items():
            file = pending.enter_context(replacing(path))
            file.write(text.encode())
            file.flush()
        yield


def write_folder(path: Path, files: Mapping[str, bytes]) -> None:
    """Put `files` into the folder `path`. Other files in it are left alone."""
    check_writable(path, folder=True)
    destination = path.resolve()
    with _reporting(path), _folder_beside(destination) as folder:
        draft = folder / "draft"
        draft.mkdir()
        for name, data in files.items():
            check_writable(destination / name if destination.exists() else draft / name)
            (draft / name).write_bytes(data)
        if destination.exists():
            for name in files:
                (draft / name).replace(destination / name)
        else:
            draft.rename(destination)


class _Device(io.FileIO):
    """/dev/null seeks, but always to 0, which would mislead the writer of an archive."""

    def tell(self) -> int:
        raise io.UnsupportedOperation("a device has no position")


def _is_device(path: Path) -> bool:
    """Whether `path` is something like /dev/null or a pipe, which must not be replaced."""
    return os.path.exists(path) and not path.is_file() and not path.is_dir()  # noqa: PTH110


@contextmanager
def _folder_beside(path: Path) -> Iterator[Path]:
    """On the same file system, so that moving out of it is atomic.

    On Windows, what moves out of one of `tempfile`'s folders stays closed to other users.
    """
    folder = path.parent / f".requant-{secrets.token_hex(6)}"
    try:
        folder.mkdir()
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise _unwritable(path, _cause(failure)) from None


def _unwritable(path: Path, cause: str) -> OutputError:
    return OutputError(f"{path}: cannot write it ({cause}). Choose another place.")


def _cause(failure: OSError) -> str:
    return (failure.strerror or str(failure)).lower()
