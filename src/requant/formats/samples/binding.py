"""Samples bound to the inputs of a graph."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Self

import numpy as np

from requant.diagnostics import warn
from requant.errors import SamplesError
from requant.formats.samples.fitting import are_codes, choose_port, fit_shape, fit_values
from requant.formats.samples.labels import as_classes, read_labels
from requant.formats.samples.options import SampleOptions
from requant.formats.samples.pieces import Part, Piece, Source, Table
from requant.formats.samples.sources import SamplesLike, position_key, read_source
from requant.formats.samples.tables import read_table
from requant.ir import Array, Batch, TensorType

_BATCH_VALUES = 2**19
_MOST_IN_A_BATCH = 256
_LABEL_KEYS = ("y", "labels")


class Column:
    """All the samples for one input."""

    def __init__(
        self, name: str, type: TensorType, parts: Sequence[Part], options: SampleOptions
    ) -> None:
        first = parts[0]
        self.port = choose_port(name, type, first.shape if isinstance(first, Piece) else ())
        self.labels: Array | None = None
        self._options = options
        self._fitted = [fit_shape(self._piece(part), self.port, options) for part in parts]
        self._starts = [0, *accumulate(each.count for each in self._fitted)]
        self.rows = self._starts[-1]

    @property
    def holds_codes(self) -> bool:
        return are_codes(self._fitted[0].piece.dtype, self.port, self._options)

    def _piece(self, part: Part) -> Piece:
        port = self.port
        if isinstance(part, Table):
            values, self.labels = read_table(part.path, port.type.size // port.rows_per_run)
            return Piece.of(str(part.path), values.reshape(len(values), *port.row))
        if isinstance(part, Piece):
            return part
        if port.frame is None:
            raise SamplesError(f"{part}: {port} is no picture. Give it samples as .npy or .npz.")
        return port.frame.piece(part, self._options.resize)

    def read(self, start: int, stop: int) -> Array:
        """The input for these runs of the model. A last run that is short repeats its last row."""
        per_run, port = self.port.rows_per_run, self.port
        rows = list(self._rows(start * per_run, min(stop * per_run, self.rows)))
        if missing := (stop - start) * per_run - sum(map(len, rows)):
            rows.append(np.repeat(rows[-1][-1:], missing, axis=0))
        joined = rows[0] if len(rows) == 1 else np.concatenate(rows)
        return np.ascontiguousarray(joined).reshape(stop - start, *port.type.shape)

    def _rows(self, start: int, stop: int) -> Iterator[Array]:
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            fitted, offset = self._fitted[index], self._starts[index]
            end = min(stop, self._starts[index + 1])
            raw = fitted.rows(fitted.piece.load(), start - offset, end - offset)

            def name(row: int, first: int = start, origin: str = fitted.piece.origin) -> str:
                sample = f"sample {first + row}"
                return sample if origin == sample else f"{origin}: {sample}"

            yield fit_values(raw, self.port, self._options, name)
            start = end


@dataclass(frozen=True)
class Samples:
    """A sequence of inputs for a graph, which is read on demand and as often as needed.

    An element is one run of the graph: a sample, or several where the graph has a fixed batch.
    """

    origin: str
    columns: Mapping[str, Column]
    indices: Sequence[int]
    all_labels: Array | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, indices=self.indices[part])

    def take(self, numbers: Iterable[int]) -> Self:
        return replace(self, indices=[self.indices[number] for number in numbers])

    def spread(self, most: int) -> Self:
        """At most so many runs, from all over the sequence, which may be sorted by class."""
        if len(self) <= most:
            return self
        return self.take(sorted(np.random.default_rng(0).choice(len(self), most, replace=False)))

    @property
    def rows_per_run(self) -> int:
        return min(column.port.rows_per_run for column in self.columns.values())

    @property
    def rows(self) -> Array:
        """The number of each of the user's samples that these runs hold."""
        numbers = np.array(self.indices, np.int64)[:, None] * self.rows_per_run + range(
            self.rows_per_run
        )
        return np.asarray(numbers[numbers < self.row_count])

    @property
    def row_count(self) -> int:
        """How many samples the user gave."""
        return min(column.rows for column in self.columns.values())

    @property
    def labels(self) -> Array | None:
        return None if self.all_labels is None else self.all_labels[self.rows]

    def read(self, start: int = 0, stop: int | None = None) -> Batch:
        """Arrays of [runs, *the input's shape], each in the input's own type."""
        runs = self.indices[start:stop]
        is_one_span = isinstance(runs, range) and runs and runs.step == 1
        spans = [(runs[0], runs[-1] + 1)] if is_one_span else [(i, i + 1) for i in runs]
        batch = {}
        for name, column in self.columns.items():
            type = column.port.type
            parts = [column.read(*span) for span in spans]
            parts = parts or [np.empty((0, *type.shape), type.dtype.numpy)]
            batch[name] = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return batch

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """All runs in order, by default a few megabytes at a time."""
        size = size or self.batch_size
        for start in range(0, len(self), size):
            yield self.read(start, start + size)

    @property
    def batch_size(self) -> int:
        values = sum(column.port.type.size for column in self.columns.values())
        return min(max(_BATCH_VALUES // max(values, 1), 4), _MOST_IN_A_BATCH)


def open_samples(
    samples: SamplesLike | Source,
    inputs: Mapping[str, TensorType],
    options: SampleOptions | None = None,
) -> Samples:
    source, options = read_source(samples), options or SampleOptions()
    keys = _keys(source, list(inputs))
    columns = {
        name: Column(name, type, source.columns[keys[name]], options)
        for name, type in inputs.items()
    }
    runs = {name: _runs(column) for name, column in columns.items()}
    if len(set(runs.values())) > 1:
        counts = ", ".join(f"{column.rows} for {name}" for name, column in columns.items())
        raise SamplesError(
            f"{source.origin}: the numbers of samples differ ({counts}). Give each input as many."
        )
    if not any(runs.values()):
        raise _no_samples(source)
    unlabelled = Samples(source.origin, columns, range(max(runs.values())))
    spare = [key for key in _LABEL_KEYS if key in source.columns and key not in keys.values()]
    return replace(unlabelled, all_labels=_labels(source, spare, columns, options))


def _runs(column: Column) -> int:
    return -(-column.rows // max(column.port.rows_per_run, 1))


def _keys(source: Source, inputs: Sequence[str]) -> dict[str, str]:
    """The key in the source of each input."""
    keys = list(source.columns)
    positions = [position_key(index) for index in range(len(inputs))]
    if not keys:
        raise _no_samples(source)
    if set(inputs) <= set(keys):
        return {name: name for name in inputs}
    if keys == positions:
        return dict(zip(inputs, positions, strict=True))
    unlabelled = [key for key in keys if key not in _LABEL_KEYS] or keys
    if len(inputs) == 1 and ("x" in keys or len(unlabelled) == 1):
        return {inputs[0]: "x" if "x" in keys else unlabelled[0]}
    missing = ", ".join(name for name in inputs if name not in keys)
    found = f"it has {', '.join(keys)}" if any(keys) else "it is one unnamed array"
    raise SamplesError(
        f"{source.origin}: there are no samples for {missing}; {found}. "
        "Give an .npz or a dict with an array under each input's name."
    )


def _no_samples(source: Source) -> SamplesError:
    return SamplesError(f"{source.origin}: there are no samples in it. Give at least one.")


def _labels(
    source: Source, spare: Sequence[str], columns: Mapping[str, Column], options: SampleOptions
) -> Array | None:
    first = next(iter(columns.values()))
    if options.labels is not None:
        return _given_labels(source, first.rows, options)
    found = first.labels if source.labels is None else source.labels
    if spare:
        pieces = [part for part in source.columns[spare[0]] if isinstance(part, Piece)]
        found = np.concatenate([np.atleast_1d(piece.load()) for piece in pieces])
    # What stands beside the samples may be a regression's targets, which are no use here.
    classes = None if found is None else as_classes(found)
    if classes is not None and len(classes) != first.rows:
        warn(
            f"{source.origin}: left out its {len(classes)} labels, as it has {first.rows} samples."
        )
        return None
    return classes


def _given_labels(source: Source, count: int, options: SampleOptions) -> Array:
    given = options.labels
    if isinstance(given, str | os.PathLike):
        origin, found = str(given), read_labels(Path(given), source.files, count)
    else:
        origin, found = "labels", np.asarray(given)
    classes = as_classes(found)
    if classes is None:
        raise SamplesError(f"{origin}: labels must be class numbers from 0. Give one per sample.")
    if len(classes) != count:
        raise SamplesError(
            f"{origin}: there are {len(classes)} labels for {count} samples. Give one per sample."
        )
    return classes
