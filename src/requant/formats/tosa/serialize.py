"""A program as a TOSA flatbuffer, through Arm's serializer, or as MLIR text."""

import re
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any

import numpy as np

from requant.formats.tosa.program import (
    ATTRIBUTES,
    VERSION,
    Element,
    NanMode,
    Operator,
    Program,
    RoundingMode,
    Tensor,
    format_location,
)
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


_MOST_VALUES_LISTED = 16
_HEXADECIMAL = (Element.INT8, Element.INT16, Element.INT32)
_SCALARS = {Element.BOOL: "i1", Element.SHAPE: "index"}


def to_mlir(program: Program) -> bytes:
    names = {tensor: f"%arg{i}" for i, tensor in enumerate(program.inputs)}
    arguments = ", ".join(f"{names[tensor]}: {_port(tensor)}" for tensor in program.inputs)
    results = ", ".join(map(_port, program.outputs))
    lines = [
        f"module attributes {{tosa.target_env = {_environment(program)}}} {{",
        f"  func.func @main({arguments}) -> ({results}) {{",
    ]
    for number, operator in enumerate(program.steps()):
        names[operator.output] = f"%{number}"
        lines.append(f"    %{number} = {_operator(operator, names)}")
    returned = ", ".join(names[tensor] for tensor in program.outputs)
    lines += [f"    return {returned} : {_types(program.outputs)}", "  }", "}", ""]
    return "\n".join(lines).encode()


def _environment(program: Program) -> str:
    major, minor, _ = VERSION
    return (
        f'#tosa.target_env<specification_version = "{major}.{minor}", level = "8k", '
        f"profiles = [pro_int], extensions = [{', '.join(program.extensions)}]>"
    )


def _quote(text: str) -> str:
    """Whatever is not plain ASCII is escaped, so that no name can become syntax."""
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%02X" % found[0][0], text.encode())
    return f'"{escaped.decode()}"'


def _port(tensor: Tensor) -> str:
    """The scale stands beside the type, since TOSA 1.0 knows only plain integers."""
    attributes = [f"tosa.tensor_name = {_quote(tensor.name)}"]
    if grid := tensor.quantization:
        attributes += [
            f"requant.scale = {grid.scale:.8e} : f32",
            f"requant.zero_point = {grid.zero_point} : i32",
        ]
    return f"{_type(tensor)} {{{', '.join(attributes)}}}"


def _operator(operator: Operator, names: Mapping[Tensor, str]) -> str:
    attributes = [
        f"{name} = {_attribute(name, value, operator)}"
        for name, value in sorted(operator.attributes.items())
    ]
    if operator.output.data is not None:
        attributes.append(f"values = {_dense(operator.output)}")
    operands = ", ".join(names[tensor] for tensor in operator.inputs)
    properties = f" <{{{', '.join(attributes)}}}>" if attributes else ""
    signature = f"({_types(operator.inputs)}) -> {_type(operator.output)}"
    location = f"loc({_quote(operator.layer)})"
    return f'"tosa.{operator.kind.lower()}"({operands}){properties} : {signature} {location}'


def _attribute(name: str, value: object, operator: Operator) -> str:
    match value:
        case Element():
            return _scalar(value)
        case RoundingMode() | NanMode():
            return f"#tosa.{name}<{value.name}>"
        case bool():
            return str(value).lower()
        case bytes():
            number = int.from_bytes(value, "little", signed=True)
            return f"{number} : {_scalar(operator.output.element)}"
        case tuple():
            return f"array<{'i32' if name == 'perms' else 'i64'}: {', '.join(map(str, value))}>"
    return f"{value} : i32"


def _dense(tensor: Tensor) -> str:
    data = tensor.array
    if data.size > _MOST_VALUES_LISTED and tensor.element in _HEXADECIMAL:
        values = f'"0x{data.astype(data.dtype.newbyteorder("<")).tobytes().hex().upper()}"'
    else:
        values = str(data.tolist()).lower() if data.size else ""
    return f"dense<{values}> : {_tensor_type(tensor)}"


def _types(tensors: Iterable[Tensor]) -> str:
    return ", ".join(map(_type, tensors))


def _type(tensor: Tensor) -> str:
    is_shape = tensor.element is Element.SHAPE
    return f"!tosa.shape<{tensor.shape[0]}>" if is_shape else _tensor_type(tensor)


def _tensor_type(tensor: Tensor) -> str:
    return f"tensor<{''.join(f'{n}x' for n in tensor.shape)}{_scalar(tensor.element)}>"


def _scalar(element: Element) -> str:
    return _SCALARS.get(element) or element.name.replace("INT", "i")
