"""Which columns of a table hold values, which labels, and which only tell the time or count."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from string import digits

from requant.data.spreadsheets import Row, is_missing, is_number, parse_number
from requant.options import SampleOptions
from requant.support.diagnostics import note
from requant.support.errors import SamplesError, suggest

LABEL_HEADINGS = frozenset(
    {"activity", "category", "class", "gesture", "label", "labels", "target", "y"}
)
_INDEX_HEADINGS = frozenset({"#", "id", "idx", "index", "sample", "file", "filename", "unnamed: 0"})
_TIME_HEADING = re.compile(
    r"(.*[\W_])?(date|datetime|elapsed|epoch|micros|millis|time|timestamp)([\W_].*|[mun]?s)?"
    r"|(t|ts|ms|secs?|seconds|ticks?)( ?[(\[].*|_[mun]?s)?"
)
_DATE_OR_TIME = re.compile(r"\d+:\d\d|\d+[-/.]\w+[-/.]\d+")
_FEWEST_STEPS = 8
"""Fewer rows may rise by chance, and fewer steps in a window suggest that columns are missing."""

Choice = tuple[list[int], int | None]
"""The columns of values, and that of labels."""


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: Sequence[str]
    rows: Sequence[Row]

    @staticmethod
    def of(path: Path, headers: Sequence[Row], rows: Sequence[Row]) -> "Sheet":
        """Of several headers, such as names and units, one that tells of time or labels counts."""
        folded = [[cell.lstrip("# ").casefold() for cell in row.cells] for row in headers]
        header = max(folded, key=lambda cells: sum(map(_is_telling, cells)), default=[])
        width = len(rows[0].cells)
        for row in rows:
            if len(row.cells) != width:
                raise SamplesError(
                    f"{path}, line {row.line}: it has {len(row.cells)} value(s), but line "
                    f"{rows[0].line} has {width}. Complete or remove the row."
                )
        return Sheet(path, header, rows)

    def heading(self, column: int) -> str:
        return self.header[column] if column < len(self.header) else ""

    def cells(self, column: int) -> Iterator[str]:
        return (cell for row in self.rows for cell in row.cells[column : column + 1])

    def holds_words(self, column: int) -> bool:
        cells = self.cells
        return not any(map(is_number, cells(column))) and not all(map(is_missing, cells(column)))

    def is_clock(self, column: int) -> bool:
        """Whether its heading or its dates say that it tells the time or names the row."""
        heading = self.heading(column)
        is_index = heading in _INDEX_HEADINGS or (column == 0 and self.header and not heading)
        is_dated = all(map(_DATE_OR_TIME.search, self.cells(column))) and self.holds_words(column)
        return bool(is_index or is_dated or _TIME_HEADING.fullmatch(heading))

    def rises(self, column: int) -> bool:
        """Whether it never falls and seldom repeats, as a clock does and sorted classes do not."""
        numbers = [_either_way(cell) for cell in self.cells(column)]
        rises = all(a is not None and b is not None and a <= b for a, b in pairwise(numbers))
        return rises and len(numbers) > 2 and 2 * len(set(numbers)) > len(numbers)

    def looks_like_clock(self, column: int) -> bool:
        return self.is_clock(column) or (len(self.rows) >= _FEWEST_STEPS and self.rises(column))


def _is_telling(heading: str) -> bool:
    return heading in LABEL_HEADINGS or bool(_TIME_HEADING.fullmatch(heading))


def _either_way(cell: str) -> float | None:
    number = parse_number(cell, ".")
    return parse_number(cell, ",") if number is None else number


def is_class_number(cell: str) -> bool:
    number = parse_number(cell)
    return number is not None and number >= 0 and number.is_integer()


def choose_columns(
    sheet: Sheet, size: int, step_widths: Collection[int], options: SampleOptions
) -> Choice:
    """A row holds a sample of `size` values, or one time step of a sample."""
    filled = [i for i in range(len(sheet.rows[0].cells)) if any(sheet.cells(i))]
    named = [_find(sheet, name) for name in options.columns]
    headed = [i for i in filled if sheet.heading(i) in LABEL_HEADINGS - {"y"} and i not in named]
    label = max(headed, key=lambda i: (sheet.heading(i).startswith("label"), i), default=None)
    columns = [i for i in filled if i != label]
    widths = {size, *step_widths}
    if named:
        unnamed = [i for i in columns if i not in named]
        values, label = named, _y_column(sheet, unnamed) if label is None else label
    elif choice := _fitting_choice(sheet, columns, label, widths):
        values, label = choice
        _check_order(sheet.path, [sheet.heading(i) for i in values])
    else:
        values = [i for i in columns if not sheet.is_clock(i)]
    # A flat input does not show its channels, so something else must say that this is a log.
    steps, rest = divmod(size, len(values) or size + 1)
    is_timed = any(_TIME_HEADING.fullmatch(sheet.heading(i)) for i in columns)
    is_log = options.hop or ((named or is_timed) and steps >= _FEWEST_STEPS)
    if len(values) not in widths and (rest or step_widths or not is_log):
        raise _misfit(sheet, values, size, step_widths)
    for column in filled:
        if column != label and column not in values and not named:
            note(f"The column {sheet.heading(column) or column + 1} of the table was left out.")
    return values, label


def _find(sheet: Sheet, name: str) -> int:
    width = len(sheet.rows[0].cells)
    if sheet.header[:width].count(name.casefold()) == 1:
        return sheet.header.index(name.casefold())
    if name.isdecimal() and 1 <= int(name) <= width:
        return int(name) - 1
    others = [each for each in sheet.header if each != name.casefold()]
    hint = suggest(name, others) if others else f"Number the columns from 1 to {width}."
    raise SamplesError(f"{sheet.path}: no one column is headed {name!r}. {hint}")


def _fitting_choice(
    sheet: Sheet, columns: Sequence[int], label: int | None, widths: Collection[int]
) -> Choice | None:
    """The first reading that fits, from the plainest on."""
    timeless = [i for i in columns if not sheet.is_clock(i)]
    # A duration, or the time of day, is a value like any other, if the model has room for it.
    kept = [i for i in columns if i in timeless or not (sheet.rises(i) or sheet.holds_words(i))]
    for values in (timeless, kept):
        y = _y_column(sheet, values) if label is None else None
        if len(values) in widths:
            return values, label
        if y is not None and len(values) - 1 in widths:
            return [i for i in values if i != y], y
    words = [i for i in timeless if sheet.holds_words(i)]
    values = [i for i in timeless if i not in words]
    if values and sheet.looks_like_clock(values[0]) and len(values) not in widths:
        # Without a heading, one spare column may as well be the labels at the other end.
        is_in_doubt = label is None and not words and _could_be_labels(sheet, values)
        if is_in_doubt and len(values) - 1 in widths:
            raise _unclear(sheet)
        values.pop(0)
    if len(values) in widths:
        return values, _taken_as_labels(words[0]) if label is None and len(words) == 1 else label
    if label is None and len(values) - 1 in widths:
        label = _guess_label(sheet, (values[0], values[-1]))
        return [i for i in values if i != label], label
    return None


def _could_be_labels(sheet: Sheet, values: Sequence[int]) -> bool:
    return len(values) == 2 or all(map(is_class_number, sheet.cells(values[-1])))


def _y_column(sheet: Sheet, columns: Sequence[int]) -> int | None:
    """Beside a z, y is an axis."""
    found = (i for i in reversed(columns) if sheet.heading(i) == "y")
    return next((i for i in found if sheet.heading(i + 1) != "z"), None)


def _guess_label(sheet: Sheet, ends: tuple[int, int]) -> int:
    """Of the first and the last column, the one that alone looks like classes."""
    whole = [end for end in ends if all(map(is_class_number, sheet.cells(end)))]
    whole = [end for end in whole if not sheet.looks_like_clock(end)]
    varied = [end for end in whole if len(set(sheet.cells(end))) > 1]
    for likely in (whole, varied):
        if len(likely) == 1:
            return _taken_as_labels(likely[0])
    raise _unclear(sheet)


def _taken_as_labels(column: int) -> int:
    note(f"Column {column + 1} of the table was taken as the labels.")
    return column


def _unclear(sheet: Sheet) -> SamplesError:
    return SamplesError(
        f"{sheet.path}: a row has one value more than the model takes, and it is unclear which. "
        "Add a header that calls that column 'label' or 'time', or choose with --columns."
    )


def _misfit(
    sheet: Sheet, values: Sequence[int], size: int, step_widths: Collection[int]
) -> SamplesError:
    has_clock = any(map(sheet.is_clock, set(range(len(sheet.rows[0].cells))) - set(values)))
    besides = " beside its time or index" if has_clock else ""
    steps = f", or {min(step_widths)} a time step" if step_widths else ""
    is_flat_log = values and not step_widths and size % len(values) == 0
    advice = f"If its rows are time steps, pass --hop {size // len(values)}" if is_flat_log else ""
    return SamplesError(
        f"{sheet.path}: a row has {len(values)} values{besides}, but the model takes {size}{steps}."
        f" {advice or 'Choose the columns with --columns'}."
    )


def _check_order(path: Path, headings: Sequence[str]) -> None:
    """Values are taken from left to right, whatever headings such as p0, p1 say."""
    stems = {heading.rstrip(digits) for heading in headings}
    numbers = [heading[len(heading.rstrip(digits)) :] for heading in headings]
    if len(stems) == 1 and all(numbers) and numbers != sorted(numbers, key=int):
        raise SamplesError(
            f"{path}: its numbered columns are out of order. "
            "Sort them, or name them with --columns in the order that the model takes."
        )
