"""Tables of real functions, filled as TFLite's kernels fill them.

The float32 functions are the C library's, as the kernels' are. NumPy's differ from them in the last
place, which is enough to move an entry of a 16-bit table.

The order and the precision of each step matter, as the entries are rounded from their results.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from requant.numerics.dtypes import Array, DType
from requant.numerics.rounding import multiply_add, round_half_away


@cache
def _load(name: str) -> Callable[[float], float]:
    # Python itself links to the mathematics library, so the process already holds it.
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    return ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, library))


def _elementwise(name: str) -> Callable[[Array], Array]:
    def apply(x: Array) -> Array:
        return np.fromiter(map(_load(name), x.ravel().tolist()), np.float32).reshape(x.shape)

    return apply


erfc = _elementwise("erfcf")
exp = _elementwise("expf")
expm1 = _elementwise("expm1f")
log = _elementwise("logf")
tanh = _elementwise("tanhf")


Precision = type[np.float32] | type[np.float64]
Real = np.floating[Any]
RealFunction = Callable[[Array], Array]

STEPS = 512
"""The steps of an interpolated table, which has one entry more."""


def all_codes(dtype: DType) -> Array:
    return np.arange(dtype.lowest, dtype.highest + 1).astype(dtype.numpy)


def truncate(x: Array, *, saturating: bool = False) -> Array:
    """C's cast to int32. Unless it saturates, whatever does not fit becomes the lowest value."""
    if saturating:
        x = np.clip(x.astype(np.float64), DType.INT32.lowest, DType.INT32.highest)
    return np.where(np.abs(x) < 2.0**31, x, -(2.0**31)).astype(np.int32)


def interpolated_table(
    function: RealFunction, first: Real, last: Real, output_scale: Real, *, fused: bool = False
) -> Array:
    """513 int16 samples from `first` to `last`, computed in the precision of those three.

    Each is moved against half of the error that interpolation makes in the middle of its step.
    TFLite's LUTPopulate for int16; `fused` is as compiled for a processor with multiply-add.
    """
    step = (last - first) / STEPS
    gain = 2**16 / (output_scale * 32767 + output_scale * 32768)
    starts = multiply_add(np.arange(STEPS + 1).astype(step.dtype), step, first, fused=fused)
    samples = function(starts)
    entries = round_half_away(samples[:-1] * gain)
    interpolated = round_half_away(multiply_add(samples[1:], gain, entries, fused=fused) / 2)
    middles = round_half_away(function(starts[:-1] + step / 2) * gain)
    entries -= round_half_away((interpolated - middles) / 2)
    table = np.append(entries, round_half_away(function(np.array([last])) * gain))
    return truncate(np.clip(table, -32768, 32767)).astype(np.int16)


def expand(table: Array) -> Array:
    """What TFLite's LUTLookup reads from an interpolated table, for every int16 code.

    It holds a step's rise in int16, so a jump of over half the range wraps.
    """
    rises = np.diff(table).astype(np.int32)
    within = (np.outer(rises, np.arange(128)) + 64) >> 7
    return np.asarray(table[:-1, None] + within).astype(np.int16).ravel()


def sigmoid_table() -> Array:
    """The 256 samples, 1/24 apart and in 65,536ths, behind TFLite's int16 logistic and tanh.

    These too are moved against half of the error of interpolation. The last is the highest code.
    """
    halves = 2**16 / (1 + np.exp(-np.arange(511) / 48))
    starts, middles, ends = halves[:-1:2], halves[1::2], halves[2::2]
    entries = np.round(starts + (middles - (starts + ends) / 2) / 2)
    return np.append(entries, 2**16 - 1).astype(np.int32)
