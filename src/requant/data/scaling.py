"""What whole numbers stand for: pixels on some scale, an input's codes, or real values."""

from dataclasses import replace

import numpy as np

from requant.data.preprocessing import InputPort
from requant.ir import Array, DType, TensorType
from requant.options import SampleOptions
from requant.support.diagnostics import note
from requant.support.errors import SamplesError

_WHITE = 255
_PIXEL_RANGES = ((0, _WHITE), (0, 1), (-1, 1))
_NEARLY = 0.02
_FINE_STEP = 1 / 8
_MOSTLY = 0.95


def with_pixel_scale(origin: str, port: InputPort, options: SampleOptions) -> SampleOptions:
    """The options for picture files, which do not say what range a model was trained on."""
    type = port.type
    if options.normalizes or not (type.dtype.is_float or type.quantization):
        return options
    is_byte = type.dtype in (DType.INT8, DType.UINT8)
    if type.quantization and is_byte and (options.codes or _spans_pixels(type)):
        note(f"Pixels from 0 to 255 were taken as the codes of {port.name}, lowest to highest.")
        grid = type.quantization
        return replace(options, mean=(grid.zero_point - type.dtype.lowest,), std=(1 / grid.scale,))
    if options.stated_scale:
        mean, std = options.stated_scale
        note(f"The model's metadata gives {_flags(np.array(mean), np.array(std))}.")
        return replace(options, mean=mean, std=std)
    or_codes = "\nOr pass --codes, if the device feeds it pixels as codes." if is_byte else ""
    raise SamplesError(
        f"{origin}: the model does not say how pixels are scaled for {port.name}. "
        "Pass the --mean and --std that it was trained with:\n"
        "  --mean 0 --std 255        for 0 to 1\n"
        "  --mean 127.5 --std 127.5  for -1 to 1\n"
        "  --mean 0 --std 1          for the pixels as they are\n"
        "  --mean 123.675,116.28,103.53 --std 58.395,57.12,57.375  for torchvision's ImageNet"
        + or_codes
    )


def _real_range(type: TensorType, margin: int = 0) -> Array:
    assert type.quantization
    ends = np.array([type.dtype.lowest - margin, type.dtype.highest + margin])
    return type.quantization.dequantize(ends)


def _spans_pixels(type: TensorType) -> bool:
    ends = _real_range(type)
    return any(np.allclose(ends, each, 0, _NEARLY * np.ptp(each)) for each in _PIXEL_RANGES)


def check_pixel_scale(origin: str, values: Array, options: SampleOptions, are_files: bool) -> None:
    """Refuse a mean and deviation that are plainly meant for pixels of another range."""
    mean, std = np.array(options.mean or 0.0), np.array(options.std or 1.0)
    top = values.max(initial=0)
    are_whole = values.min(initial=0) >= 0 and np.array_equal(values, np.rint(values))
    are_pixels = top > 1 and are_whole and (are_files or (top <= _WHITE and values.mean() > 8))
    if are_pixels and (mean > 0).all() and (mean < 1).all() and (abs(std) <= 1).all():
        white = _WHITE if top <= _WHITE else 2**16 - 1
        raise SamplesError(
            f"{origin}: its pixels run from 0 to {white}, but {_flags(mean, std)} is meant for "
            f"pixels from 0 to 1. Pass {_flags(mean * white, std * white)}."
        )
    if are_files and top > _WHITE and std.min() > 1 and 100 < mean.max() + std.max() <= _WHITE + 1:
        raise SamplesError(
            f"{origin}: its pixels reach {top:g}, but {_flags(mean, std)} is meant for 8 bits. "
            f"For 16 bits, pass {_flags(mean * 257, std * 257)}."
        )


def _flags(mean: Array, std: Array) -> str:
    means, stds = (",".join(f"{x:g}" for x in each.ravel()) for each in (mean, std))
    return f"--mean {means} --std {stds}"


def are_plainly_real(values: Array, type: TensorType) -> bool:
    """Whether bytes fill a uint8 input's real range, and as codes would use but a few of them."""
    assert type.quantization
    _, high = _real_range(type, margin=1)
    has_fine_steps = type.dtype is DType.UINT8 and type.quantization.scale <= _FINE_STEP
    return has_fine_steps and bool(max(high / 2, 1) < values.max() < high)


def could_be_real(values: Array, type: TensorType) -> bool:
    """Whether values of a quantized input's own type look like what it was calibrated on.

    Pixels come as uint8 and sound as int16, so for those the type alone does not tell. Calibrated
    on such values, an input has steps of at most 1; with steps of 1, both readings agree.
    """
    assert type.quantization
    if type.dtype is DType.INT8 or type.quantization.scale > 1 - _NEARLY or not values.any():
        return False
    (low, high), telling = _real_range(type, margin=1), values[values != 0]
    return bool(np.mean((low < telling) & (telling < high)) > _MOSTLY)
