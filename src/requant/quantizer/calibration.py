"""Calibration: one pass of the float graph over the samples, in constant memory."""

import math
from collections import defaultdict
from functools import partial, reduce

import numpy as np

from requant.errors import SamplesError
from requant.execute.batches import count_samples, spread, thread_count
from requant.execute.histogram import BitCounter
from requant.execute.relay import Relay
from requant.execute.shards import map_shards
from requant.formats.samples import Samples
from requant.ir import Array, Batch, Graph, Value
from requant.quantizer.statistics import (
    Histogram,
    Statistics,
    TensorStatistics,
    merge_statistics,
)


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
        tensors = observed_values(graph)
        self._relay = Relay(graph, tensors, threads=1)
        self._empty = [each.name for each in tensors if not each.type.size]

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
        tallies: dict[str, _Tally] = defaultdict(partial(_Tally, self._histograms))

        def see(name: str, sample: int, values: Array) -> None:
            if not tallies[name].add(values):
                raise self._not_finite(name, first + sample, bool(np.isnan(values).any()))

        for name in self._empty:
            tallies[name].add(np.zeros(1, np.float32))
        statistics: dict[str, TensorStatistics] = {}
        for _ in self._relay.show(own, first, see):
            statistics |= {name: tally.statistics for name, tally in tallies.items()}
            tallies.clear()
        return statistics

    def _not_finite(self, name: str, sample: int, is_nan: bool) -> SamplesError:
        node = self._graph.by_name[name].producer
        place = f"{name}, the result of {node.op.name} {node.layer}" if node else name
        return SamplesError(
            f"Sample {sample} gives {'NaN' if is_nan else 'infinity'} in the float model, "
            f"first in {place}.\nCheck the sample, and that --mean and --std are those of training."
        )


class _Tally:
    """The running statistics of one tensor."""

    def __init__(self, histogram: bool) -> None:
        self._low, self._high = math.inf, -math.inf
        self._counter = BitCounter() if histogram else None

    def add(self, values: Array) -> bool:
        """Count the values, if they are all finite, and say whether they were."""
        low, high = float(np.minimum.reduce(values, None)), float(np.maximum.reduce(values, None))
        if not -math.inf < low <= high < math.inf:
            return False
        self._low, self._high = min(self._low, low), max(self._high, high)
        if self._counter:
            self._counter.add(values)
        return True

    @property
    def statistics(self) -> TensorStatistics:
        histogram = Histogram.of_counts(self._counter.counts) if self._counter else None
        return TensorStatistics(self._low, self._high, histogram)
