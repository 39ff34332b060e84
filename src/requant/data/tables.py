"""CSV with a sample a row, and perhaps a title, a header, an index column or a label column."""

from collections.abc import Sequence
from pathlib import Path
from string import digits

import numpy as np

from requant.data.labels import LABEL_HEADINGS, Labels
from requant.data.spreadsheets import (
    Row,
    decimal_mark,
    is_number,
    parse_number,
    read_rows,
)
from requant.ir import Array
from requant.support.diagnostics import note
from requant.support.errors import SamplesError

_INDEX_HEADINGS = frozenset({"", "#", "id", "index", "sample", "file", "filename", "unnamed: 0"})


def read_table(path: Path, size: int) -> tuple[Array, Labels]:
    """The samples, as rows of `size` values, and the labels if there are any."""
    header, rows = _split_header(path, read_rows(path), size)
    width = len(rows[0].cells)
    for row in rows:
        if len(row.cells) != width:
            raise SamplesError(
                f"{path}, line {row.line}: it has {len(row.cells)} value(s), but line "
                f"{rows[0].line} has {width}. Complete or remove the row."
            )
    columns, label = _choose_columns(path, header, rows, size)
    mark = decimal_mark(path, (Row(row.line, [row.cells[i] for i in columns]) for row in rows))
    values = np.array([[_number(path, row, i, mark) for i in columns] for row in rows])
    if label is None:
        return values, Labels()
    return values, Labels.of_texts(str(path), [row.cells[label] for row in rows])


def _split_header(path: Path, rows: list[Row], size: int) -> tuple[list[str], list[Row]]:
    """Titles and headings are the rows at the top that hold hardly a number."""
    header: list[str] = []
    for start, row in enumerate(rows):
        if _is_data(row, size) and not (not header and _numbers_columns(row, size)):
            below = [each for each in rows[start:] if not each.is_comment]
            return header, below
        if len(row.cells) >= size:
            header = [cell.lstrip("# ").casefold() for cell in row.cells]
    raise SamplesError(f"{path}: there are no samples in it. Give each a row of {size} numbers.")


def _is_data(row: Row, size: int) -> bool:
    numbers = sum(map(is_number, row.cells))
    return not row.is_comment and 2 * numbers >= max(min(len(row.cells), 2 * size), 1)


def _numbers_columns(row: Row, size: int) -> bool:
    """Whether this is the header that pandas makes up: 0, 1, 2 and so on."""
    numbered = [cell for cell in row.cells if is_number(cell)]
    is_header = size > 3 and numbered == [str(i) for i in range(max(len(numbered), size))]
    if is_header:
        note(f"Line {row.line} of the table counts its columns, and was taken as a header.")
    return is_header


def _choose_columns(
    path: Path, header: Sequence[str], rows: Sequence[Row], size: int
) -> tuple[list[int], int | None]:
    """The columns that hold values, and the one that holds labels."""
    width = len(rows[0].cells)
    headings = dict(enumerate(header[:width]))
    columns = [i for i in range(width) if any(row.cells[i] for row in rows)]
    # A heading such as "y" names a label only where there is a column to spare.
    named = [i for i in columns if headings.get(i) in LABEL_HEADINGS]
    clear = [i for i in named if headings[i] != "y"]
    label = (clear or named)[-1] if clear or (named and len(columns) > size) else None
    columns = [i for i in columns if i != label]
    if len(columns) > size and headings.get(columns[0]) in _INDEX_HEADINGS:
        columns.pop(0)
    if len(columns) > size + (label is None):
        columns = [i for i in columns if any(is_number(row.cells[i]) for row in rows)]
    if len(columns) == size + 1 and label is None:
        label = _guess_label(path, rows, (columns[0], columns[-1]))
        columns.remove(label)
    if len(columns) != size:
        raise SamplesError(
            f"{path}: a row has {len(columns)} values, but the model takes {size}. "
            "Give each sample one row, with at most a label beside its values."
        )
    _check_order(path, [headings.get(i, "") for i in columns])
    return columns, label


def _check_order(path: Path, headings: Sequence[str]) -> None:
    """Values are taken from left to right, whatever headings such as p0, p1 say."""
    stems = {heading.rstrip(digits) for heading in headings}
    numbers = [heading[len(heading.rstrip(digits)) :] for heading in headings]
    if len(stems) == 1 and all(numbers) and numbers != sorted(numbers, key=int):
        raise SamplesError(
            f"{path}: its numbered columns are out of order. "
            "Sort them, or remove the header if the model takes them so."
        )


def _guess_label(path: Path, rows: Sequence[Row], ends: tuple[int, int]) -> int:
    """Of the first and the last column, the one that alone looks like classes."""
    cells = {end: {row.cells[end] for row in rows} for end in ends}
    words = [end for end in ends if not any(map(is_number, cells[end]))]
    whole = [end for end in ends if all(map(_is_class_number, cells[end]))]
    varied = [end for end in whole if len(cells[end]) > 1]
    for likely in (words, whole, varied):
        if len(likely) == 1:
            note(f"Column {likely[0] + 1} of {path} was taken as the labels.")
            return likely[0]
    raise SamplesError(
        f"{path}: a row has one value more than the model takes, and it is unclear which. "
        "Add a header that calls the label column 'label', or remove the column."
    )


def _is_class_number(cell: str) -> bool:
    number = parse_number(cell)
    return number is not None and number >= 0 and number.is_integer()


def _number(path: Path, row: Row, column: int, mark: str) -> float:
    cell = row.cells[column]
    number = parse_number(cell, mark)
    if number is None:
        found = f"{cell!r} is not a number like the others" if cell else "the cell is empty"
        raise SamplesError(
            f"{path}, line {row.line}, column {column + 1}: {found}. Correct or remove the row."
        )
    return number
