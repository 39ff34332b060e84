"""A program as MLIR text. Operators are in generic form, which changes least between releases."""

import re
from collections.abc import Iterable, Mapping

from requant.formats.tosa.program import Element, NanMode, Operator, Program, RoundingMode, Tensor
from requant.formats.tosa.schema import VERSION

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
    return f"{_type(tensor)} {{tosa.tensor_name = {_quote(tensor.name)}}}"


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
