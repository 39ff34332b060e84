"""Writing to the terminal. Names come from models, so nothing is printed as markup or escapes."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import TextIO

from requant.diagnostics import Advance


def say(lines: Iterable[str]) -> None:
    for line in lines:
        _write(line, sys.stdout)


def complain(kind: str, message: str) -> None:
    for line in f"{kind}: {message}".split("\n"):
        _write(line, sys.stderr)


def _write(line: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(
        _inert(line).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True
    )


def _inert(text: str) -> str:
    """`text` with its control characters spelled out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def show_warning(message: Warning | str, *_details: object, **_more: object) -> None:
    complain("warning", str(message))


def say_json(result: object) -> None:
    """The fields of a result, less those that its repr leaves out as bulk."""

    def plain(value: object) -> object:
        if is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in fields(value) if field.repr}
        return value.item() if hasattr(value, "item") else str(value)

    print(json.dumps(result, indent=2, default=plain), flush=True)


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
