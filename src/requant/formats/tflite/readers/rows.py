"""The builtins that a row of the table describes."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from requant.formats.folding import from_front
from requant.formats.tflite.builtins import BUILTINS, Builtin
from requant.formats.tflite.readers.layer import READERS, Layer, Reader, Results
from requant.formats.tflite.schema import DTYPES, only_if, require, tfl
from requant.ir import DType, TensorType


def _from_row(row: Builtin, layer: Layer) -> Results:
    attributes = dict(row.preset)
    if row.options:
        options = layer.options(row.options)
        only_if("activation" in row.fields or not getattr(options, "fusedActivationFunction", 0))
        for name, field in row.fields.items():
            attributes[name] = _from_field(name, getattr(options, field), layer)
    if row.operand:
        attributes[row.operand] = _from_operand(row.operand, layer)
    op = row.op(**attributes)
    inputs = [layer.operand(0), *layer.operands_from(2 if row.operand else 1)]
    require(_accepts(op.shape, inputs), f"it cannot take {len(layer.operands)} operands")
    return layer.finish(op, *inputs)


def _from_field(attribute: str, stored: Any, layer: Layer) -> object:
    match attribute:
        case "activation":
            return layer.activation(stored)
        case "axis":
            return from_front(stored, layer.operand(0).rank)
        case "batch_dims":
            return from_front(stored, layer.operand(1).rank) if stored < 0 else stored
        case "index_type":
            only_if(DTYPES.get(stored) in (DType.INT32, DType.INT64))
            return DTYPES[stored]
        case "repeat_edge":
            return stored == tfl.MirrorPadMode.SYMMETRIC
    return stored


def _from_operand(attribute: str, layer: Layer) -> object:
    rank = layer.operand(0).rank
    match attribute:
        case "amounts":
            return layer.pairs(1)
        case "axis":
            return from_front(layer.integer(1), rank)
        case "axes":
            return tuple(sorted({from_front(axis, rank) for axis in layer.integers(1) if rank}))
        case "order":
            return tuple(from_front(axis, rank) for axis in layer.integers(1))
        case "size":
            require(len(layer.integers(1)) == 2, "its size must be a height and a width")
    return layer.integers(1)


def _accepts(function: Callable[..., object], arguments: Sequence[object]) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


READERS.update({row.name: partial(_from_row, row) for row in BUILTINS})


def _add_or_sub(row_reader: Reader, table: str, layer: Layer) -> Results:
    """With `pot_scale_int16` and powers of two, the kernel only shifts, and rounds differently."""
    types = [layer.operand(0).type, layer.operand(1).type, *layer.types]
    only_if(not (layer.options(table).potScaleInt16 and all(map(_is_fixed_point_16, types))))
    return row_reader(layer)


def _is_fixed_point_16(type: TensorType) -> bool:
    scale = type.quantization.scales[0] if type.quantization else 0
    return (
        type.dtype is DType.INT16 and scale > 0 and abs(math.remainder(math.log2(scale), 1)) < 1e-3
    )


READERS["ADD"] = partial(_add_or_sub, READERS["ADD"], "Add")
READERS["SUB"] = partial(_add_or_sub, READERS["SUB"], "Sub")
