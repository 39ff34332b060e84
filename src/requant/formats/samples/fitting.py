"""Bringing an array to the shape and the element type of an input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from requant.diagnostics import note
from requant.errors import SamplesError, UsageError
from requant.formats.samples.options import SampleOptions
from requant.formats.samples.pictures import Frame
from requant.formats.samples.pieces import Piece
from requant.ir import Array, DType, Shape, TensorType


@dataclass(frozen=True)
class Port:
    """An input, seen as rows: the entries along its batch axis, each of which is a sample."""

    name: str
    type: TensorType
    row: Shape

    @property
    def rows_per_run(self) -> int:
        return self.type.size // max(math.prod(self.row), 1)

    @property
    def frame(self) -> Frame | None:
        return Frame.of(self.type.shape)

    def __str__(self) -> str:
        return f"the input {self.name} of shape {list(self.type.shape)}"


@dataclass(frozen=True, slots=True)
class Fitted:
    piece: Piece
    count: int
    rows: Callable[[Array, int, int], Array]
    """Some rows of the loaded piece, in the port's shape."""


def choose_port(name: str, type: TensorType, first: Shape) -> Port:
    """Whether the input's first axis counts samples is told by how the samples come."""
    is_whole = type.shape[:1] != (1,) and (first[1:] == type.shape or len(type.shape) < 2)
    return Port(name, type, type.shape if is_whole else type.shape[1:])


def fit_shape(piece: Piece, port: Port, options: SampleOptions) -> Fitted:
    # The first axis counts samples, unless the piece is a single one.
    for count, shape in ((math.prod(piece.shape[:1]), piece.shape[1:]), (1, piece.shape)):
        if arrange := _arrangement(shape, port, options):

            def rows(array: Array, start: int, stop: int) -> Array:
                return arrange(array.reshape(count, *shape)[start:stop])  # noqa: B023

            return Fitted(piece, count, rows)
    could_resize = port.frame and len(piece.shape) == 4 and piece.shape[3] == port.frame.channels
    advice = "Pass --resize to scale the pictures" if could_resize else "Save them in that shape"
    raise SamplesError(
        f"{piece.origin}: the shape {list(piece.shape)} does not fit {port}. "
        f"It takes samples as [{', '.join(['N', *map(str, port.row)])}]. {advice}."
    )


def _arrangement(
    shape: Shape, port: Port, options: SampleOptions
) -> Callable[[Array], Array] | None:
    """What turns samples of `shape` into the port's rows, if anything plainly does."""

    def reshape(x: Array) -> Array:
        return x.reshape(len(x), *port.row)

    if _squeezed(shape) == _squeezed(port.row):
        return reshape
    bare = shape[1:] if len(shape) == 4 and shape[0] == 1 else shape
    if len(bare) != 3 or len(port.row) != 3:
        return None
    for order, came in (((1, 2, 0), "first"), ((2, 0, 1), "last")):
        if tuple(bare[axis] for axis in order) == port.row:
            note(f"Samples have their channels {came}, and were transposed for {port}.")
            axes = (0, *(axis + 1 for axis in order))
            return lambda x: x.reshape(len(x), *bare).transpose(axes)
    frame, resizing = port.frame, options.resize
    if not (frame and resizing and bare[2] == frame.channels and min(bare)):
        return None

    def resize(x: Array) -> Array:
        resized = np.stack([frame.resize(each.reshape(bare), resizing) for each in x])
        return reshape(np.moveaxis(resized, 3, 1) if frame.channels_first else resized)

    return resize


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def are_codes(dtype: np.dtype[Any], port: Port, options: SampleOptions) -> bool:
    """Whether values of this type go to the input as they are."""
    wanted = port.type.dtype
    return (
        not wanted.is_float and dtype.name == wanted.numpy.name and not _normalizes(port, options)
    )


def _normalizes(port: Port, options: SampleOptions) -> bool:
    """--mean and --std pass over token numbers and masks beside a picture."""
    is_real = port.type.dtype.is_float or port.type.quantization is not None
    return options.normalizes and (is_real or port.frame is not None)


def fit_values(
    rows: Array, port: Port, options: SampleOptions, name: Callable[[int], str]
) -> Array:
    """Rows in the input's own type. `name` says what to call a row in a message."""
    dtype, quantization = port.type.dtype, port.type.quantization
    axis = 1 if port.frame and port.frame.channels_first else -1
    if options.bgr and port.frame and port.frame.channels == 3:
        rows = np.flip(rows, axis)
    if are_codes(rows.dtype, port, options):
        return rows.astype(dtype.numpy, copy=False)
    is_plain_integer = not dtype.is_float and quantization is None
    with np.errstate(over="ignore", invalid="ignore"):
        real = rows if is_plain_integer else rows.astype(np.float32, copy=False)
        if _normalizes(port, options):
            mean = _per_channel("--mean", options.mean, 0, real, axis, port)
            real = (real - mean) / _per_channel("--std", options.std, 1, real, axis, port)
        _refuse(~np.isfinite(real), rows, name, "Remove or repair the sample")
        if quantization:
            return quantization.quantize(real, dtype)
        converted = real.astype(dtype.numpy, copy=False)
    if is_plain_integer:
        kind = "true or false" if dtype is DType.BOOL else f"whole numbers within {dtype}"
        _refuse(converted != real, real, name, f"The input {port.name} takes {kind}")
    return converted


def _per_channel(
    option: str,
    given: float | Sequence[float] | None,
    default: float,
    x: Array,
    axis: int,
    port: Port,
) -> Array:
    values = np.asarray(default if given is None else given, np.float32).ravel()
    channels = x.shape[axis] if x.ndim > 1 else 1
    if len(values) not in (1, channels):
        raise UsageError(
            f"{option} has {len(values)} values, but {port} has {channels} channel(s). "
            "Give one value, or one per channel."
        )
    return values.reshape(-1, *[1] * (x.ndim - 2 if axis == 1 else 0))


def _refuse(bad: Array, values: Array, name: Callable[[int], str], advice: str) -> None:
    if bad.any():
        row, *place = map(int, np.unravel_index(bad.argmax(), bad.shape))
        value = float(values[(row, *place)])
        spelled = "NaN" if math.isnan(value) else "infinity" if math.isinf(value) else f"{value:g}"
        raise SamplesError(f"{name(row)} holds {spelled} at {place}. {advice}.")
