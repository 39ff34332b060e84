"""How the values of each channel of a tensor spread over the samples."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from requant.data import Samples
from requant.ir import Array, Graph, Value
from requant.runtime.observers import observe, reducing


@dataclass(frozen=True)
class ChannelStatistics:
    """Each array runs along the tensor's last axis. The extremes include zero."""

    low: Array
    high: Array
    total: Array
    squares: Array
    count: int
    total_of_peaks: Array
    """The sum over the samples of each one's largest magnitude."""
    samples: int

    @classmethod
    def of(cls, values: Array) -> "ChannelStatistics":
        # NumPy reduces slowly along short rows, so many pixels are first laid in one row.
        samples, channels = len(values), values.shape[-1]
        pixels = values[0].size // channels
        abreast = max(n for n in range(1, 66) if pixels % n == 0)
        rows = values.reshape(samples, -1, abreast * channels)
        lows = rows.min(1).reshape(samples, abreast, -1).min(1, initial=0).astype(np.float64)
        highs = rows.max(1).reshape(samples, abreast, -1).max(1, initial=0).astype(np.float64)
        return cls(
            lows.min(0),
            highs.max(0),
            rows.sum((0, 1)).reshape(abreast, -1).sum(0, np.float64),
            np.einsum("ijk,ijk->k", rows, rows).reshape(abreast, -1).sum(0, np.float64),
            samples * pixels,
            np.maximum(highs, -lows).sum(0),
            samples,
        )

    def merge(self, other: "ChannelStatistics") -> "ChannelStatistics":
        return ChannelStatistics(
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.total + other.total,
            self.squares + other.squares,
            self.count + other.count,
            self.total_of_peaks + other.total_of_peaks,
            self.samples + other.samples,
        )

    @property
    def peaks(self) -> Array:
        return np.asarray(np.maximum(self.high, -self.low))

    @property
    def variance(self) -> Array:
        mean = self.total / self.count
        return np.asarray(np.maximum(self.squares / self.count - mean**2, 0))

    @property
    def steadiness(self) -> Array:
        """The usual sample's peak, as a share of the highest. It is 0 for a silent channel."""
        return np.asarray(self.total_of_peaks / self.samples / np.where(self.peaks, self.peaks, 1))


def observe_channels(
    graph: Graph, tensors: Iterable[Value], samples: Samples, threads: int | None
) -> dict[str, ChannelStatistics]:
    reducers = dict.fromkeys((each.name for each in tensors), reducing(ChannelStatistics.of))
    return observe(graph, samples, reducers, threads=threads, label="Observing channels")
