"""The affine map between codes and real values: real = scale * (code - zero point)."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import numpy.typing as npt

from requant.numerics.dtypes import Array, DType
from requant.numerics.rounding import round_half_away


@dataclass(frozen=True)
class Quantization:
    """One scale and zero point for a tensor, or one for each index along `axis`.

    Scales are float32 values, as files and devices hold them.
    """

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None

    def __post_init__(self) -> None:
        assert len(self.scales) == len(self.zero_points)
        assert self.axis is not None or len(self.scales) == 1

    @classmethod
    def per_tensor(cls, scale: float, zero_point: int = 0) -> Self:
        return cls((float(np.float32(scale)),), (int(zero_point),))

    @classmethod
    def per_channel(cls, scales: npt.ArrayLike, axis: int, zero_points: npt.ArrayLike = 0) -> Self:
        narrowed = np.asarray(scales, np.float32).ravel()
        zeros = np.broadcast_to(np.ravel(zero_points), narrowed.shape)
        return cls(tuple(narrowed.tolist()), tuple(zeros.astype(np.int64).tolist()), axis)

    @property
    def scale(self) -> float:
        (only,) = self.scales
        return only

    @property
    def zero_point(self) -> int:
        (only,) = set(self.zero_points)
        return only

    @cached_property
    def has_sound_scales(self) -> bool:
        """A scale of zero passes, as files do hold them."""
        return min(self.scales, default=0) >= 0 and math.isfinite(sum(self.scales))

    @cached_property
    def zero_point_span(self) -> tuple[int, int]:
        return min(self.zero_points, default=0), max(self.zero_points, default=0)

    def quantize(self, real: Array, dtype: DType) -> Array:
        """The nearest codes, ties away from zero, as TFLite's reference QUANTIZE gives them."""
        scales, zero_points = self.broadcast(real.ndim)
        # float32 cannot tell the codes of a bias apart.
        precision = np.float32 if dtype.bits <= 16 else np.float64
        with np.errstate(over="ignore"):
            steps = real.astype(precision, copy=False) / scales.astype(precision)
        highest = min(dtype.highest, 2**63 - 1024)  # the largest float64 that an int64 holds
        codes = round_half_away(steps)
        codes += zero_points.astype(precision)
        return codes.clip(dtype.lowest, highest, out=codes).astype(dtype.numpy)

    def dequantize(self, codes: Array) -> Array:
        scales, zero_points = self.broadcast(codes.ndim)
        return np.asarray(scales * (codes.astype(np.int64) - zero_points), np.float32)

    def broadcast(self, rank: int) -> tuple[Array, Array]:
        """Scales (float64) and zero points (int64), shaped to meet a tensor of this rank."""
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        return np.reshape(self.scales, shape), np.reshape(self.zero_points, shape)

    def __str__(self) -> str:
        if self.axis is None:
            return f"scale {self.scale:.6g}, zero point {self.zero_point}"
        return f"scales {min(self.scales):.3g}..{max(self.scales):.3g} along axis {self.axis}"


def nudged_grid(
    low: npt.ArrayLike, high: npt.ArrayLike, bits: int, narrow_range: bool, axis: int | None = None
) -> tuple[Quantization, int, int]:
    """The grid, lowest code and highest code of TensorFlow's FakeQuant kernels, made signed.

    The range keeps its width and shifts until zero is a code. The kernels work on unsigned codes
    in float32, and so does this, since the zero point often falls on a tie. A range without width
    holds only zero; any scale does that.
    """
    low, high = np.asarray(low, np.float32), np.asarray(high, np.float32)
    first, last, middle = int(narrow_range), 2**bits - 1, 2 ** (bits - 1)
    scales = (high - low) / np.float32(last - first)
    scales = np.maximum(scales, np.finfo(np.float32).tiny)
    with np.errstate(over="ignore"):
        zeros = round_half_away(np.clip(np.float32(first) - low / scales, first, last)) - middle
    if axis is None:
        grid = Quantization.per_tensor(scales.item(), zeros.item())
    else:
        grid = Quantization.per_channel(scales, axis, zeros)
    return grid, first - middle, last - middle
