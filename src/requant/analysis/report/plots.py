"""The geometry of the page's plots, in SVG user units. The template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from requant.analysis.drift import Drift
from requant.analysis.figures import LayerFigures

DEPTH_WIDTH, DEPTH_HEIGHT = 1000, 200
SMALL_WIDTH, SMALL_HEIGHT = 144, 32
_CEILING_DB = 80
_MOST_BARS = 72


@dataclass(frozen=True)
class _DecibelAxis:
    top: int

    @staticmethod
    def of(figures: Sequence[float]) -> "_DecibelAxis":
        finite = [db for db in figures if db < _CEILING_DB] or [_CEILING_DB]
        return _DecibelAxis(max(10 * math.ceil(max(finite) / 10), 20))

    def y(self, db: float) -> float:
        return round(DEPTH_HEIGHT * (1 - min(max(db, 0), self.top) / self.top), 1)

    @property
    def ticks(self) -> list[tuple[int, float]]:
        return [(db, self.y(db)) for db in range(0, self.top + 1, 10)]


@dataclass(frozen=True)
class Mark:
    row: int
    x: float
    own: float | None


@dataclass(frozen=True)
class Depth:
    """SQNR along the network: a line for what has accumulated, a dot for each layer alone."""

    line: str
    marks: Sequence[Mark]
    ticks: Sequence[tuple[int, float]]
    radius: float


def depth(layers: Sequence[LayerFigures]) -> Depth:
    figures = [db for each in layers for db in (each.sqnr_db, each.own_sqnr_db) if db is not None]
    axis, step = _DecibelAxis.of(figures), DEPTH_WIDTH / len(layers)

    def place(row: int, own_db: float | None) -> Mark:
        return Mark(row, round((row + 0.5) * step, 1), None if own_db is None else axis.y(own_db))

    marks = [place(row, layer.own_sqnr_db) for row, layer in enumerate(layers)]
    line = " ".join(f"{mark.x},{axis.y(layers[mark.row].sqnr_db)}" for mark in marks)
    return Depth(line, marks, axis.ticks, radius=min(max(step / 2, 2), 4))


@dataclass(frozen=True)
class Timeline:
    line: str
    ticks: Sequence[tuple[int, float]]


def timeline(drift: Drift) -> Timeline:
    """SQNR against time, as steps: each period has one figure."""
    axis, width = _DecibelAxis.of(drift.sqnr_db), DEPTH_WIDTH / len(drift.sqnr_db)
    corners = ((i + end, db) for i, db in enumerate(drift.sqnr_db) for end in (0, 1))
    return Timeline(" ".join(f"{i * width:.1f},{axis.y(db)}" for i, db in corners), axis.ticks)


def histogram(layer: LayerFigures) -> str:
    """Heights are logarithmic, since the rare values are those that decide a range."""
    return _bars([math.log1p(count) for count in layer.histogram.counts])


def band(layer: LayerFigures) -> tuple[float, float] | None:
    """Where the chosen range starts on the histogram, and how wide it is."""
    if layer.range is None:
        return None
    low, high = layer.histogram.low, layer.histogram.high
    start, end = (SMALL_WIDTH * (edge - low) / (high - low) for edge in layer.range)
    return round(start, 1), round(max(end - start, 1), 1)


def weights(layer: LayerFigures) -> str:
    """Each channel's largest weight. Where channels are many, a bar is the widest of several."""
    ranges = layer.weight_ranges
    group = -(-len(ranges) // _MOST_BARS)
    return _bars([max(ranges[start : start + group]) for start in range(0, len(ranges), group)])


def _bars(heights: Sequence[float]) -> str:
    width, tallest = SMALL_WIDTH / len(heights), max(heights) or 1
    steps = (
        f"V{SMALL_HEIGHT * (1 - height / tallest):.0f}H{width * (index + 1):.4g}"
        for index, height in enumerate(heights)
    )
    return f"M0,{SMALL_HEIGHT}{''.join(steps)}V{SMALL_HEIGHT}Z"
