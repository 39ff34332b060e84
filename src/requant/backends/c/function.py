"""The C function of one kernel: its loops, its variables, and where its tensors lie."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from requant.backends.c.source import (
    AffineIndex,
    Block,
    ConstantPool,
    Register,
    Scalar,
    c_type,
    literal,
    narrowed,
)
from requant.formats.nibbles import pack_int4
from requant.ir import Array, DType, Shape, Value
from requant.plan.arena import Arena
from requant.plan.cascades import Cascade, height
from requant.plan.fusion import Group
from requant.plan.planner import Plan
from requant.plan.views import View

Position = Sequence[AffineIndex]
"""An index for each axis."""

_PICTURE_AXES = ("n", "y", "x", "c")
_LEAST_PACKED = 16  # fewer nibbles do not repay the code that unpacks them


class CFunction(Block):
    """It takes `arena` and, if it `has_rows`, the `first` row to compute and the `end` of them."""

    def __init__(
        self,
        group: Group,
        plan: Plan,
        cascade: Cascade,
        arena: Arena[Value | Cascade],
        constants: ConstantPool,
    ) -> None:
        super().__init__()
        self.group, self.bounds, self.constants = group, plan.bounds, constants
        self.has_rows = height(group) > 1
        self.declarations: list[str] = []
        self._views, self._cascade, self._offsets = plan.views, cascade, arena.offsets
        self._pointers: dict[Value, str] = {}
        self._variables = 0

    @property
    def scratch(self) -> str:
        """A pointer to the bytes that the kernel asked for."""
        return f"(arena + {self._offsets[self._cascade]})"

    @contextmanager
    def over(self, shape: Shape) -> Iterator[Position]:
        """Loops over the result, or over a part of it, in the order of memory."""
        names = _PICTURE_AXES if len(shape) == 4 else [f"i{axis}" for axis in range(len(shape))]
        with ExitStack() as loops:
            yield [
                loops.enter_context(
                    self.loop(name, "end", "first")
                    if self.has_rows and name == "y"
                    else self.loop(name, length)
                )
                for name, length in zip(names, shape, strict=True)
            ]

    def register_of(self, value: Value) -> Register:
        return Register.FLOAT if value.dtype.is_float else Register.holding(self.bounds[value])

    def variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def let(self, register: Register, expression: object, qualifier: str = "const") -> Scalar:
        name = self.variable()
        self.line(f"{qualifier} {register} {name} = {expression};")
        return Scalar(name, register)

    def address(self, value: Value, position: Position) -> str:
        """Of an element in the arena. A row is dense, but the next may lie elsewhere."""
        return f"&{self._pointer(value)}[{self._offset(value, position)}]"

    def element(self, value: Value, position: Position, hint: str = "constant") -> str:
        """An expression that reads `value`, broadcast to the rank of `position`."""
        buffer = self._views[value].buffer
        if buffer.is_constant:
            return self.entry(hint, buffer.array, self._offset(value, position))
        address = self.address(value, position)
        return address[1:] if _is_bytes(value) else f"load_{value.dtype}({address})"

    def load(self, value: Value, position: Position) -> Scalar:
        register = self.register_of(value)
        if value.is_constant and is_uniform(value.array):
            return Scalar(literal(value.array.flat[0]), register)
        return self.let(register, self.element(value, position))

    def store(self, position: Position, expression: object) -> None:
        result = self.group.result
        address, cast = self.address(result, position), f"({c_type(result.dtype.numpy)})"
        if _is_bytes(result):
            self.line(f"{address[1:]} = {cast}{expression};")
        else:
            self.line(f"store_{result.dtype}({address}, {cast}{expression});")

    def entry(self, hint: str, table: Array, index: AffineIndex | str) -> str:
        """An expression that reads a constant table, which is stored in as few bits as hold it."""
        table = narrowed(table)
        if fits_nibbles(table):
            packed = np.frombuffer(pack_int4(table), np.uint8)
            return f"nibble({self.constants.add(hint, packed)}, {index})"
        return f"{self.constants.add(hint, table)}[{index}]"

    def per_channel(self, hint: str, values: Array, channel: AffineIndex) -> str:
        """`entry`, or a literal if all channels agree."""
        return literal(values.flat[0]) if is_uniform(values) else self.entry(hint, values, channel)

    def _offset(self, value: Value, position: Position) -> AffineIndex:
        indices = list(position[len(position) - value.rank :])
        rows = self._cascade.line_buffers.get(value)
        if rows and rows < value.shape[1]:
            indices[1] %= rows
        pairs = zip(indices, View.dense(value, value.shape).axes, strict=True)
        terms = (index * axis.stride for index, axis in pairs if axis.length > 1)
        return sum(terms, AffineIndex()) + self._views[value].offset

    def _pointer(self, value: Value) -> str:
        buffer = self._views[value].buffer
        if buffer not in self._pointers:
            is_result = value is self.group.result
            count = len(self._pointers.keys() - {self.group.result})
            name = self._pointers[buffer] = "out" if is_result else f"in{count}"
            kind = f"{'' if is_result else 'const '}{c_type(value.dtype.numpy)} *"
            self.declarations.append(f"{kind}{name} = ({kind})(arena + {self._offsets[buffer]});")
        return self._pointers[buffer]


def _is_bytes(value: Value) -> bool:
    """Only character types may alias the arena. Wider ones go through memcpy."""
    return value.dtype.numpy.itemsize == 1


def is_uniform(array: Array) -> bool:
    return array.size > 0 and array.tobytes() == array.flat[0].tobytes() * array.size


def fits_nibbles(table: Array) -> bool:
    is_worthwhile = table.dtype == np.int8 and table.size >= _LEAST_PACKED
    return is_worthwhile and DType.INT4.lowest <= table.min() <= table.max() <= DType.INT4.highest
