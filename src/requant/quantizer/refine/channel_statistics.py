"""What each channel of each tensor holds, over the samples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from requant.data import Samples
from requant.ir import Array, Graph, Value
from requant.quantizer.calibration import observed_values
from requant.runtime.litert import Read
from requant.runtime.observers import Reducer, bundled, observe
from requant.runtime.reductions import ColumnReducer

_CHANNEL_BYTES = 4 * np.float32().nbytes


@dataclass(frozen=True)
class ChannelStatistics:
    """Each array runs along the tensor's last axis."""

    low: Array
    high: Array
    total: Array
    squares: Array
    count: int
    total_of_peaks: Array
    """The sum over the samples of each one's largest magnitude."""
    total_of_levels: Array
    """The same of each one's root mean square."""
    samples: int

    @classmethod
    def of(cls, figures: Array, pixels: int) -> "ChannelStatistics":
        """From what a `ColumnReducer` gave for each sample."""
        lows, highs, totals, squares = figures.astype(np.float64).swapaxes(0, 1)
        return cls(
            lows.min(0),
            highs.max(0),
            totals.sum(0),
            squares.sum(0),
            len(figures) * pixels,
            np.maximum(highs, -lows).sum(0),
            np.sqrt(squares / pixels).sum(0),
            len(figures),
        )

    def scaled(self, gains: Array) -> "ChannelStatistics":
        return ChannelStatistics(
            self.low * gains,
            self.high * gains,
            self.total * gains,
            self.squares * gains**2,
            self.count,
            self.total_of_peaks * gains,
            self.total_of_levels * gains,
            self.samples,
        )

    def merge(self, other: "ChannelStatistics") -> "ChannelStatistics":
        return ChannelStatistics(
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.total + other.total,
            self.squares + other.squares,
            self.count + other.count,
            self.total_of_peaks + other.total_of_peaks,
            self.total_of_levels + other.total_of_levels,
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

    @property
    def variety(self) -> Array:
        """How the samples' levels differ: their deviation, as a share of their mean."""
        mean = self.total_of_levels / self.samples
        deviation = np.sqrt(np.maximum(self.squares / self.count - mean**2, 0))
        return np.asarray(deviation / np.where(mean, mean, 1))


Channels = Mapping[str, ChannelStatistics]
"""By tensor name."""


def observe_channels(graph: Graph, samples: Samples, threads: int | None) -> Channels:
    """Those of every computed float tensor that holds values."""
    tensors = [value for value in observed_values(graph) if value.type.size]
    kept = _CHANNEL_BYTES * sum(_table(value)[1] for value in tensors)
    reducers: dict[str, Reducer[ChannelStatistics]] = {x.name: _ChannelObserver for x in tensors}
    label = "Observing channels"
    return observe(graph, samples, reducers, threads=threads, kept_bytes=kept, label=label)


class _ChannelObserver:
    """It keeps each sample's figures, so that their sums do not depend on the threads."""

    def __init__(self, tensors: Sequence[Value], samples: range) -> None:
        self._bundles = [(x, ColumnReducer(list(map(_table, x)))) for x in bundled(tensors)]
        self._figures = [
            np.empty((len(samples), 4, reducer.columns), np.float32) for _, reducer in self._bundles
        ]

    def see(self, sample: int, read: Read) -> None:
        for (tensors, reducer), figures in zip(self._bundles, self._figures, strict=True):
            figures[sample] = reducer.reduce(read(tensors))

    def summaries(self) -> Iterator[tuple[str, ChannelStatistics]]:
        for (tensors, _), figures in zip(self._bundles, self._figures, strict=True):
            for value in tensors:
                pixels, channels = _table(value)
                own, figures = np.split(figures, [channels], axis=2)
                yield value.name, ChannelStatistics.of(own, pixels)


def _table(value: Value) -> tuple[int, int]:
    channels = value.shape[-1] if value.rank else 1
    return value.type.size // channels, channels
