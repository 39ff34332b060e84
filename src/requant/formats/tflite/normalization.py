"""The scale of an input's pixels, as the TFLite Support library's metadata states it."""

import struct
from collections.abc import Iterator, Mapping

import numpy as np
from flatbuffers.number_types import Float32Flags, Uint8Flags
from flatbuffers.table import Table

from requant.formats.tflite.container import PORT_DESCRIPTIONS

# The positions of fields in the tables of metadata_schema.fbs, which LiteRT does not ship.
_SUBGRAPHS, _INPUTS, _PROCESS_UNITS = 3, 2, 4
_OPTIONS_TYPE, _OPTIONS, _MEAN, _STD = 0, 1, 0, 1
_NORMALIZATION = 1

Normalization = tuple[tuple[float, ...], tuple[float, ...]]


def stated_normalization(metadata: Mapping[str, bytes]) -> Normalization | None:
    """The mean and deviation of the first input. Metadata that is damaged states nothing."""
    data = metadata.get(PORT_DESCRIPTIONS, b"")
    try:
        root = Table(data, struct.unpack_from("<I", data)[0])
        first_input = next(_tables(next(_tables(root, _SUBGRAPHS)), _INPUTS))
        unit = next(filter(_is_normalization, _tables(first_input, _PROCESS_UNITS)))
        options = Table(data, unit.Indirect(unit.Pos + _offset(unit, _OPTIONS)))
        mean, std = _floats(options, _MEAN), _floats(options, _STD)
    except (StopIteration, struct.error, TypeError, ValueError):
        return None
    is_sound = mean and std and all(std) and np.isfinite([*mean, *std]).all()
    return (mean, std) if is_sound else None


def _offset(table: Table, field: int) -> int:
    """0 if the field is absent."""
    return int(table.Offset(4 + 2 * field))


def _tables(table: Table, field: int) -> Iterator[Table]:
    offset = _offset(table, field)
    for index in range(offset and table.VectorLen(offset)):
        yield Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * index))


def _is_normalization(unit: Table) -> bool:
    offset = _offset(unit, _OPTIONS_TYPE)
    return bool(offset and unit.Get(Uint8Flags, unit.Pos + offset) == _NORMALIZATION)


def _floats(table: Table, field: int) -> tuple[float, ...]:
    offset = _offset(table, field)
    return tuple(table.GetVectorAsNumpy(Float32Flags, offset).tolist()) if offset else ()
