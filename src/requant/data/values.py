"""Bringing values to the element type of an input."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from requant.data.shapes import Port
from requant.ir import Array, DType
from requant.options import SampleOptions
from requant.support.errors import SamplesError, UsageError


def are_codes(dtype: np.dtype[Any], port: Port, options: SampleOptions) -> bool:
    """Whether values of this type go to the input as they are."""
    wanted = port.type.dtype
    is_own_type = not wanted.is_float and dtype.name == wanted.numpy.name
    return is_own_type and not _normalizes(port, options)


def _normalizes(port: Port, options: SampleOptions) -> bool:
    """--mean and --std pass over token numbers and masks beside a picture."""
    is_real = port.type.dtype.is_float or port.type.quantization is not None
    return options.normalizes and (is_real or port.frame is not None)


def fit_values(
    rows: Array, port: Port, options: SampleOptions, name: Callable[[int], str]
) -> Array:
    """Rows in the input's own type. `name` says what to call a row in a message."""
    dtype, quantization = port.type.dtype, port.type.quantization
    if options.bgr and port.frame and port.frame.channels == 3:
        rows = np.flip(rows, port.channel_axis)
    if are_codes(rows.dtype, port, options):
        return rows.astype(dtype.numpy, copy=False)
    is_plain_integer = not dtype.is_float and quantization is None
    with np.errstate(over="ignore", invalid="ignore"):
        real = rows if is_plain_integer else rows.astype(np.float32, copy=False)
        if _normalizes(port, options):
            mean = _per_channel("--mean", 0 if options.mean is None else options.mean, port)
            std = _per_channel("--std", 1 if options.std is None else options.std, port)
            real = (real - mean) / std
        _require(np.isfinite(real), rows, name, "Remove or repair the sample")
        if quantization:
            return quantization.quantize(real, dtype)
        converted = real.astype(dtype.numpy, copy=False)
    if is_plain_integer:
        kind = "true or false" if dtype is DType.BOOL else f"whole numbers within {dtype}"
        _require(converted == real, real, name, f"The input {port.name} takes {kind}")
    return converted


def _per_channel(option: str, given: float | Sequence[float], port: Port) -> Array:
    values = np.asarray(given, np.float32).ravel()
    channels = port.row[port.channel_axis] if port.row else 1
    if len(values) not in (1, channels):
        raise UsageError(
            f"{option} has {len(values)} values, but {port} has {channels} channel(s). "
            "Give one value, or one per channel."
        )
    return values.reshape(-1, *[1] * (-1 - port.channel_axis))


def _require(good: Array, values: Array, name: Callable[[int], str], advice: str) -> None:
    if not good.all():
        row, *place = map(int, np.unravel_index(good.argmin(), good.shape))
        value = float(values[(row, *place)])
        spelled = "NaN" if math.isnan(value) else "infinity" if math.isinf(value) else f"{value:g}"
        raise SamplesError(f"{name(row)} holds {spelled} at {place}. {advice}.")
