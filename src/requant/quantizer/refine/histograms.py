"""Histograms of a graph's tensors, over the samples."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from requant.data import Samples
from requant.ir import Array, Graph, Value
from requant.runtime.litert import Read
from requant.runtime.observers import Reducer, bundled, observe
from requant.runtime.reductions import BitCounter


@dataclass(frozen=True, eq=False)
class Histogram:
    """Counts by the top 16 bits of a float32, for the bins that are occupied.

    That is 128 bins to an octave, whatever the range, so no first pass has to find it.
    """

    bins: Array
    counts: Array

    @classmethod
    def of_counts(cls, all_counts: Array) -> Self:
        bins = np.flatnonzero(all_counts != 0)
        return cls(bins.astype(np.uint16), all_counts[bins].astype(np.int64))

    @property
    def centres(self) -> Array:
        """The value in the middle of each bin. The two bins at zero give zero."""
        bits = self.bins.astype(np.uint32) << 16
        return np.where(self.bins & 0x7FFF, (bits | 0x8000).view(np.float32), np.float32(0))

    def merge(self, other: Self) -> Self:
        bins, places = np.unique(np.append(self.bins, other.bins), return_inverse=True)
        counts = np.zeros(len(bins), np.int64)
        np.add.at(counts, places, np.append(self.counts, other.counts))
        return type(self)(bins, counts)


def observe_histograms(
    graph: Graph, tensors: Iterable[str], samples: Samples, threads: int | None
) -> dict[str, Histogram]:
    reducers: dict[str, Reducer[Histogram]] = dict.fromkeys(tensors, _HistogramObserver)
    label = "Making histograms"
    return observe(graph, samples, reducers, threads=threads, kept_bytes=0, label=label)


class _HistogramObserver:
    """Each thread keeps its own counts."""

    def __init__(self, tensors: Sequence[Value], samples: range) -> None:
        # A closure over `self` would keep the large tables until the garbage collector came.
        self._bundles = bundles = list(bundled(tensors))
        self._by_thread = defaultdict[int, list[BitCounter]](
            lambda: [BitCounter([x.type.size for x in bundle]) for bundle in bundles]
        )

    def see(self, sample: int, read: Read) -> None:
        counters = self._by_thread[threading.get_ident()]
        for bundle, counter in zip(self._bundles, counters, strict=True):
            counter.add(read(bundle))

    def summaries(self) -> Iterator[tuple[str, Histogram]]:
        for counters in self._by_thread.values():
            for bundle, counter in zip(self._bundles, counters, strict=True):
                for value, counts in zip(bundle, counter.counts, strict=True):
                    yield value.name, Histogram.of_counts(counts)
