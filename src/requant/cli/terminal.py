"""Writing to the terminal. Names come from models, so nothing is printed as markup or escapes."""

import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from typing import TextIO

from requant.support.diagnostics import Advance
from requant.support.errors import OutputError


def say(lines: Iterable[str]) -> None:
    """A reader that has seen enough, such as `head`, does not undo the work."""
    try:
        _write(lines, sys.stdout)
    except BrokenPipeError:
        pass
    except OSError as failure:
        raise OutputError(f"Cannot write to standard output ({failure.strerror}).") from None


def complain(kind: str, message: str) -> None:
    with suppress(OSError):
        _write(f"{kind}: {message}".split("\n"), sys.stderr)


def _write(lines: Iterable[str], stream: TextIO | None) -> None:
    if stream is None:  # it was closed before we started
        return
    encoding = stream.encoding or "utf-8"
    text = "".join(f"{_inert(line)}\n" for line in lines)
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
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
    say(json.dumps(_plain(result), indent=2, allow_nan=False).split("\n"))


def _plain(value: object) -> object:
    """A result as JSON can hold it, less the fields that its repr leaves out as bulk."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value) if field.repr}
    elif hasattr(value, "tolist"):
        value = value.tolist()
    match value:
        case Mapping():
            return {str(key): _plain(each) for key, each in value.items()}
        case list() | tuple():
            return [_plain(each) for each in value]
        case float():
            return value if math.isfinite(value) else None
        case None | int() | str():
            return value
    return str(value)


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> Iterator[str]:
    """Aligned columns, those numbered in `right` flush right."""
    cells = [[_inert(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i])
            for i, cell in enumerate(row)
        )
        yield ("  " + "  ".join(padded)).rstrip()


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=total)
    with bar:
        yield lambda steps: bar.advance(task, steps)
