"""Samples that fit a graph, read a few runs of the model at a time; or seeded noise."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Self

import numpy as np

from requant.data.arrays import Spool
from requant.data.labels import Labels
from requant.data.preprocessing import Fitted, InputPort, are_codes, fit_values
from requant.ir import Array, Batch, Quantization, TensorType
from requant.options import SampleOptions


@dataclass(frozen=True)
class Column:
    port: InputPort
    options: SampleOptions
    parts: Sequence[Fitted]
    grid: Quantization | None = None
    """What turns the stored values into real ones, if they are another model's codes."""

    @cached_property
    def starts(self) -> Sequence[int]:
        """The number of each part's first sample, and last of all the number of samples."""
        return [0, *accumulate(each.count for each in self.parts)]

    @property
    def rows(self) -> int:
        return self.starts[-1]

    @property
    def runs(self) -> int:
        return -(-self.rows // max(self.port.rows_per_run, 1))

    @property
    def stored_type(self) -> np.dtype[Any]:
        return self.parts[0].dtype

    @property
    def holds_codes(self) -> bool:
        return are_codes(self.stored_type, self.port, self.options)

    def stored_glimpse(self) -> Array:
        """The values of a few samples from all over, as they are stored."""
        filled = [part for part in self.parts if part.count]
        some = filled[:: -(-len(filled) // _IN_A_GLIMPSE)]
        each = _IN_A_GLIMPSE // len(some)
        picks = ((part, i) for part in some for i in range(0, part.count, -(-part.count // each)))
        return np.concatenate([part.rows(i, i + 1).ravel() for part, i in picks])

    def read(self, start: int, stop: int) -> Array:
        """The input for these runs of the model. A last run that is short repeats its last row."""
        per_run = self.port.rows_per_run
        rows = list(self._rows(start * per_run, min(stop * per_run, self.rows)))
        if missing := (stop - start) * per_run - sum(map(len, rows)):
            rows.append(np.repeat(rows[-1][-1:], missing, axis=0))
        # Always a copy: a view would keep its file's mapped pages in memory.
        joined = np.empty((sum(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
        return np.concatenate(rows, out=joined).reshape(stop - start, *self.port.type.shape)

    def _rows(self, start: int, stop: int) -> Iterator[Array]:
        while start < stop:
            index = bisect_right(self.starts, start) - 1
            part, offset = self.parts[index], self.starts[index]
            end = min(stop, self.starts[index + 1])
            rows = part.rows(start - offset, end - offset)
            if self.grid:
                rows = self.grid.dequantize(rows)
            name = partial(_name_sample, part.origin, start)
            yield fit_values(rows, self.port, self.options, name)
            start = end


def _name_sample(origin: str, first: int, row: int) -> str:
    sample = f"sample {first + row}"
    return sample if origin == sample else f"{origin}: {sample}"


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
    all_labels: Labels = field(default_factory=Labels)
    file_starts: Sequence[int] = (0,)
    """The number of each file's first sample. What is in memory counts as one file."""
    stream_starts: Sequence[int] = ()
    """For a model with state, the first run of each stream. Its other runs are the next steps."""
    states: Mapping[str, Column] = field(default_factory=dict)
    """The float model's states at each step, with which any run can be computed by itself."""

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

    def as_streams(self) -> Self:
        """Each file is a stream, and each run a step."""
        starts = {-(-row // self.rows_per_run) for row in self.file_starts}
        return replace(self, stream_starts=sorted(starts))

    def with_states(self, types: Mapping[str, TensorType], batches: Iterable[Batch]) -> Self:
        """`batches` holds the states at every step. They wait on disk."""
        spool, parts = Spool(), {name: list[Fitted]() for name in types}
        for batch in batches:
            for name, type in types.items():
                piece = spool.keep(f"the state {name}", batch[name])
                parts[name].append(Fitted.of(piece, len(batch[name]), type.shape))
        ports = (InputPort(name, type, type.shape) for name, type in types.items())
        as_stored = SampleOptions(codes=True)
        return replace(self, states={x.name: Column(x, as_stored, parts[x.name]) for x in ports})

    def steps(self, runs: range) -> Self:
        """These of all the runs, with no values for states."""
        return replace(self, indices=runs, states={})

    def glimpse(self) -> Batch:
        """A few runs, enough to tell what kind of values these are."""
        return self.spread(_IN_A_GLIMPSE).read()

    def decoding(self, grids: Mapping[str, Quantization]) -> Self:
        """These samples, where those for the named inputs are codes on another model's grids."""
        decoded = {name: replace(self.columns[name], grid=grid) for name, grid in grids.items()}
        return replace(self, columns={**self.columns, **decoded})

    def retyped(self, inputs: Mapping[str, TensorType]) -> Self:
        """These samples for a graph that takes the same values, some in other types."""
        columns = {
            name: replace(column, port=replace(column.port, type=inputs[name]))
            for name, column in self.columns.items()
        }
        return replace(self, columns=columns)

    @property
    def input_types(self) -> dict[str, TensorType]:
        return {name: column.port.type for name, column in self._all_columns.items()}

    @property
    def _all_columns(self) -> Mapping[str, Column]:
        return {**self.columns, **self.states}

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
    def files(self) -> Array:
        """For each of `rows`, the number of the file that it came from."""
        return np.searchsorted(self.file_starts, self.rows, side="right") - 1

    @property
    def row_count(self) -> int:
        """How many samples the user gave."""
        return min(column.rows for column in self.columns.values())

    @property
    def labels(self) -> Array | None:
        """The class of each sample, if the labels can be classes."""
        return self._of_rows(self.all_labels.classes)

    @property
    def targets(self) -> Array | None:
        """What a regression should give, as [samples, values], if the labels are numbers."""
        return self._of_rows(self.all_labels.targets)

    def _of_rows(self, values: Array | None) -> Array | None:
        return None if values is None else values[self.rows]

    def read(self, start: int = 0, stop: int | None = None) -> Batch:
        """Arrays of [runs, *the input's shape], each in the input's own type."""
        runs = self.indices[start:stop]
        is_one_span = isinstance(runs, range) and runs and runs.step == 1
        spans = [(runs[0], runs[-1] + 1)] if is_one_span else [(i, i + 1) for i in runs]
        batch = {}
        for name, column in self._all_columns.items():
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


def noise(inputs: Mapping[str, TensorType], count: int, seed: int = 0) -> Batch:
    rng = np.random.default_rng(seed)
    return {port: _noise(rng, type, count) for port, type in inputs.items()}


def _noise(rng: np.random.Generator, type: TensorType, count: int) -> Array:
    shape, dtype = (count, *type.shape), type.dtype
    if dtype.is_float:
        return rng.uniform(-1, 1, shape).astype(dtype.numpy)
    # Plain integers are often indices, and 0 and 1 lie within any table.
    low, high = (dtype.lowest, dtype.highest) if type.quantization else (0, 1)
    return rng.integers(low, high, shape, endpoint=True).astype(dtype.numpy)
