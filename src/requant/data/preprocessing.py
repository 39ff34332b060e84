"""Bringing samples to the shape and the element type of an input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from requant.data.arrays import Piece
from requant.data.pictures import Frame, read_picture
from requant.ir import Array, DType, Shape, TensorType
from requant.options import SampleOptions, ScalingOptions
from requant.support.diagnostics import note
from requant.support.errors import SamplesError, UsageError

Arrangement = Callable[[Array], Array]


@dataclass(frozen=True)
class InputPort:
    """An input, seen as rows: the entries along its batch axis, each of which is a sample."""

    name: str
    type: TensorType
    row: Shape

    @property
    def row_size(self) -> int:
        return math.prod(self.row)

    @property
    def rows_per_run(self) -> int:
        return self.type.size // max(self.row_size, 1)

    @property
    def frame(self) -> Frame | None:
        return Frame.of(self.type.shape)

    @property
    def channel_axis(self) -> int:
        """Counted from the end, so that it holds for any number of leading axes."""
        return -3 if self.frame and self.frame.channels_first else -1

    def __str__(self) -> str:
        return f"the input {self.name} of shape {list(self.type.shape)}"


@dataclass(frozen=True, slots=True)
class Fitted:
    """The samples of one array or file."""

    origin: str
    dtype: np.dtype[Any]
    count: int
    rows: Callable[[int, int], Array]
    """Those from a start to a stop, in the port's shape."""

    @staticmethod
    def of(piece: Piece, count: int, shape: Shape, arrange: Arrangement = np.asarray) -> "Fitted":
        def rows(start: int, stop: int) -> Array:
            return arrange(piece.load().reshape(count, *shape)[start:stop])

        return Fitted(piece.origin, piece.dtype, count, rows)


def choose_port(name: str, type: TensorType, first: Shape) -> InputPort:
    """Whether the input's first axis counts samples is told by how the samples come."""
    comes_whole = squeezed(first[1:]) == squeezed(type.shape)
    is_whole = type.shape[:1] != (1,) and (comes_whole or len(type.shape) < 2)
    return InputPort(name, type, type.shape if is_whole else type.shape[1:])


def fit_shape(piece: Piece, port: InputPort, options: SampleOptions) -> Fitted:
    # The first axis counts samples, unless the piece is a single one.
    for count, shape in ((math.prod(piece.shape[:1]), piece.shape[1:]), (1, piece.shape)):
        if arrange := _arrangement(shape, port, options):
            return Fitted.of(piece, count, shape, arrange)
    could_resize = port.frame and len(piece.shape) == 4 and piece.shape[3] == port.frame.channels
    advice = "Pass --resize to scale the pictures" if could_resize else "Save them in that shape"
    raise SamplesError(
        f"{piece.origin}: the shape {list(piece.shape)} does not fit {port}. "
        f"It takes samples as [{', '.join(['N', *map(str, port.row)])}]. {advice}."
    )


def _arrangement(shape: Shape, port: InputPort, options: SampleOptions) -> Arrangement | None:
    """What turns samples of `shape` into the port's rows, if anything plainly does."""
    if squeezed(shape) == squeezed(port.row):
        return lambda x: x.reshape(len(x), *port.row)
    bare = shape[1:] if len(shape) == 4 and shape[0] == 1 else shape
    if len(bare) != 3 or len(port.row) != 3:
        return None
    return _transposition(bare, port) or _resizing(bare, port, options)


def _transposition(shape: Shape, port: InputPort) -> Arrangement | None:
    orders = {"first": (1, 2, 0), "last": (2, 0, 1)}
    if port.frame and not port.frame.channels_first and port.row[0] > port.frame.channels:
        del orders["last"]  # the input plainly has them last, so this would move a side
    for came, order in orders.items():
        if tuple(shape[axis] for axis in order) == port.row:
            note(f"Samples have their channels {came}, and were transposed for {port}.")
            axes = (0, *(axis + 1 for axis in order))
            return lambda x: x.reshape(len(x), *shape).transpose(axes)
    return None


def _resizing(shape: Shape, port: InputPort, options: SampleOptions) -> Arrangement | None:
    frame = port.frame
    if not (frame and options.resize and shape[2] == frame.channels and min(shape)):
        return None

    def resize(x: Array) -> Array:
        resized = [frame.fit(each.reshape(shape), options) for each in x]
        return np.stack(resized).reshape(len(x), *port.row)

    return resize


def fit_pictures(paths: Sequence[Path], port: InputPort, options: SampleOptions) -> list[Fitted]:
    frame = port.frame
    if frame is None:
        raise SamplesError(f"{paths[0]}: {port} is no picture. Give it samples as .npy or .npz.")
    dtype = read_picture(paths[0], frame.channels).dtype

    def rows(path: Path, _start: int, _stop: int) -> Array:
        pixels = read_picture(path, frame.channels)
        if pixels.dtype != dtype:
            raise SamplesError(
                f"{path}: its pixels have another number of bits than those of {paths[0]}, "
                "so no one scale suits both. Save all the pictures alike."
            )
        if options.resize is None and pixels.shape != frame.shape:
            note(
                f"Pictures were stretched to {frame.width}x{frame.height}; "
                "--resize crop or letterbox keeps their proportions."
            )
        return frame.fit(pixels, options).reshape(1, *port.row)

    return [Fitted(str(path), dtype, 1, partial(rows, path)) for path in paths]


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def are_codes(dtype: np.dtype[Any], port: InputPort, options: SampleOptions) -> bool:
    """Whether values of this type go to the input as they are."""
    wanted = port.type.dtype
    is_own_type = not wanted.is_float and dtype.name == wanted.numpy.name
    return is_own_type and not _normalizes(port, options)


def _normalizes(port: InputPort, options: ScalingOptions) -> bool:
    """--mean and --std pass over token numbers and masks beside a picture."""
    is_real = port.type.dtype.is_float or port.type.quantization is not None
    return options.normalizes and (is_real or port.frame is not None)


def fit_values(
    rows: Array, port: InputPort, options: SampleOptions, name: Callable[[int], str]
) -> Array:
    """Rows in the input's own type. `name` says what to call a row in a message."""
    dtype, quantization = port.type.dtype, port.type.quantization
    if reverses_channels(port, options):
        rows = np.flip(rows, port.channel_axis)
    if are_codes(rows.dtype, port, options):
        return rows.astype(dtype.numpy, copy=False)
    is_plain_integer = not dtype.is_float and quantization is None
    with np.errstate(over="ignore", invalid="ignore"):
        real = rows if is_plain_integer else rows.astype(np.float32, copy=False)
        if _normalizes(port, options):
            mean, std = mean_and_std(port, options)
            real = (real - mean) / std
        _require(np.isfinite(real), rows, name, "Remove or repair the sample")
        if quantization:
            return quantization.quantize(real, dtype)
        converted = real.astype(dtype.numpy, copy=False)
    if is_plain_integer:
        kind = "true or false" if dtype is DType.BOOL else f"whole numbers within {dtype}"
        _require(converted == real, real, name, f"The input {port.name} takes {kind}")
    return converted


def reverses_channels(port: InputPort, options: ScalingOptions) -> bool:
    return bool(options.bgr and port.frame and port.frame.channels == 3)


def mean_and_std(port: InputPort, options: ScalingOptions) -> tuple[Array, Array]:
    """In float32, and shaped to meet the port's rows."""
    mean, std = options.mean or 0, options.std or 1
    return _per_channel("--mean", mean, port), _per_channel("--std", std, port)


def _per_channel(option: str, given: float | Sequence[float], port: InputPort) -> Array:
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
