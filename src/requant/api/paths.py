"""Writing a command's files: all of them or none, and never over what it reads."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from requant.support.errors import OutputError
from requant.support.files import PathLike, check_writable, replacing


def as_path(given: object) -> Path | None:
    return Path(given) if isinstance(given, str | os.PathLike) else None


def check_outputs(
    outputs: Sequence[PathLike | None], inputs: Sequence[object], *, first_is_folder: bool = False
) -> None:
    """Refuse before the work starts. Whatever is no path is passed over."""
    taken = {os.path.realpath(path): "an input" for path in map(as_path, inputs) if path}
    for index, path in enumerate(map(as_path, outputs)):
        if path is None:
            continue
        check_writable(path, folder=first_is_folder and index == 0)
        place = os.path.realpath(path)
        if place in taken and not path.is_char_device():
            raise OutputError(f"{path}: it is also {taken[place]}. Choose another name.")
        taken[place] = "another output"


@contextmanager
def also_writing(texts: Mapping[Path, str]) -> Iterator[None]:
    """Write these files aside first, and put them in place once the block has written its own."""
    with ExitStack() as pending:
        for path, text in texts.items():
            file = pending.enter_context(replacing(path))
            file.write(text.encode())
            file.flush()
        yield
