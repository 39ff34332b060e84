"""LiteRT's generated schema, and our names for its enumerations."""

from typing import Any

from ai_edge_litert import schema_py_generated as tfl

from requant.formats.importer import require
from requant.ir import DType

__all__ = ["tfl"]

Table = Any
"""An object of the schema's untyped object API, such as a TensorT."""

ABSENT = -1
"""The tensor index of an optional operand that is left out."""


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


BUILTIN_NAMES = _names(tfl.BuiltinOperator)
TYPE_NAMES = _names(tfl.TensorType)
DTYPES = {code: DType[name] for code, name in TYPE_NAMES.items() if name in DType.__members__}
TYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


def listed(vector: Any) -> list[Any]:
    """A vector of the schema as a list of plain values. One that is missing is empty."""
    if vector is None:
        return []
    return vector if isinstance(vector, list) else list(vector.tolist())


def entry(vector: Any, index: int, kind: str) -> Table:
    """The element that an index in the file refers to."""
    require(0 <= index < len(vector or ()), f"it refers to {kind} {index}, which it lacks")
    return vector[index]


def text(string: bytes | None) -> str:
    return (string or b"").decode(errors="replace")


def builtin_code(code: Table) -> int:
    """Old files set only the one-byte field, and new ones saturate it."""
    return int(max(code.builtinCode, code.deprecatedBuiltinCode))


def operator_name(code: Table) -> str | None:
    """A builtin's name in the schema, or a custom operator's own. None if the code is unknown."""
    name = BUILTIN_NAMES.get(builtin_code(code))
    return (text(code.customCode) or name) if name == "CUSTOM" else name
