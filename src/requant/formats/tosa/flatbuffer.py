"""A program as a TOSA flatbuffer, through Arm's serializer."""

from enum import Enum
from typing import Any

import numpy as np

from requant.formats.tosa.locations import format_location
from requant.formats.tosa.program import Element, NanMode, Operator, Program, Tensor
from requant.formats.tosa.schema import ATTRIBUTES, VERSION
from requant.support import extras


def to_flatbuffer(program: Program) -> bytes:
    extras.require("tosa_tools", extra="tosa", purpose="Writing a .tosa file")
    from tosa_tools import tosa_serializer as ts

    major, minor, patch = VERSION
    serializer = ts.TosaSerializer(
        targetMajor=major, targetMinor=minor, targetPatch=patch, targetDraft=False
    )
    block = serializer.currRegion.currBasicBlock
    for tensor in program.inputs:
        _declare(ts, block, tensor)
        block.addInput(tensor.name)
    for operator in program.steps():
        _declare(ts, block, operator.output)
        block.addOperator(
            getattr(ts.Op, operator.kind),
            [tensor.name for tensor in operator.inputs],
            [operator.output.name],
            _attributes(ts, operator),
            ts.TosaOpLocation(format_location(operator) if operator.inputs else ""),
        )
    for tensor in program.outputs:
        block.addOutput(tensor.name)
    return bytes(serializer.serialize())


def _declare(ts: Any, block: Any, tensor: Tensor) -> None:
    data = None if tensor.data is None else np.ascontiguousarray(tensor.data)
    if tensor.element is Element.SHAPE:
        block.addShape(tensor.name, tensor.shape[0], data)
    else:
        block.addTensor(tensor.name, tensor.shape, getattr(ts.DType, tensor.element.name), data)


def _attributes(ts: Any, operator: Operator) -> Any:
    enums: dict[type, Any] = {Element: ts.DType, NanMode: ts.NanPropagationMode}

    def convert(value: object) -> object:
        if isinstance(value, Enum):
            theirs = enums.get(type(value)) or getattr(ts, type(value).__name__)
            return getattr(theirs, value.name)
        return list(value) if isinstance(value, tuple | bytes) else value

    values = (operator.attributes[name] for name in ATTRIBUTES.get(operator.kind, ()))
    attributes = ts.TosaSerializerAttribute()
    attributes.setAttribute(getattr(ts.Op, operator.kind), *map(convert, values))
    return attributes
