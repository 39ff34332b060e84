"""CSV with a sample or a time step a row, and perhaps titles, a header, times and labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from requant.data.arrays import Piece
from requant.data.headings import Sheet, choose_columns, is_class_number
from requant.data.preprocessing import Fitted, InputPort, squeezed
from requant.data.spreadsheets import (
    Row,
    decimal_mark,
    is_missing,
    is_number,
    parse_number,
    read_rows,
)
from requant.ir import Array
from requant.options import SampleOptions
from requant.support.diagnostics import note
from requant.support.errors import SamplesError, UsageError
from requant.support.wording import counted, some


@dataclass(frozen=True)
class TableSamples:
    samples: Fitted
    headings: Sequence[str]
    labels: Sequence[str]
    """As text, since words are numbered over all the files of a folder."""
    rows_left: int = 0
    """After the last whole window."""


def read_tables(
    paths: Sequence[Path], port: InputPort, options: SampleOptions
) -> tuple[list[Fitted], list[str]]:
    """The samples of each table, and the labels of all."""
    tables = [_read_table(path, port, options) for path in paths]
    first = tables[0]
    for path, table in zip(paths, tables, strict=True):
        if table.headings != first.headings:
            raise SamplesError(
                f"{path}: its columns ({some(table.headings)}) are not those of {paths[0]} "
                f"({some(first.headings)}). Head them alike, or choose them with --columns."
            )
    if not any(table.samples.count for table in tables):
        raise SamplesError(
            f"{paths[0]}: its {counted(first.rows_left, 'row')} are too few for one window of "
            f"{port}. Give a longer log."
        )
    if left := sum(table.rows_left for table in tables):
        note(f"Left out {counted(left, 'row')} at the end of a log, too few for a window.")
    return [each.samples for each in tables], [text for each in tables for text in each.labels]


def _read_table(path: Path, port: InputPort, options: SampleOptions) -> TableSamples:
    size = port.row_size
    sheet = _split_header(path, read_rows(path))
    columns, label = choose_columns(sheet, size, _step_widths(port), options)
    cells = [Row(row.line, [row.cells[i] for i in columns]) for row in sheet.rows]
    mark = decimal_mark(path, cells)
    values = np.array([[_number(path, row, i, mark) for i in columns] for row in sheet.rows])
    headings = [sheet.heading(i) or str(i + 1) for i in columns]
    labels = [] if label is None else [_label(path, row, label) for row in sheet.rows]
    if len(columns) < size:
        return _windows(path, values, headings, labels, port, options.hop)
    if options.hop not in (None, 1):
        raise UsageError(f"{path}: each of its rows is a whole sample. Leave --hop out.")
    piece = Piece.of(str(path), values)
    return TableSamples(Fitted.of(piece, len(values), port.row), headings, labels)


def _step_widths(port: InputPort) -> set[int]:
    """The numbers of channels that the input's shape allows, if it has an axis of time."""
    match squeezed(port.row):
        case (steps, channels):
            return {channels, min(steps, channels)}
        case (_,) if len(port.row) > 1:
            return {1}
    return set()


def _windows(
    path: Path,
    steps: Array,
    headings: Sequence[str],
    labels: Sequence[str],
    port: InputPort,
    hop: int | None,
) -> TableSamples:
    length = port.row_size // len(headings)
    starts = range(0, len(steps) - length + 1, hop or length)
    is_channels_first = squeezed(port.row) == (len(headings), length) != (length, length)

    def rows(start: int, stop: int) -> Array:
        windows = sliding_window_view(steps, length, axis=0)[:: starts.step][start:stop]
        return (windows if is_channels_first else windows.swapaxes(1, 2)).reshape(-1, *port.row)

    note(f"Rows were cut into windows of {length}, one every {starts.step}, of {some(headings)}.")
    are_classes = all(is_class_number(text) or not is_number(text) for text in set(labels))
    spans = (labels[start : start + length] for start in starts if labels)
    chosen = [Counter(span).most_common(1)[0][0] if are_classes else span[-1] for span in spans]
    left = len(steps) - (starts[-1] + length if starts else 0)
    return TableSamples(Fitted(str(path), steps.dtype, len(starts), rows), headings, chosen, left)


def _split_header(path: Path, rows: list[Row]) -> Sheet:
    """Titles and headings are the rows at the top that hold no values, not even missing ones."""
    body = [row for row in rows if not row.is_comment]
    widths = Counter(len(row.cells) for row in body if any(map(is_number, row.cells)))
    width = max(widths, key=lambda each: (widths[each], each), default=0)
    data = (row for row in body if _holds_values(row, width))
    first = next(data, None)
    is_headed = first and any(len(row.cells) >= width for row in body[: body.index(first)])
    if first and not is_headed and _numbers_columns(first):
        note(f"Line {first.line} of the table counts its columns, and was taken as a header.")
        first = next(data, None)
    if first is None:
        raise SamplesError(f"{path}: there are no samples in it. Give it rows of numbers.")
    above = [row for row in rows if row.line < first.line and len(row.cells) >= width]
    if len(plain := [row for row in above if not row.is_comment]) > 1:
        note(f"Lines {some(str(row.line) for row in plain)} of {path} were taken as headings.")
    return Sheet.of(path, plain or above[-1:], [row for row in body if row.line >= first.line])


def _holds_values(row: Row, width: int) -> bool:
    """A line such as `Rate,100` above a wider table is a title."""
    if all(is_number(cell) or is_missing(cell) for cell in row.cells):
        return True
    numbers = sum(map(is_number, row.cells))
    return numbers > 1 or (numbers == 1 and len(row.cells) >= width)


def _numbers_columns(row: Row) -> bool:
    """Whether this is the header that pandas makes up: 0, 1, 2 and so on."""
    numbered = [cell for cell in row.cells if is_number(cell)]
    is_plain = len(numbered) > 3 or (len(numbered) > 1 and not row.cells[0])
    return is_plain and numbered == [str(i) for i in range(len(numbered))]


def _label(path: Path, row: Row, column: int) -> str:
    if is_missing(row.cells[column]):
        raise SamplesError(f"{path}, line {row.line}: it has no label. Add one, or remove the row.")
    return row.cells[column]


def _number(path: Path, row: Row, column: int, mark: str) -> float:
    cell = row.cells[column]
    number = parse_number(cell, mark)
    if number is None:
        found = f"{cell!r} is not a number like the others" if cell else "the cell is empty"
        raise SamplesError(
            f"{path}, line {row.line}, column {column + 1}: {found}. Correct or remove the row."
        )
    return number
