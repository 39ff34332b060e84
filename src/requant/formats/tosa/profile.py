"""What TOSA 1.0's integer profile and its extensions allow, and the sizes of level 8K."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from requant.formats.tosa.program import Element, Operator, RoundingMode, Tensor
from requant.ir import DType
from requant.numerics.windows import Window

MAX_RANK = 6
MAX_KERNEL = MAX_STRIDE = 8192
MAX_TENSOR_BYTES = 2**31 - 1
MAX_TENSOR_LIST = 64
MIN_SHIFT, MAX_SHIFT = 2, 62

BOOL, I4, I8, I16, I32, I48, SHAPE = Element
_CODES = (I8, I16, I32)
_ANY = (BOOL, *_CODES)


class TypeRow(NamedTuple):
    signatures: Sequence[tuple[Element, ...]]
    """The types that its operands and then its result may have."""
    computed: int | None = None
    """How many operands may be computed, if not all. The rest are constants."""


def _forms(kinds: str, form: TypeRow) -> dict[str, TypeRow]:
    return dict.fromkeys(kinds.split(), form)


_CONVOLUTIONS = [(x, w, s, x, w, s) for x, w, s in [(I8, I8, I32), (I8, I4, I32), (I16, I8, I48)]]
_RESCALES = [(x, m, I8, x, y, y) for x, m, y in product((*_CODES, I48), (I16, I32), _CODES)]
_RESIZES = [(x, SHAPE, SHAPE, SHAPE, y) for x, y in [(I8, I8), (I8, I32), (I16, I16), (I16, I48)]]

FORMS = {
    **_forms("CONV2D DEPTHWISE_CONV2D TRANSPOSE_CONV2D", TypeRow(_CONVOLUTIONS, 3)),
    **_forms("CLAMP MAX_POOL2D", TypeRow([(I8, I8), (I16, I16)])),
    **_forms("ADD SUB INTDIV MAXIMUM MINIMUM", TypeRow([(I32, I32, I32)])),
    **_forms("EQUAL GREATER GREATER_EQUAL", TypeRow([(I32, I32, BOOL)])),
    **_forms("BITWISE_AND BITWISE_OR BITWISE_XOR", TypeRow([(t, t, t) for t in _CODES])),
    **_forms("LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT", TypeRow([(t, t, t) for t in _CODES])),
    **_forms("LOGICAL_AND LOGICAL_OR LOGICAL_XOR", TypeRow([(BOOL, BOOL, BOOL)])),
    **_forms("LOGICAL_NOT REDUCE_ALL REDUCE_ANY", TypeRow([(BOOL, BOOL)])),
    **_forms("ABS CLZ REDUCE_SUM", TypeRow([(I32, I32)])),
    **_forms("BITWISE_NOT REDUCE_MAX REDUCE_MIN", TypeRow([(t, t) for t in _CODES])),
    **_forms("CONCAT REVERSE TRANSPOSE", TypeRow([(t, t) for t in _ANY])),
    **_forms("RESHAPE TILE", TypeRow([(t, SHAPE, t) for t in _ANY], 1)),
    "ARGMAX": TypeRow([(I8, I32), (I16, I32)]),
    "ARITHMETIC_RIGHT_SHIFT": TypeRow([(t, t, t) for t in _CODES]),
    "AVG_POOL2D": TypeRow([(t, t, t, t) for t in (I8, I16)], 1),
    "CAST": TypeRow([(x, y) for x, y in product(_ANY, _ANY) if x is not y]),
    "GATHER": TypeRow([(t, I32, t) for t in _CODES]),
    "IDENTITY": TypeRow([(t, t) for t in (*_ANY, I4, I48)]),
    "MATMUL": TypeRow([(I8, I8, I8, I8, I32), (I16, I16, I16, I16, I48)], 2),
    "MUL": TypeRow([(t, t, I8, I32) for t in _CODES], 2),
    "NEGATE": TypeRow([(t, t, t, t) for t in _CODES], 1),
    "PAD": TypeRow([(t, SHAPE, t, t) for t in _ANY], 1),
    "RESCALE": TypeRow(_RESCALES, 1),
    "RESIZE": TypeRow(_RESIZES, 1),
    "SELECT": TypeRow([(BOOL, t, t, t) for t in _ANY]),
    "SLICE": TypeRow([(t, SHAPE, SHAPE, t) for t in _ANY], 1),
    "TABLE": TypeRow([(I8, I8, I8), (I16, I16, I32)], 1),
}


def averages_exactly(window: Window, dtype: DType) -> bool:
    """Whether AVG_POOL2D, which multiplies by a 31-bit reciprocal, rounds as a division does.

    It errs by at most 2**-30 of the mean, and a mean that is no tie is 1 / (2 count) from one.
    """
    return window.kernel[0] * window.kernel[1] << dtype.bits <= 2**30


def profile_breach(operator: Operator) -> str | None:
    """Why an operator is not valid integer TOSA that primitives can express, if it is not."""
    form = FORMS.get(operator.kind)
    if form is None:
        return "no primitive computes it"
    elements = [tensor.element for tensor in operator.inputs]
    if operator.kind == "CONCAT":
        elements = list(dict.fromkeys(elements))
    if (*elements, operator.output.element) not in form.signatures:
        operands = ", ".join(map(str, elements))
        return f"TOSA has no {operator.kind} from {operands} to {operator.output.element}"
    for tensor in operator.inputs[form.computed or len(operator.inputs) :]:
        if tensor.data is None:
            return f"its operand {tensor.name} must be a constant"
    check = _VALUE_CHECKS.get(operator.kind)
    return next(check(operator), None) if check else None


def level_breach(operator: Operator) -> str | None:
    """Which size of an operator is beyond level 8K, if any is."""
    for tensor in (*operator.inputs, operator.output):
        if tensor.element is not SHAPE and 0 in tensor.shape:
            return f"{tensor.name} is empty, and TOSA has no empty tensors"
    for what, size, limit in _sizes(operator):
        if size > limit:
            return f"its {what} of {size:,} is over level 8K's limit of {limit:,}"
    return None


def _sizes(operator: Operator) -> Iterator[tuple[str, int, int]]:
    attributes = operator.attributes
    yield "number of operands", len(operator.inputs), MAX_TENSOR_LIST
    for tensor in (*operator.inputs, operator.output):
        yield "rank", len(tensor.shape), MAX_RANK
        nbytes = int(np.prod(tensor.shape)) * tensor.element.bits // 8
        yield "tensor size in bytes", nbytes, MAX_TENSOR_BYTES
    if "stride" in attributes:
        first = 0 if operator.kind == "DEPTHWISE_CONV2D" else 1
        kernel = attributes.get("kernel") or operator.inputs[1].shape[first : first + 2]
        yield "kernel size", np.multiply(kernel, attributes.get("dilation", 1)).max(), MAX_KERNEL
        yield "stride", max(attributes["stride"]), MAX_STRIDE
        yield "padding", max(attributes.get("pad") or attributes["out_pad"]), MAX_KERNEL


def _zero_points(operator: Operator) -> Iterator[str]:
    for zero in operator.inputs[-2:]:
        yield from _zero_point(zero, unsigned=False)


def _zero_point(zero: Tensor, *, unsigned: bool) -> Iterator[str]:
    allowed = (0, -(2**15)) if unsigned else (0,)
    if zero.array.size != 1:
        yield "a zero point must be a single value"
    elif zero.element is not I8 and zero.array.item() not in allowed:
        yield f"its {zero.element} zero point is {zero.array.item()}, and only int8 has one"


def _rescale(operator: Operator) -> Iterator[str]:
    x, multipliers, shifts, x_zero, zero = operator.inputs
    attributes = operator.attributes
    unsigned = attributes["input_unsigned"], attributes["output_unsigned"]
    yield from _zero_point(x_zero, unsigned=unsigned[0])
    yield from _zero_point(zero, unsigned=unsigned[1])
    if all(unsigned) or (any(unsigned) and max(x.element, zero.element) > I16):
        yield "an unsigned side needs a signed one, and both of at most 16 bits"
    if attributes["scale32"] != (multipliers.element is I32):
        yield "scale32 contradicts the type of its multipliers"
    if attributes["scale32"] and x.element is I48:
        yield "a 48-bit accumulator takes only 16-bit multipliers"
    if attributes["rounding_mode"] is RoundingMode.DOUBLE_ROUND and not attributes["scale32"]:
        yield "double rounding needs 32-bit multipliers"
    if attributes["rounding_mode"] is RoundingMode.INEXACT_ROUND:
        yield "INEXACT_ROUND leaves the result to the implementation"
    if multipliers.array.min(initial=0) < 0:
        yield "it has a negative multiplier"
    for shift in np.unique(shifts.array):
        if not MIN_SHIFT <= shift <= MAX_SHIFT:
            yield f"its scales need a shift of {shift}, outside TOSA's {MIN_SHIFT}..{MAX_SHIFT}"


def _table(operator: Operator) -> Iterator[str]:
    table = operator.inputs[1]
    if table.shape != ((256,) if table.element is I8 else (513,)):
        yield "its table needs 256 int8 entries, or 513 int16 ones"


def _multiply(operator: Operator) -> Iterator[str]:
    x, _, shift = operator.inputs
    most = 63 if x.element is I32 else 0
    if shift.array.size != 1 or not 0 <= shift.array.item() <= most:
        yield f"its shift must be one value in 0..{most}"


_VALUE_CHECKS: dict[str, Callable[[Operator], Iterator[str]]] = {
    "AVG_POOL2D": _zero_points,
    "CONV2D": _zero_points,
    "DEPTHWISE_CONV2D": _zero_points,
    "MATMUL": _zero_points,
    "MUL": _multiply,
    "NEGATE": _zero_points,
    "RESCALE": _rescale,
    "TABLE": _table,
    "TRANSPOSE_CONV2D": _zero_points,
}
