"""Calibration: one pass of the float graph over the samples, in constant memory."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from requant.data import Samples
from requant.ir import Array, Graph, Value
from requant.runtime.batches import thread_count
from requant.runtime.litert import Read
from requant.runtime.observers import Reducer, bundled, observe
from requant.solver import Interval
from requant.support.errors import SamplesError


@dataclass(frozen=True, eq=False)
class TensorStatistics:
    low: float
    high: float
    origin: str = "seen in the samples"

    @property
    def range(self) -> Interval:
        return Interval(self.low, self.high)

    def merge(self, other: "TensorStatistics") -> "TensorStatistics":
        return TensorStatistics(min(self.low, other.low), max(self.high, other.high))


Statistics = Mapping[str, TensorStatistics]
"""By tensor name."""


def calibrate(graph: Graph, samples: Samples, *, threads: int | None = None) -> Statistics:
    """The statistics of every float tensor that is not a constant."""
    threads = thread_count(threads)
    reducer: Reducer[TensorStatistics] = _RangeObserver
    reducers = {value.name: reducer for value in observed_values(graph)}
    size = math.ceil(samples.batch_size / threads) * threads
    return observe(graph, samples, reducers, threads=threads, shard_size=size, label="Calibrating")


def observed_values(graph: Graph) -> list[Value]:
    return [each for each in graph.values() if each.dtype.is_float and not each.is_constant]


class _RangeObserver:
    """Running extremes. Each thread keeps its own, and no values are kept."""

    def __init__(self, tensors: Sequence[Value], samples: range) -> None:
        self._samples = samples
        self._empty = [each for each in tensors if not each.type.size]
        self._by_thread = defaultdict[int, list[_Bundle]](
            lambda: [_Bundle(each) for each in bundled(tensors)]
        )

    def see(self, sample: int, read: Read) -> None:
        for bundle in self._by_thread[threading.get_ident()]:
            bundle.add(read(bundle.tensors), self._samples[sample])

    def summaries(self) -> Iterator[tuple[str, TensorStatistics]]:
        yield from ((each.name, TensorStatistics(0.0, 0.0)) for each in self._empty)
        for bundles in self._by_thread.values():
            for bundle in bundles:
                yield from bundle.statistics()


class _Bundle:
    """Tensors that are read end to end."""

    def __init__(self, tensors: Sequence[Value]) -> None:
        self.tensors = tensors
        lengths = [each.type.size for each in tensors]
        self._starts = np.cumsum([0, *lengths[:-1]])
        self._lows, self._highs = np.full(len(tensors), np.inf), np.full(len(tensors), -np.inf)

    def add(self, values: Array, sample: int) -> None:
        np.minimum(self._lows, np.minimum.reduceat(values, self._starts), out=self._lows)
        np.maximum(self._highs, np.maximum.reduceat(values, self._starts), out=self._highs)
        finite = np.isfinite(self._lows) & np.isfinite(self._highs)
        if not finite.all():
            culprit = finite.argmin()
            raise _not_finite(self.tensors[culprit], sample, np.isnan(self._lows[culprit]))

    def statistics(self) -> Iterator[tuple[str, TensorStatistics]]:
        for i, value in enumerate(self.tensors):
            yield value.name, TensorStatistics(self._lows.item(i), self._highs.item(i))


def _not_finite(value: Value, sample: int, is_nan: bool) -> SamplesError:
    name, node = value.name, value.producer
    place = f"{name}, the result of {node.op.name} {node.layer}" if node else name
    return SamplesError(
        f"Sample {sample} gives {'NaN' if is_nan else 'infinity'} in the float model, "
        f"first in {place}.\nCheck the sample, and that --mean and --std are those of training."
    )
