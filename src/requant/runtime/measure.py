"""The measure of an output's error: against what varies in it, and by part.

An output is divided into cells, which are the columns of each branch that it is joined from. The
float model's values then tell which cells are alike enough to be judged together, as one part.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from requant import ops
from requant.ir import Array, Node, Shape, Value
from requant.runtime.base import laid_out
from requant.runtime.fidelity import Energy

_MOST_COLUMNS = 64
"""Longer rows are of one kind: classes, features, landmarks or a spectrum."""
_FEWEST_ROWS = 8
"""Fewer cannot tell how much a column varies."""
_UNLIKE = 4
"""A column is unlike the others if their values together spread this many times as far."""
_FLOAT_NOISE = 2.0**-20
"""What varies by less than this share of its size is constant."""

_SCORES = (ops.Softmax, ops.LogSoftmax, ops.Logistic)
_REARRANGING = (ops.Concat, ops.Reshape, ops.Transpose)


@dataclass(frozen=True)
class Branch:
    name: str
    cells: range
    is_quantity: bool
    """Class numbers are not: any change of class is a large error in them."""


@dataclass(frozen=True, eq=False)
class CellLayout:
    """Where each cell of an output lies."""

    cells: Array
    """The cell of each value."""
    branches: tuple[Branch, ...]

    @staticmethod
    def of(output: Value, labels: Array | None = None) -> "CellLayout":
        """An output with a column for each class of `labels` holds scores."""
        holds_classes = labels is not None and output.shape[-1:] > (labels.max(initial=0),)
        cells, branches = dict[Value, Array](), list[Branch]()
        for value, node in _joined_from(output):
            if node is None:
                first = branches[-1].cells.stop if branches else 0
                own = range(first, first + (1 if holds_classes else _columns(value)))
                branches.append(Branch(value.name, own, _is_quantity(value)))
                cells[value] = np.resize(np.array(own, np.int32), value.shape)
            elif isinstance(node.op, _REARRANGING):
                cells[value] = np.asarray(node.op.evaluate(*(cells[x] for x in node.inputs)))
            else:
                cells[value] = cells[node.input]
        return CellLayout(cells[output], tuple(branches))

    def in_shape(self, shape: Shape) -> Self:
        """For the same output of another model."""
        return replace(self, cells=laid_out(self.cells[None], shape)[0])

    @cached_property
    def sizes(self) -> Array:
        return np.bincount(self.cells.ravel(), minlength=self.branches[-1].cells.stop)

    def total(self, batch: Array) -> Array:
        """The sum of a batch's values in each cell."""
        sums = batch.sum(axis=0, dtype=np.float64).ravel()
        return np.bincount(self.cells.ravel(), sums, len(self.sizes))


def _joined_from(output: Value) -> Iterator[tuple[Value, Node | None]]:
    """The tensors that an output is put together from, operands first. A branch has no node."""
    pending, done = [output], set[Value]()
    while pending:
        value = pending[-1]
        node = value.producer if value.producer and _keeps_parts(value.producer) else None
        if missing := [x for x in (node.inputs if node else ()) if x not in done]:
            pending += reversed(missing)
        elif pending.pop() not in done:
            done.add(value)
            yield value, node


def _keeps_parts(node: Node) -> bool:
    return isinstance(node.op, (*_REARRANGING, ops.Quantize, ops.Dequantize, ops.FakeQuant))


def _columns(branch: Value) -> int:
    is_scores = branch.producer is not None and isinstance(branch.producer.op, _SCORES)
    width = branch.shape[-1] if branch.rank else 1
    return width if 0 < width <= _MOST_COLUMNS and not is_scores else 1


def _is_quantity(branch: Value) -> bool:
    node = branch.producer
    value = node.input if node and isinstance(node.op, ops.Cast) else branch
    return value.dtype.is_float or value.is_quantized


@dataclass(frozen=True, eq=False)
class Moments:
    """Of the float model's values, by cell."""

    count: Array
    mean: Array
    squares: Array
    """About the mean."""
    zeros: Array

    @staticmethod
    def of(layout: CellLayout, batch: Array) -> "Moments":
        values, count = np.nan_to_num(batch).astype(np.float64), layout.sizes * len(batch)
        mean = layout.total(values) / np.maximum(count, 1)
        squares = layout.total(np.square(values - mean[layout.cells]))
        return Moments(count, mean, squares, layout.total(values == 0))

    def merge(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        squares = self.squares + other.squares + gap**2 * self.count * share
        return Moments(count, self.mean + gap * share, squares, self.zeros + other.zeros)

    def variance(self, cells: range) -> float:
        """Of some cells' values together; 0 if they are constant."""
        count, means = self.count[cells], self.mean[cells]
        if not count.any():
            return 0.0
        mean = np.average(means, weights=count)
        variance = (self.squares[cells].sum() + count @ (means - mean) ** 2) / count.sum()
        return float(variance) if variance > (_FLOAT_NOISE * mean) ** 2 else 0.0

    def are_unlike(self, cells: range) -> bool:
        """Columns that are mostly zero are a ReLU's features, of which some rarely fire."""
        count = self.count[cells]
        variances = np.array([self.variance(range(cell, cell + 1)) for cell in cells])
        varying = variances > 0
        if count.min() < _FEWEST_ROWS or (2 * self.zeros[cells] > count)[varying].any():
            return False
        return bool((_UNLIKE**2 * variances[varying] < self.variance(cells)).any())


@dataclass(frozen=True, eq=False)
class Errors:
    """Of the quantized model's values, by cell."""

    count: Array
    squares: Array
    largest: float
    whole: Energy
    """Of all the cells together, and about zero."""

    @staticmethod
    def of(layout: CellLayout, expected: Array, actual: Array) -> "Errors":
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = np.abs(np.where(actual == expected, 0, actual.astype(np.float64) - expected))
            largest = float(np.nan_to_num(gaps.max(initial=0)))
            squares, signal = layout.total(np.square(gaps)), np.square(expected, dtype=np.float64)
        whole = Energy(float(signal.sum()), float(squares.sum()))
        return Errors(layout.sizes * len(gaps), squares, largest, whole)

    def merge(self, other: "Errors") -> "Errors":
        largest, whole = max(self.largest, other.largest), self.whole + other.whole
        return Errors(self.count + other.count, self.squares + other.squares, largest, whole)


@dataclass(frozen=True)
class Part:
    name: str
    """Empty for the whole of an output."""
    cells: range
    variance: float
    is_quantity: bool

    def sqnr_db(self, errors: Errors) -> float | None:
        """A constant part has no ratio."""
        noise = float(errors.squares[self.cells].sum() / max(errors.count[self.cells].sum(), 1))
        return Energy(self.variance, noise).sqnr_db if self.variance else None


def find_parts(layout: CellLayout, moments: Moments) -> tuple[Part, ...]:
    def parts_of(branch: Branch) -> Iterator[tuple[str, range]]:
        name = branch.name if len(layout.branches) > 1 else ""
        if not moments.are_unlike(branch.cells):
            yield name, branch.cells
            return
        for column, cell in enumerate(branch.cells):
            yield f"column {column}" + (name and f" of {name}"), range(cell, cell + 1)

    return tuple(
        Part(name, cells, moments.variance(cells), branch.is_quantity)
        for branch in layout.branches
        for name, cells in parts_of(branch)
    )


@dataclass(frozen=True)
class PartFigures:
    name: str
    sqnr_db: float | None


@dataclass(frozen=True)
class OutputFigures:
    name: str
    sqnr_db: float | None
    """That of its worst part; None if no part has a ratio."""
    largest_error: float
    part: str = ""
    """Which that is, if it has several."""
    parts: tuple[PartFigures, ...] = ()

    @staticmethod
    def of(name: str, parts: tuple[Part, ...], errors: Errors) -> "OutputFigures":
        figures = tuple(PartFigures(part.name, part.sqnr_db(errors)) for part in parts)
        rated = ((each.sqnr_db, each.name) for each in figures if each.sqnr_db is not None)
        worst, part = min(rated, default=(None, ""))
        return OutputFigures(name, worst, errors.largest, part, figures if len(parts) > 1 else ())

    @property
    def title(self) -> str:
        """With its worst part."""
        return part_title(self.name, self.part)


def part_title(output: str, part: str) -> str:
    return f"{output} ({part})" if part else output
