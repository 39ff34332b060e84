"""Where the common lowerings are entered, and how a lowering refuses a node."""

from collections.abc import Callable, Sequence
from typing import NoReturn

from requant.ir import DType, Node, Registry, Value
from requant.lowering.term import Term

Lowering = Callable[..., Term | Sequence[Term]]
"""It takes the node, the arithmetic, and a term for each operand."""

on_anything: Registry[Lowering] = Registry()
on_codes: Registry[Lowering] = Registry(on_anything)
"""For nodes whose first operand is quantized to 8 or 16 bits."""
on_integers: Registry[Lowering] = Registry(on_anything)
"""For nodes on plain integers and truth values."""

EIGHT_BITS = (DType.INT8, DType.UINT8)
CODE_TYPES = (*EIGHT_BITS, DType.INT16)


class NoMeaningError(Exception):
    """No runtime defines what this node computes. The driver adds the layer's name."""


def has_codes(value: Value) -> bool:
    return value.is_quantized and value.dtype in CODE_TYPES


def refuse(node: Node, *_: object) -> NoReturn:
    """The lowering of an operator that has no integer kernel."""
    kind = "quantized" if has_codes(node.input) else "plain"
    raise NoMeaningError(f"no runtime has a kernel for {kind} {node.input.dtype}")


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NoMeaningError(reason)


def require_one_scale(*values: Value) -> None:
    for value in values:
        require(value.is_quantized, f"{value.name} has no scale")
        require(value.has_one_scale, f"{value.name} has a scale per channel")


def require_one_type(*operands: Term | Value, among: Sequence[DType] = tuple(DType)) -> None:
    found = list(dict.fromkeys(each.dtype for each in operands))
    named = " with ".join(map(str, found))
    require(len(found) == 1 and found[0] in among, f"no runtime has a kernel for {named}")


def require_codes(*values: Value, types: Sequence[DType] = CODE_TYPES) -> None:
    """The usual demand: one of `types` throughout, and one scale each."""
    require_one_type(*values, among=types)
    require_one_scale(*values)
    for value in values:
        symmetric = value.dtype is not DType.INT16 or value.zero_point == 0
        require(symmetric, f"{value.name} is int16, so its zero point must be 0")


def require_fixed_output(output: Value, steps: int, zero_point: int) -> None:
    """A kernel that always writes in 1/`steps` checks that its output says so, unless uint8."""
    require_one_scale(output)
    fits = abs(output.scale * steps - 1) <= 1e-3 and output.zero_point == zero_point
    needed = f"scale 1/{steps} and zero point {zero_point}"
    require(fits or output.dtype is DType.UINT8, f"its output must have {needed}")


def require_same_scale(output: Value, *operands: Value) -> None:
    for operand in operands:
        scales = {each.type.quantization for each in (operand, output) if each.is_quantized}
        require(len(scales) <= 1, f"{operand.name} must have the output's scale and zero point")
