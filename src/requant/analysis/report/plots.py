"""The geometry of the page's plots, in SVG user units. The template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from requant.analysis.figures import LayerFigures

DEPTH_WIDTH, DEPTH_HEIGHT = 1000, 200
SMALL_WIDTH, SMALL_HEIGHT = 144, 32
_CEILING_DB = 80
_MOST_BARS = 72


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
    finite = [db for db in figures if db < _CEILING_DB] or [_CEILING_DB]
    top = max(10 * math.ceil(max(finite) / 10), 20)
    step = DEPTH_WIDTH / len(layers)

    def y(db: float) -> float:
        return round(DEPTH_HEIGHT * (1 - min(max(db, 0), top) / top), 1)

    def place(row: int, own_db: float | None) -> Mark:
        return Mark(row, round((row + 0.5) * step, 1), None if own_db is None else y(own_db))

    marks = [place(row, layer.own_sqnr_db) for row, layer in enumerate(layers)]
    line = " ".join(f"{mark.x},{y(layers[mark.row].sqnr_db)}" for mark in marks)
    ticks = [(db, y(db)) for db in range(0, top + 1, 10)]
    return Depth(line, marks, ticks, radius=min(max(step / 2, 2), 4))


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
