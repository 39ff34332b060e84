"""What is known of one layer, once it has been held against its float twin."""

from dataclasses import dataclass, field

from requant.analysis.spread import HistogramBars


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
