"""Rows and numbers as spreadsheets write them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from requant.support.errors import SamplesError
from requant.support.files import read_file

_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]
_FAILED_FORMULA = re.compile(r"#[A-Z0-9/]+[!?]|#N/A|#{3,}")
_DELIMITERS = ("\t", ";", ",", "|", " ")
_GROUPING = re.compile("(?<=\\d)[ '\u00a0\u2019\u202f](?=\\d{3}(?!\\d))")
_SPELLINGS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other}]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
_TRUTHS = {"false": 0.0, "true": 1.0}
_MISSING = frozenset({"", "-", "?", "<na>", "n/a", "na", "null"})


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("#") and not _FAILED_FORMULA.fullmatch(self.cells[0])


def read_rows(path: Path) -> list[Row]:
    """The rows that hold something, without the empty cells at their ends."""
    decoded = from_bytes(read_file(path, SamplesError), cp_isolation=_ENCODINGS).best()
    if decoded is None:
        raise SamplesError(f"{path}: it is not text. Save it as CSV, in UTF-8.")
    lines = io.StringIO(str(decoded).removesuffix("\x1a"), newline=None).readlines()
    try:
        reader = csv.reader(lines, delimiter=_delimiter(lines), skipinitialspace=True)
        rows = [Row(reader.line_num, _trimmed(cells)) for cells in reader]
    except csv.Error as error:
        raise SamplesError(f"{path}: it is not CSV ({error}). Save it again.") from None
    return [row for row in rows if row.cells]


def _delimiter(lines: Sequence[str]) -> str:
    """The first that splits most lines. A comma may be a decimal mark, so it comes late."""
    filled = [line for line in lines[:200] if line.strip() and not line.startswith("#")]
    for delimiter in _DELIMITERS:
        widths = Counter(len(cells) > 1 for cells in csv.reader(filled, delimiter=delimiter))
        if widths[True] >= widths[False]:
            return delimiter
    return ","


def _trimmed(cells: Iterable[str]) -> list[str]:
    kept = [cell.strip() for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _plain(cell: str) -> str:
    return _GROUPING.sub("", cell).replace("\u2212", "-")


def parse_number(cell: str, decimal_mark: str = ".") -> float | None:
    text = _plain(cell)
    if _SPELLINGS[decimal_mark].fullmatch(text):
        return float(text.replace("," if decimal_mark == "." else ".", "").replace(",", "."))
    return float(text) if _NOT_FINITE.fullmatch(text) else _TRUTHS.get(text.casefold())


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING or bool(_FAILED_FORMULA.fullmatch(cell))


def is_number(cell: str) -> bool:
    return any(parse_number(cell, mark) is not None for mark in _SPELLINGS)


def decimal_mark(path: Path, rows: Iterable[Row]) -> str:
    """A point or a comma, as told by the first number that can be read in only one way."""
    doubt = None
    for row in rows:
        for cell in row.cells:
            by_point, by_comma = parse_number(cell, "."), parse_number(cell, ",")
            if (by_point is None) != (by_comma is None):
                return "," if by_point is None else "."
            if doubt is None and by_point is not None and "," in cell:
                doubt = f"line {row.line}: {cell!r} may be {by_point:g} or {by_comma:g}"
    if doubt:
        raise SamplesError(f"{path}, {doubt}. Save it with decimal points and no digit grouping.")
    return "."
