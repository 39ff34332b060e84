"""Calibration: one pass of the float graph over the samples, in constant memory."""

import math
from functools import partial, reduce

import numpy as np

from requant.errors import SamplesError
from requant.execute.batches import Spares, count_samples, spread, thread_count
from requant.execute.floating import FloatRunner
from requant.execute.histogram import BINS, count_top_bits
from requant.execute.shards import map_shards
from requant.formats.samples import Samples
from requant.ir import Array, Batch, Graph, Value
from requant.quantizer.statistics import (
    Histogram,
    Statistics,
    TensorStatistics,
    merge_statistics,
)

_CHUNK_BYTES = 2**23
"""How much of the graph's tensors a thread holds at once."""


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
        self._graph = graph.with_outputs({each.name: each for each in observed_values(graph)})
        self._runner = FloatRunner(self._graph, threads=1)
        self._histograms = histograms
        self._threads = threads
        sample_bytes = sum(each.type.nbytes for each in self._graph.outputs.values())
        self._chunk = max(1, _CHUNK_BYTES // max(1, sample_bytes))
        self._rooms = Spares(partial(self._runner.make_room, self._chunk))

    def __call__(self, batch: Batch, first: int) -> Statistics:
        shares: list[Statistics] = []
        count = count_samples(batch, self._graph.inputs)
        spread(
            lambda share: shares.append(self._observe(batch, first, share)), count, self._threads
        )
        return reduce(merge_statistics, shares)

    def _observe(self, batch: Batch, first: int, share: range) -> Statistics:
        tallies = {name: _Tally(self._histograms) for name in self._graph.outputs}
        for start in share[:: self._chunk]:
            stop = min(start + self._chunk, share.stop)
            chunk = {port: array[start:stop] for port, array in batch.items()}
            with self._rooms.borrow() as room:
                tensors = self._runner.run(chunk, first + start, room)
                if not all(tallies[name].add(values) for name, values in tensors.items()):
                    raise self._not_finite(tensors, first + start)
        return {name: tally.statistics for name, tally in tallies.items()}

    def _not_finite(self, tensors: Batch, first: int) -> SamplesError:
        flaws = []
        for position, (name, values) in enumerate(tensors.items()):
            finite = np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
            if not finite.all():
                flaws.append((int(finite.argmin()), position, name))
        sample, _, name = min(flaws)
        kind = "NaN" if np.isnan(tensors[name][sample]).any() else "infinity"
        node = self._graph.outputs[name].producer
        place = f"{name}, the result of {node.op.name} {node.layer}" if node else name
        return SamplesError(
            f"Sample {first + sample} gives {kind} in the float model, first in {place}.\n"
            "Check the sample, and that --mean and --std are those of training."
        )


class _Tally:
    """The running statistics of one tensor."""

    def __init__(self, histogram: bool) -> None:
        self._low, self._high = np.inf, -np.inf
        self._counts = np.zeros(BINS, np.int64) if histogram else None

    def add(self, values: Array) -> bool:
        """Count the values, if they are all finite, and say whether they were."""
        low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
        if not -np.inf < low <= high < np.inf:
            return False
        self._low, self._high = min(self._low, low), max(self._high, high)
        if self._counts is not None:
            count_top_bits(values, self._counts)
        return True

    @property
    def statistics(self) -> TensorStatistics:
        histogram = None if self._counts is None else Histogram.of_counts(self._counts)
        return TensorStatistics(self._low, self._high, histogram)
