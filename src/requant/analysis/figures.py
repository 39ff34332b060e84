"""What is known of one layer, and of how its values lie in the range that its codes cover."""

from dataclasses import dataclass, field

import numpy as np

from requant import ops
from requant.ir import Array, Quantization, Value

_BINS = 48
_KEPT_A_BATCH = 2**13


@dataclass(frozen=True)
class HistogramBars:
    low: float
    high: float
    counts: tuple[int, ...]


def _codes(value: Value) -> tuple[Quantization, int, int] | None:
    """The tensor's one grid, and its lowest and highest code."""
    if value.is_quantized and value.dtype.bits <= 16:
        found = value.quantization, value.dtype.lowest, value.dtype.highest
    elif value.producer and isinstance(op := value.producer.op, ops.FakeQuant):
        found = op.grid, op.lowest, op.highest
    else:
        return None
    return found if found[0].axis is None and found[0].scale > 0 else None


def code_range(value: Value) -> tuple[float, float] | None:
    """The real values of a tensor's lowest and highest code."""
    if not (found := _codes(value)):
        return None
    grid, lowest, highest = found
    return grid.scale * (lowest - grid.zero_point), grid.scale * (highest - grid.zero_point)


class ValueObserver:
    """Running figures of the float values that a tensor should hold, and of the codes it does."""

    def __init__(self, value: Value) -> None:
        self._codes, self._range = _codes(value), code_range(value)
        self._count = self._clipped = 0
        self._seen = np.zeros(self._codes[2] - self._codes[1] + 1 if self._codes else 0, bool)
        self._lows: Array = np.array(np.inf)
        self._highs: Array = np.array(-np.inf)
        self._offsets: Array = np.zeros(())
        self._kept: list[Array] = []

    def add(self, ideal: Array, actual: Array) -> None:
        ideal = np.nan_to_num(ideal)
        channels = ideal.reshape(-1, ideal.shape[-1] if ideal.ndim > 1 else 1)
        self._lows = np.minimum(self._lows, channels.min(axis=0))
        self._highs = np.maximum(self._highs, channels.max(axis=0))
        errors = np.nan_to_num(actual).reshape(channels.shape) - channels
        self._offsets = self._offsets + errors.sum(axis=0, dtype=np.float64)
        self._count += ideal.size
        picks = np.random.default_rng(0).integers(ideal.size, size=min(ideal.size, _KEPT_A_BATCH))
        self._kept.append(ideal.ravel()[picks] if ideal.size > _KEPT_A_BATCH else ideal.ravel())
        if self._codes and self._range:
            (grid, lowest, _), (low, high) = self._codes, self._range
            is_beyond = (ideal < low - grid.scale) | (ideal > high + grid.scale)
            self._clipped += np.count_nonzero(is_beyond)
            steps = np.rint(actual / np.float32(grid.scale)).astype(np.int64)
            self._seen.put(steps + (grid.zero_point - lowest), True, mode="clip")

    @property
    def shift_energy(self) -> float:
        """The squared error that each channel's mean error accounts for."""
        return float(self._offsets @ self._offsets) * self._offsets.size / self._count

    @property
    def clipped(self) -> float:
        return self._clipped / self._count

    @property
    def codes_used(self) -> float | None:
        return float(self._seen.mean()) if self._codes else None

    @property
    def observed(self) -> tuple[float, float]:
        return float(self._lows.min()), float(self._highs.max())

    @property
    def channel_spread(self) -> float:
        reach = np.maximum(-self._lows, self._highs).astype(np.float64)
        alive = reach[reach > 0]
        return float(alive.max() / np.median(alive)) if alive.size else 1.0

    def histogram(self) -> HistogramBars:
        """It spans both the values and the codes, so that waste shows as well as clipping."""
        ends = (*self.observed, *(self._range or ()))
        low, high = min(ends), max(ends)
        high = high if high > low else low + max(abs(low), 1)
        counts, _ = np.histogram(np.concatenate(self._kept).astype(np.float64), _BINS, (low, high))
        return HistogramBars(low, high, tuple(counts.tolist()))


@dataclass(frozen=True)
class LayerFigures:
    """One result of the quantized model beside its float twin. Shares run from 0 to 1."""

    name: str
    layer: str
    """The float model's name for it, as a recipe takes it."""
    reads: tuple[str, ...]
    """The names of the results that it is computed from."""
    operator: str
    dtype: str
    shape: tuple[int, ...]
    sqnr_db: float
    """With all the error of the layers before it."""
    own_sqnr_db: float | None
    """On the float model's inputs: what this layer alone causes."""
    rounding_sqnr_db: float | None
    """Of merely rounding its float result to its codes. Weights cause most of the rest."""
    shift_share: float
    """The share of its error so far that is a steady offset of each channel, not noise."""
    clipped: float
    codes_used: float | None
    range: tuple[float, float] | None
    observed: tuple[float, float]
    channel_spread: float
    """The widest channel's reach over the median channel's."""
    is_output: bool
    joins: str | None
    """The concatenation whose scale it must share."""
    keeps_scale: bool
    """Whether it has its operand's scale, as pools and operators that only move values must."""
    weight_dtype: str | None
    weight_scales: int
    weight_bytes: int
    macs: int
    is_refitted: bool = field(repr=False, compare=False)
    histogram: HistogramBars = field(repr=False, compare=False)
    weight_ranges: tuple[float, ...] = field(repr=False, compare=False)
    output_sqnr_db: float | None = None
    """That of the worst part of the outputs, if this layer's own error were the only one."""
