"""What each sample should give: from an array, from folder names, or from a text or CSV file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from unicodedata import normalize

import numpy as np

from requant.data.headings import LABEL_HEADINGS, Sheet, is_class_number
from requant.data.spreadsheets import Row, is_missing, is_number, parse_number, read_rows
from requant.ir import Array
from requant.support.diagnostics import note
from requant.support.errors import SamplesError
from requant.support.wording import some

_LABEL_WORDS = frozenset({"label", "labels", "target", "targets", "y"})


def key_words(key: str) -> set[str]:
    """Those of a name such as X_train or testLabels."""
    return {word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", key)}


def names_labels(key: str) -> bool:
    return not _LABEL_WORDS.isdisjoint(key_words(key))


def labels_key(samples: str, keys: Sequence[str]) -> str | None:
    """The key of the labels that go with the key `samples`: y_test for x_test."""
    words = {key: key_words(key) - _LABEL_WORDS for key in keys if names_labels(key)}
    fitting = [key for key in words if words[key] <= key_words(samples)]
    return max(fitting, key=lambda key: len(words[key]), default=None)


@dataclass(frozen=True)
class Labels:
    """Whole numbers may be classes or a regression's targets, and only the model tells which."""

    classes: Array | None = None
    targets: Array | None = None
    """As [samples, values]."""
    names: Sequence[str] = ()
    """Of each class number, where the classes came as words."""

    @staticmethod
    def of_array(values: Array) -> "Labels":
        """A column of class numbers, one-hot rows, or any finite numbers."""
        if values.dtype.kind not in "biuf" or values.ndim == 0 or not values.size:
            return Labels()
        rows = values.reshape(len(values), -1)
        return Labels(_as_classes(rows), rows if np.isfinite(rows).all() else None)

    @staticmethod
    def of_texts(origin: str, texts: Sequence[str]) -> "Labels":
        """Numbers stand for themselves. Words are numbered in sorted order, as in training."""
        for decimal_mark in ".,":
            numbers = [parse_number(text, decimal_mark) for text in texts]
            if None not in numbers:
                return Labels.of_array(np.array(numbers))
        if odd := [text for text in texts if is_number(text) != is_number(texts[0])]:
            raise SamplesError(
                f"{origin}: the label {odd[0]!r} is unlike {texts[0]!r} before it. "
                "Use numbers throughout, or words."
            )
        spellings: dict[str, str] = {}
        for text in dict.fromkeys(texts):
            first = spellings.setdefault(normalize("NFKC", text).casefold(), text)
            if first != text and len(text) > 1:  # The letters a and A may well be two classes.
                raise SamplesError(
                    f"{origin}: the labels {first!r} and {text!r} would be two classes. "
                    "Spell them alike, or use class numbers."
                )
        return Labels._of_words(origin, texts)

    @staticmethod
    def of_folders(origin: str, names: Sequence[str]) -> "Labels":
        if not all(name.isdecimal() and len(name) < 10 for name in names):
            return Labels._of_words(origin, names)
        return Labels(np.array(list(map(int, names))))

    @staticmethod
    def _of_words(origin: str, words: Sequence[str]) -> "Labels":
        names = sorted(set(words))
        numbers = {name: number for number, name in enumerate(names)}
        shown = some((f"{number} {name}" for number, name in enumerate(names)), most=3)
        note(f"The classes in {origin} were numbered in sorted order: {shown}.")
        return Labels(np.array([numbers[word] for word in words]), names=names)

    def repeated(self, counts: Sequence[int]) -> "Labels":
        """From one label a file to one a sample."""
        classes, targets = (
            None if each is None else np.repeat(each, counts, axis=0)
            for each in (self.classes, self.targets)
        )
        return Labels(classes, targets, self.names)

    def __len__(self) -> int:
        return next((len(each) for each in (self.classes, self.targets) if each is not None), 0)


def _as_classes(rows: Array) -> Array | None:
    if rows.shape[1] > 1:
        is_one_hot = np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all()
        return rows.argmax(axis=1) if is_one_hot else None
    column = rows[:, 0].astype(np.float64)
    are_classes = ((column >= 0) & (column < 2**31) & (column == np.floor(column))).all()
    return column.astype(np.int64) if are_classes else None


def read_labels(path: Path, files: Sequence[Path], count: int) -> Labels:
    """One label a line, in order; or rows that pair a file's name with its label."""
    rows = read_rows(path)
    if len(rows) == 1 and len(rows[0].cells) == count:
        return Labels.of_texts(str(path), rows[0].cells)
    header, rows = _split_header(rows, count)
    names = _name_column(rows, files)
    columns = _label_columns(Sheet(path, header, rows), names)
    if names is not None:
        rows = _rows_of(path, rows, names, files)
    read = [_read_column(path, rows, column) for column in columns]
    if len(read) == 1:
        return read[0]
    targets = [each.targets for each in read if each.targets is not None]
    return Labels.of_array(np.hstack(targets)) if len(targets) == len(read) else Labels()


def _read_column(path: Path, rows: Sequence[Row], column: int) -> Labels:
    for row in rows:
        if column >= len(row.cells) or is_missing(row.cells[column]):
            raise SamplesError(f"{path}, line {row.line}: it has no label. Add one.")
    _refuse_mixed(path, rows, column)
    return Labels.of_texts(str(path), [row.cells[column] for row in rows])


def _split_header(rows: list[Row], count: int) -> tuple[list[str], list[Row]]:
    """Titles and headings are the rows at the top without a number, where others have one."""
    rows = [row for row in rows if not row.is_comment]
    numbered = [any(map(is_number, row.cells)) for row in rows]
    headed = [not LABEL_HEADINGS.isdisjoint(map(str.casefold, row.cells)) for row in rows[:5]]
    if any(numbered):
        start = numbered.index(True)
    else:
        start = headed.index(True) + 1 if any(headed) and len(rows) != count else 0
    return [cell.casefold() for cell in rows[start - 1].cells] if start else [], rows[start:]


def name_tails(name: str) -> list[str]:
    """The ways to refer to a file, the fullest first."""
    path = PurePosixPath(name.replace("\\", "/").casefold())
    return [*("/".join(path.parts[i:]) for i in range(len(path.parts))), path.stem]


def _name_column(rows: Sequence[Row], files: Sequence[Path]) -> int | None:
    known = {tail for file in files for tail in name_tails(file.as_posix())}
    for column in range(min((len(row.cells) for row in rows), default=0)):
        cells = [row.cells[column] for row in rows]
        is_key = not is_number(cells[0]) or (column == 0 and len(rows[0].cells) > 1)
        if is_key and any(not known.isdisjoint(name_tails(cell)[:-1]) for cell in cells):
            return column
    return None


def _label_columns(sheet: Sheet, names: int | None) -> list[int]:
    """One column; or several of real numbers, for a regression with as many results."""
    if not sheet.rows:
        raise SamplesError(f"{sheet.path}: there are no labels in it. Give each sample a line.")
    first = sheet.rows[0].cells
    others = [i for i in range(len(first)) if i != names and not sheet.is_clock(i)]
    headed = [i for i in others if sheet.heading(i) in LABEL_HEADINGS]
    if len(others) > 1 and others[0] not in headed and sheet.rises(others[0]):
        others.pop(0)
    numeric = [i for i in others if is_number(first[i])]
    for likely in ([i for i in headed if i in numeric], headed, numeric, others):
        if len(likely) == 1:
            return likely
    if numeric and not any(all(map(is_class_number, sheet.cells(i))) for i in numeric):
        return numeric
    raise SamplesError(
        f"{sheet.path}: it is unclear which column holds the labels. Head it 'label'."
    )


def _rows_of(path: Path, rows: Sequence[Row], names: int, files: Sequence[Path]) -> list[Row]:
    """The row of each file. The fullest name that fits only one row decides."""
    by_name: dict[str, list[Row]] = {}
    for row in rows:
        for tail in name_tails(row.cells[names])[:-1]:
            by_name.setdefault(tail, []).append(row)
    chosen = []
    for file in files:
        found = next((by_name[tail] for tail in name_tails(file.as_posix()) if tail in by_name), [])
        if len({tuple(row.cells) for row in found}) != 1:
            problem = "several rows" if found else "no row"
            raise SamplesError(f"{path}: it has {problem} for {file}. Give each sample one.")
        chosen.append(found[0])
    return chosen


def _refuse_mixed(path: Path, rows: Sequence[Row], column: int) -> None:
    for row in rows:
        if is_number(row.cells[column]) != is_number(rows[0].cells[column]):
            raise SamplesError(
                f"{path}, line {row.line}: {row.cells[column]!r} is unlike the labels before it. "
                "Use class numbers throughout."
            )
