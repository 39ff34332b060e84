"""Samples that fit a graph, as a sequence to slice and to read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from requant.data.columns import Column
from requant.ir import Array, Batch, Quantization, TensorType

_BATCH_VALUES = 2**19
_MOST_IN_A_BATCH = 256
_IN_A_GLIMPSE = 8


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

    def glimpse(self) -> Batch:
        """A few runs, enough to tell what kind of values these are."""
        return self.spread(_IN_A_GLIMPSE).read()

    def decoding(self, grids: Mapping[str, Quantization]) -> Self:
        """These samples, where those for the named inputs are codes on another model's grids."""
        decoded = {name: replace(self.columns[name], grid=grid) for name, grid in grids.items()}
        return replace(self, columns={**self.columns, **decoded})

    @property
    def input_types(self) -> dict[str, TensorType]:
        return {name: column.port.type for name, column in self.columns.items()}

    @property
    def rows_per_run(self) -> int:
        return min(column.port.rows_per_run for column in self.columns.values())

    @property
    def rows(self) -> Array:
        """The number of each of the user's samples that these runs hold."""
        firsts = np.array(self.indices, np.int64) * self.rows_per_run
        numbers = np.add.outer(firsts, np.arange(self.rows_per_run))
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
        values = sum(type.size for type in self.input_types.values())
        return min(max(_BATCH_VALUES // max(values, 1), 4), _MOST_IN_A_BATCH)
