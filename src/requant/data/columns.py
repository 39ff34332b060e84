"""All the samples for one input, read a few runs of the model at a time."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from requant.data.pieces import Part, Piece, Table
from requant.data.shapes import Fitted, Port, choose_port, fit_shape
from requant.data.tables import read_table
from requant.data.values import are_codes, fit_values
from requant.ir import Array, Quantization, TensorType
from requant.options import SampleOptions
from requant.support.errors import SamplesError


@dataclass(frozen=True)
class Column:
    port: Port
    options: SampleOptions
    parts: Sequence[Fitted]
    starts: Sequence[int]
    """The number of each part's first sample, and last of all the number of samples."""
    labels: Array | None = None
    grid: Quantization | None = None
    """What turns the stored values into real ones, if they are another model's codes."""

    @staticmethod
    def of(name: str, type: TensorType, parts: Sequence[Part], options: SampleOptions) -> "Column":
        first = parts[0]
        port = choose_port(name, type, first.shape if isinstance(first, Piece) else ())
        fitted, labels = [], None
        for part in parts:
            if isinstance(part, Table):
                piece, labels = _read_table(part.path, port)
            else:
                piece = part if isinstance(part, Piece) else _read_picture(part, port, options)
            fitted.append(fit_shape(piece, port, options))
        starts = [0, *accumulate(each.count for each in fitted)]
        return Column(port, options, fitted, starts, labels)

    @property
    def rows(self) -> int:
        return self.starts[-1]

    @property
    def runs(self) -> int:
        return -(-self.rows // max(self.port.rows_per_run, 1))

    @property
    def stored_type(self) -> np.dtype[Any]:
        return self.parts[0].piece.dtype

    @property
    def holds_codes(self) -> bool:
        return are_codes(self.stored_type, self.port, self.options)

    def read(self, start: int, stop: int) -> Array:
        """The input for these runs of the model. A last run that is short repeats its last row."""
        per_run = self.port.rows_per_run
        rows = list(self._rows(start * per_run, min(stop * per_run, self.rows)))
        if missing := (stop - start) * per_run - sum(map(len, rows)):
            rows.append(np.repeat(rows[-1][-1:], missing, axis=0))
        # Always a copy: a view would keep its file's mapped pages in memory.
        joined = np.empty((sum(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
        return np.concatenate(rows, out=joined).reshape(stop - start, *self.port.type.shape)

    def _rows(self, start: int, stop: int) -> Iterator[Array]:
        while start < stop:
            index = bisect_right(self.starts, start) - 1
            part, offset = self.parts[index], self.starts[index]
            end = min(stop, self.starts[index + 1])
            rows = part.rows(start - offset, end - offset)
            if self.grid:
                rows = self.grid.dequantize(rows)
            name = partial(_name_sample, part.piece.origin, start)
            yield fit_values(rows, self.port, self.options, name)
            start = end


def _read_table(path: Path, port: Port) -> tuple[Piece, Array | None]:
    values, labels = read_table(path, port.type.size // port.rows_per_run)
    return Piece.of(str(path), values.reshape(len(values), *port.row)), labels


def _read_picture(path: Path, port: Port, options: SampleOptions) -> Piece:
    if port.frame is None:
        raise SamplesError(f"{path}: {port} is no picture. Give it samples as .npy or .npz.")
    return port.frame.piece(path, options.resize)


def _name_sample(origin: str, first: int, row: int) -> str:
    sample = f"sample {first + row}"
    return sample if origin == sample else f"{origin}: {sample}"
