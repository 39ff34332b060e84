"""Writing to the terminal. Names come from models, so nothing is printed as markup or escapes."""

import errno
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from typing import TextIO

import numpy as np
from pydantic_core import to_json
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from requant.support.diagnostics import Advance
from requant.support.errors import OutputError

_READER_LEFT = (errno.EPIPE, errno.EINVAL)  # Windows gives either


def say(lines: Iterable[str]) -> None:
    """A reader that has seen enough, such as `head`, does not undo the work."""
    try:
        _write(lines, sys.stdout)
    except OSError as failure:
        if failure.errno not in _READER_LEFT:
            raise OutputError(f"Cannot write to standard output ({failure.strerror}).") from None


def complain(kind: str, message: str) -> None:
    with suppress(OSError):
        _write(f"{kind}: {message}".split("\n"), sys.stderr)


def _write(lines: Iterable[str], stream: TextIO | None) -> None:
    if stream is None:  # it was closed before we started
        return
    try:
        stream.writelines(f"{_inert(line)}\n" for line in lines)
        stream.flush()
    except OSError:
        # Python would try the unwritten rest again as it exits, and report that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def _inert(text: str) -> str:
    """`text` with its control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def show_warning(message: Warning | str, *_details: object, **_more: object) -> None:
    complain("warning", str(message))


def say_json(result: object) -> None:
    text = to_json(
        _shown(result), indent=2, ensure_ascii=True, inf_nan_mode="null", fallback=_plain
    )
    say(text.decode().split("\n"))


def _shown(value: object) -> object:
    """A result less the fields that its repr leaves out as bulk."""
    if is_dataclass(value):
        return {each.name: _shown(getattr(value, each.name)) for each in fields(value) if each.repr}
    return list(map(_shown, value)) if isinstance(value, list | tuple) else value


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> Iterator[str]:
    """Aligned columns, those numbered in `right` flush right."""
    grid = Table.grid(padding=(0, 2))
    for index in range(len(rows[0]) if rows else 0):
        grid.add_column(justify="right" if index in right else "left")
    for row in rows:
        grid.add_row(*(Text(_inert(cell)) for cell in row))
    for line in Console(width=sys.maxsize).render_lines(grid, pad=False):
        yield "  " + "".join(segment.text for segment in line).rstrip()


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Advance]:
    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=total)
    with bar:
        yield lambda steps: bar.advance(task, steps)
