"""Bringing an array to the shape of an input."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from requant.data.pictures import Frame
from requant.data.pieces import Piece
from requant.ir import Array, Shape, TensorType
from requant.options import Resizing, SampleOptions
from requant.support.diagnostics import note
from requant.support.errors import SamplesError

Arrangement = Callable[[Array], Array]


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

    @property
    def channel_axis(self) -> int:
        """Counted from the end, so that it holds for any number of leading axes."""
        return -3 if self.frame and self.frame.channels_first else -1

    def __str__(self) -> str:
        return f"the input {self.name} of shape {list(self.type.shape)}"


@dataclass(frozen=True, slots=True)
class Fitted:
    """A piece, seen as `count` samples of `shape`."""

    piece: Piece
    count: int
    shape: Shape
    arrange: Arrangement

    def rows(self, start: int, stop: int) -> Array:
        """Some of the samples, in the port's shape."""
        return self.arrange(self.piece.load().reshape(self.count, *self.shape)[start:stop])


def choose_port(name: str, type: TensorType, first: Shape) -> Port:
    """Whether the input's first axis counts samples is told by how the samples come."""
    comes_whole = _squeezed(first[1:]) == _squeezed(type.shape)
    is_whole = type.shape[:1] != (1,) and (comes_whole or len(type.shape) < 2)
    return Port(name, type, type.shape if is_whole else type.shape[1:])


def fit_shape(piece: Piece, port: Port, options: SampleOptions) -> Fitted:
    # The first axis counts samples, unless the piece is a single one.
    for count, shape in ((math.prod(piece.shape[:1]), piece.shape[1:]), (1, piece.shape)):
        if arrange := _arrangement(shape, port, options):
            return Fitted(piece, count, shape, arrange)
    could_resize = port.frame and len(piece.shape) == 4 and piece.shape[3] == port.frame.channels
    advice = "Pass --resize to scale the pictures" if could_resize else "Save them in that shape"
    raise SamplesError(
        f"{piece.origin}: the shape {list(piece.shape)} does not fit {port}. "
        f"It takes samples as [{', '.join(['N', *map(str, port.row)])}]. {advice}."
    )


def _arrangement(shape: Shape, port: Port, options: SampleOptions) -> Arrangement | None:
    """What turns samples of `shape` into the port's rows, if anything plainly does."""
    if _squeezed(shape) == _squeezed(port.row):
        return lambda x: x.reshape(len(x), *port.row)
    bare = shape[1:] if len(shape) == 4 and shape[0] == 1 else shape
    if len(bare) != 3 or len(port.row) != 3:
        return None
    return _transposition(bare, port) or _resizing(bare, port, options.resize)


def _transposition(shape: Shape, port: Port) -> Arrangement | None:
    orders = {"first": (1, 2, 0), "last": (2, 0, 1)}
    if port.frame and not port.frame.channels_first and port.row[0] > port.frame.channels:
        del orders["last"]  # the input plainly has them last, so this would move a side
    for came, order in orders.items():
        if tuple(shape[axis] for axis in order) == port.row:
            note(f"Samples have their channels {came}, and were transposed for {port}.")
            axes = (0, *(axis + 1 for axis in order))
            return lambda x: x.reshape(len(x), *shape).transpose(axes)
    return None


def _resizing(shape: Shape, port: Port, resizing: Resizing | None) -> Arrangement | None:
    frame = port.frame
    if not (frame and resizing and shape[2] == frame.channels and min(shape)):
        return None

    def resize(x: Array) -> Array:
        resized = np.stack([frame.resize(each.reshape(shape), resizing) for each in x])
        arranged = np.moveaxis(resized, 3, 1) if frame.channels_first else resized
        return arranged.reshape(len(x), *port.row)

    return resize


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)
