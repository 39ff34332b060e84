"""Calibration: one pass of the float graph over the samples, in constant memory."""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import chain

import numpy as np

from requant.data import Samples
from requant.ir import Array, Batch, Graph, Value
from requant.quantizer.statistics import (
    Histogram,
    Statistics,
    TensorStatistics,
    merge_statistics,
)
from requant.runtime.batches import count_samples, spread, thread_count
from requant.runtime.floating import Read
from requant.runtime.histogram import BitCounter
from requant.runtime.relay import Relay
from requant.runtime.shards import map_shards
from requant.support.errors import SamplesError

_BUNDLE_BYTES = 2**19


def calibrate(
    graph: Graph, samples: Samples, *, histograms: bool = False, threads: int | None = None
) -> Statistics:
    """The statistics of every float tensor that is not a constant."""
    threads = thread_count(threads)
    observer = partial(_Observer, graph, histograms, threads)
    size = math.ceil(samples.batch_size / threads) * threads
    return reduce(merge_statistics, map_shards(observer, samples, "Calibrating", size))


def observed_values(graph: Graph) -> list[Value]:
    return [each for each in graph.values() if each.dtype.is_float and not each.is_constant]


class _Observer:
    def __init__(self, graph: Graph, histograms: bool, threads: int) -> None:
        self._graph = graph
        self._histograms = histograms
        self._threads = threads
        self._relay = Relay(graph, observed_values(graph), threads=1)

    def __call__(self, batch: Batch, first: int) -> Statistics:
        shares: list[Statistics] = []
        count = count_samples(batch, self._graph.inputs)
        spread(
            lambda share: shares.append(self._observe(batch, first, share)), count, self._threads
        )
        return reduce(merge_statistics, shares)

    def _observe(self, batch: Batch, first: int, share: range) -> Statistics:
        first += share.start
        own = {port: array[share.start : share.stop] for port, array in batch.items()}
        tallies = self._relay.show(own, first, partial(_Tally, self._histograms, first))
        return dict(chain.from_iterable(tally.statistics() for tally in tallies))


class _Tally:
    """The running statistics of some tensors, which are in the order that they are computed in."""

    def __init__(self, histograms: bool, first: int, tensors: Sequence[Value]) -> None:
        self._first = first
        self._empty = [each for each in tensors if not each.type.size]
        self._bundles = [_Bundle(each, histograms) for each in _bundled(tensors)]

    def __call__(self, sample: int, read: Read) -> None:
        for bundle in self._bundles:
            bundle.add(read(bundle.tensors), self._first + sample)

    def statistics(self) -> Iterator[tuple[str, TensorStatistics]]:
        yield from ((each.name, TensorStatistics(0.0, 0.0)) for each in self._empty)
        for bundle in self._bundles:
            yield from bundle.statistics()


def _bundled(tensors: Sequence[Value]) -> Iterator[list[Value]]:
    """Threads take turns at Python after each call of NumPy, so small tensors share their calls."""
    bundle, size = list[Value](), 0
    for value in (each for each in tensors if each.type.size):
        if bundle and (size + value.type.nbytes > _BUNDLE_BYTES or value.dtype != bundle[0].dtype):
            yield bundle
            bundle, size = [], 0
        bundle.append(value)
        size += value.type.nbytes
    if bundle:
        yield bundle


class _Bundle:
    """Tensors that are read end to end."""

    def __init__(self, tensors: Sequence[Value], histograms: bool) -> None:
        self.tensors = tensors
        lengths = [each.type.size for each in tensors]
        self._starts = np.cumsum([0, *lengths[:-1]])
        self._lows, self._highs = np.full(len(tensors), np.inf), np.full(len(tensors), -np.inf)
        self._counter = BitCounter(lengths) if histograms else None

    def add(self, values: Array, sample: int) -> None:
        np.minimum(self._lows, np.minimum.reduceat(values, self._starts), out=self._lows)
        np.maximum(self._highs, np.maximum.reduceat(values, self._starts), out=self._highs)
        finite = np.isfinite(self._lows) & np.isfinite(self._highs)
        if not finite.all():
            culprit = finite.argmin()
            raise _not_finite(self.tensors[culprit], sample, np.isnan(self._lows[culprit]))
        if self._counter:
            self._counter.add(values)

    def statistics(self) -> Iterator[tuple[str, TensorStatistics]]:
        for i, value in enumerate(self.tensors):
            histogram = Histogram.of_counts(self._counter.counts[i]) if self._counter else None
            yield value.name, TensorStatistics(self._lows.item(i), self._highs.item(i), histogram)


def _not_finite(value: Value, sample: int, is_nan: bool) -> SamplesError:
    name, node = value.name, value.producer
    place = f"{name}, the result of {node.op.name} {node.layer}" if node else name
    return SamplesError(
        f"Sample {sample} gives {'NaN' if is_nan else 'infinity'} in the float model, "
        f"first in {place}.\nCheck the sample, and that --mean and --std are those of training."
    )
