"""A TOSA flatbuffer to a program.

Arm's library can read one too, but it prints to standard output and trusts the file. The few
tables are read here instead, with every offset checked.
"""

import math
import struct
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from requant.formats.importer import MalformedError, unreadable
from requant.formats.nibbles import unpack_int4
from requant.formats.tosa.program import (
    ATTRIBUTES,
    IDENTIFIER,
    KINDS,
    VERSION,
    Element,
    NanMode,
    Operator,
    Program,
    Tensor,
    parse_location,
)
from requant.ir import Array, Shape
from requant.support.errors import ModelError, Refusal
from requant.support.limits import MAX_NODES, MAX_RANK

_HINT = "requant reads integer TOSA without control flow. Use the reference model for the rest."

_CONSTANTS = ("CONST", "CONST_SHAPE")
_READS_PER_BYTE = 4
"""Offsets may point at the same bytes again and again. Honest files do so only for names."""


class _Buffer:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self._allowance = _READS_PER_BYTE * len(data) + 2**20

    def take(self, start: int, length: int) -> bytes:
        self._allowance -= length
        if not 0 <= start <= len(self.data) - length or self._allowance < 0:
            raise MalformedError("an offset points outside the file or repeats without end")
        return self.data[start : start + length]

    def number(self, code: str, at: int) -> int:
        if not 0 <= at <= len(self.data) - struct.calcsize(code):
            raise MalformedError("an offset points outside the file")
        return int(struct.unpack_from(f"<{code}", self.data, at)[0])

    def follow(self, at: int) -> int:
        return at + self.number("I", at)

    def vector(self, at: int, width: int = 1) -> bytes:
        return self.take(at + 4, self.number("I", at) * width)


@dataclass(frozen=True)
class _Table:
    """A flatbuffer table. Fields go by their position in the schema."""

    buffer: _Buffer
    start: int

    def _field(self, slot: int) -> int | None:
        layout = self.start - self.buffer.number("i", self.start)
        entry = 4 + 2 * slot
        present = entry < self.buffer.number("H", layout)
        offset = self.buffer.number("H", layout + entry) if present else 0
        return self.start + offset if offset else None

    def number(self, slot: int, code: str = "i", default: int = 0) -> int:
        at = self._field(slot)
        return default if at is None else self.buffer.number(code, at)

    def vector(self, slot: int, width: int = 1) -> bytes:
        at = self._field(slot)
        return b"" if at is None else self.buffer.vector(self.buffer.follow(at), width)

    def integers(self, slot: int) -> tuple[int, ...]:
        return tuple(np.frombuffer(self.vector(slot, 4), "<i4").tolist())

    def text(self, slot: int) -> str:
        return self.vector(slot).decode(errors="replace")

    def table(self, slot: int) -> "_Table | None":
        at = self._field(slot)
        return None if at is None else _Table(self.buffer, self.buffer.follow(at))

    def tables(self, slot: int) -> list["_Table"]:
        at, count = self._field(slot), len(self.vector(slot, 4)) // 4
        if count > 8 * MAX_NODES:
            raise MalformedError(f"it lists {count:,} items, which is over the limit")
        first = 0 if at is None else self.buffer.follow(at) + 4
        return [_Table(self.buffer, self.buffer.follow(first + 4 * i)) for i in range(count)]

    def texts(self, slot: int) -> list[str]:
        strings = (self.buffer.vector(each.start) for each in self.tables(slot))
        return [each.decode(errors="replace") for each in strings]


@dataclass(frozen=True)
class _Unlinked:
    """An operator whose tensors are still names."""

    kind: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    table: _Table
    layer: str


def parse(data: bytes, source: str) -> Program:
    block = _main_block(data)
    declared = [*map(_tensor, block.tables(2)), *map(_shape, block.tables(5))]
    tensors = {tensor.name: tensor for tensor in declared if tensor}
    steps = []
    for table in block.tables(1):
        where = table.table(5)
        layer, scales = parse_location(where.text(0) if where else "")
        for name in scales.keys() & tensors.keys():
            tensors[name] = replace(tensors[name], quantization=scales[name])
        kind, results = KINDS.get(table.number(0), "UNKNOWN"), table.texts(4)
        steps.append(_Unlinked(kind, table.texts(3), results, table, layer or ", ".join(results)))
    steps = [step for step in steps if step.kind not in _CONSTANTS]
    _refuse_foreign(steps, tensors, source)
    inputs, outputs = (_find(block.texts(slot), tensors) for slot in (3, 4))
    operators = [
        Operator(s.kind, _find(s.inputs, tensors), tensors[s.outputs[0]], _attributes(s), s.layer)
        for s in steps
    ]
    return Program(inputs, _in_order(operators), outputs)


def _main_block(data: bytes) -> _Table:
    if data[4:8] != IDENTIFIER:
        raise MalformedError("it is not a TOSA flatbuffer")
    buffer = _Buffer(data)
    root = _Table(buffer, buffer.follow(0))
    version = root.table(0)
    major, minor = (version.number(slot, default=-1) if version else -1 for slot in (0, 1))
    if major != VERSION[0]:
        raise ModelError(f"it is TOSA {major}.{minor}. Export it again as TOSA 1.0.")
    blocks = [block for region in root.tables(1) for block in region.tables(1)[:1]]
    if not blocks:
        raise MalformedError("it holds no graph")
    return next((block for block in blocks if block.text(0) == "main"), blocks[0])


def _tensor(table: _Table) -> Tensor | None:
    """None for a tensor that is not of an integer type."""
    name, shape, code = table.text(0), table.integers(1), table.number(2)
    if code not in range(Element.BOOL, Element.INT48 + 1):
        return None
    if len(shape) > MAX_RANK or table.number(5, "B"):
        raise MalformedError(f"{name} has no rank, or one over the limit of {MAX_RANK}")
    outside = table.number(7, "Q")  # large constants follow the flatbuffer
    raw = table.buffer.take(outside, table.number(8, "Q")) if outside > 1 else table.vector(3)
    data = _values(name, raw, Element(code), shape) if raw else None
    return Tensor(name, Element(code), shape, data)


def _shape(table: _Table) -> Tensor:
    name, shape, raw = table.text(0), (table.number(1, "I"),), table.vector(2)
    data = _values(name, raw, Element.SHAPE, shape) if raw or shape == (0,) else None
    return Tensor(name, Element.SHAPE, shape, data)


def _values(name: str, raw: bytes, element: Element, shape: Shape) -> Array:
    size, bits = math.prod(shape), element.bits
    if min(shape, default=0) < 0 or len(raw) * 8 < size * bits:
        raise MalformedError(f"{name} holds too little data for its shape {list(shape)}")
    octets = np.frombuffer(raw, np.uint8, -(-size * bits // 8))
    match element:
        case Element.BOOL:
            values = octets != 0
        case Element.INT4:
            values = unpack_int4(octets)[:size]
        case Element.INT48:
            values = np.pad(octets.reshape(size, 6), ((0, 0), (2, 0))).view("<i8") >> 16
        case _:
            values = octets.view(element.dtype.numpy.newbyteorder("<"))
    return np.array(values, element.dtype.numpy).reshape(shape)


def _refuse_foreign(steps: Sequence[_Unlinked], tensors: dict[str, Tensor], source: str) -> None:
    refusals = []
    for step in steps:
        if foreign := [name for name in (*step.inputs, *step.outputs) if name not in tensors]:
            reason = f"{foreign[0]} is not declared as a tensor of the integer profile"
            refusals.append(Refusal(step.layer, step.kind, reason))
        elif len(step.outputs) != 1:
            refusals.append(Refusal(step.layer, step.kind, "it does not have exactly one result"))
    if refusals:
        raise unreadable(source, refusals, _HINT)


def _find(names: Sequence[str], tensors: dict[str, Tensor]) -> tuple[Tensor, ...]:
    for name in names:
        if name not in tensors:
            raise MalformedError(f"{name} is not declared as a tensor of the integer profile")
    return tuple(tensors[name] for name in names)


def _attributes(step: _Unlinked) -> dict[str, Any]:
    fields, table = ATTRIBUTES.get(step.kind, {}), step.table.table(2)
    if table is None:
        if set(fields.values()) - {NanMode}:
            raise MalformedError(f"{step.layer} lacks its attributes")
        return dict.fromkeys(fields, NanMode.PROPAGATE)
    try:
        return {name: _attribute(table, slot, fields[name]) for slot, name in enumerate(fields)}
    except ValueError as error:
        raise MalformedError(f"{step.layer}: {error}") from None


def _attribute(table: _Table, slot: int, kind: type) -> object:
    if kind is NanMode:
        return NanMode.PROPAGATE  # integers are never NaN
    if kind is tuple:
        return table.integers(slot)
    if kind is bytes:
        return table.vector(slot)
    return kind(table.number(slot, "B" if kind is bool else "i"))


def _in_order(operators: Sequence[Operator]) -> tuple[Operator, ...]:
    """A file may list operators in any order. One that is in order already stays so."""
    pending = {operator.output for operator in operators}
    if len(pending) < len(operators):
        raise MalformedError("two operators write the same tensor")
    waiting: dict[Tensor, list[Operator]] = defaultdict(list)
    ordered, queue = [], deque(operators)
    while queue:
        operator = queue.popleft()
        if missing := next((tensor for tensor in operator.inputs if tensor in pending), None):
            waiting[missing].append(operator)
        else:
            ordered.append(operator)
            pending.remove(operator.output)
            queue.extendleft(reversed(waiting.pop(operator.output, [])))
    if pending:
        raise MalformedError("its operators form a cycle")
    return tuple(ordered)
