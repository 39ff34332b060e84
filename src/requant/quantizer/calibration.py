"""Calibration: one pass of the float graph over the samples, in constant memory."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial

import numpy as np

from requant.data import Samples
from requant.ir import Array, Graph, Value
from requant.quantizer.held_out import held_out_places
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
    fitting: "TensorStatistics | None" = None
    """The same without the held-out samples, if they are known."""

    @property
    def range(self) -> Interval:
        return Interval(self.low, self.high)

    def merge(self, other: "TensorStatistics") -> "TensorStatistics":
        low, high = min(self.low, other.low), max(self.high, other.high)
        fitting = self.fitting and other.fitting and self.fitting.merge(other.fitting)
        return TensorStatistics(low, high, fitting=fitting)


Statistics = Mapping[str, TensorStatistics]
"""By tensor name."""


def calibrate(graph: Graph, samples: Samples, *, threads: int | None = None) -> Statistics:
    """The statistics of every float tensor that is not a constant."""
    threads = thread_count(threads)
    held_out = frozenset(samples.indices[place] for place in held_out_places(samples))
    reducer: Reducer[TensorStatistics] = partial(_RangeObserver, held_out)
    reducers = {value.name: reducer for value in observed_values(graph)}
    size = math.ceil(samples.batch_size / threads) * threads
    return observe(graph, samples, reducers, threads=threads, shard_size=size, label="Calibrating")


def observed_values(graph: Graph) -> list[Value]:
    return [each for each in graph.values() if each.dtype.is_float and not each.is_constant]


class _RangeObserver:
    """Running extremes. Each thread keeps its own, and no values are kept."""

    def __init__(self, held_out: Set[int], tensors: Sequence[Value], samples: range) -> None:
        self._held_out, self._samples = held_out, samples
        self._empty = [each for each in tensors if not each.type.size]
        self._by_thread = defaultdict[int, list[_Bundle]](
            lambda: [_Bundle(each) for each in bundled(tensors)]
        )

    def see(self, sample: int, read: Read) -> None:
        number = self._samples[sample]
        for bundle in self._by_thread[threading.get_ident()]:
            bundle.add(read(bundle.tensors), number, is_held_out=number in self._held_out)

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
        self._lows = np.full((2, len(tensors)), np.inf)
        """Over the samples to fit on, and over those held out. So too for `_highs`."""
        self._highs = -self._lows

    def add(self, values: Array, sample: int, *, is_held_out: bool) -> None:
        lows, highs = self._lows[int(is_held_out)], self._highs[int(is_held_out)]
        np.minimum(lows, np.minimum.reduceat(values, self._starts), out=lows)
        np.maximum(highs, np.maximum.reduceat(values, self._starts), out=highs)
        finite = np.isfinite(lows) & np.isfinite(highs)
        if not finite.all():
            culprit = finite.argmin()
            raise _not_finite(self.tensors[culprit], sample, np.isnan(lows[culprit]))

    def statistics(self) -> Iterator[tuple[str, TensorStatistics]]:
        ends = zip(self._lows.T.tolist(), self._highs.T.tolist(), strict=True)
        for value, (lows, highs) in zip(self.tensors, ends, strict=True):
            fitting = TensorStatistics(lows[0], highs[0])
            yield value.name, TensorStatistics(min(lows), max(highs), fitting=fitting)


def _not_finite(value: Value, sample: int, is_nan: bool) -> SamplesError:
    name, node = value.name, value.producer
    place = f"{name}, the result of {node.op.name} {node.layer}" if node else name
    return SamplesError(
        f"Sample {sample} gives {'NaN' if is_nan else 'infinity'} in the float model, "
        f"first in {place}.\nCheck the sample, and that --mean and --std are those of training."
    )
