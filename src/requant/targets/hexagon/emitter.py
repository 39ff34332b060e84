"""Appending nodes to a Hexagon NN graph, with constants and ranges spelt out as it needs them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from requant.ir import Array, DType, Shape, TensorType, Value
from requant.numerics.windows import Pair
from requant.targets.hexagon.graph import BOUND, RANK, Const, Operation, PaddingMode, Ref, as_4d
from requant.targets.hexagon.ranges import STEPS, MinMax, unsigned

_MAX_GAIN = 2**15  # of Requantize_8to8


class Reported(NamedTuple):
    """A range that a node chooses as it runs."""

    low: Ref
    high: Ref


class Emitted(NamedTuple):
    """Data in the graph. Plain integers have no range."""

    ref: Ref
    shape: Shape
    range: MinMax | Reported | None


Operand = Emitted | Ref | MinMax | Reported | Array | Sequence[int] | Sequence[Pair] | float | None
"""A range becomes two inputs and None becomes none. Python's numbers become int32 or float32."""


class Emitter:
    """Set `layer` to the source layer that the next nodes come from."""

    def __init__(self) -> None:
        self.layer = ""
        self.nodes: list[Const | Operation] = []
        self.tensors: dict[Value, Emitted] = {}
        self._shared: dict[tuple[str, Shape, bytes], Ref] = {}

    def tensor(self, value: Value) -> Emitted:
        """What stands for a value: always in the value's own range and four-dimensional shape."""
        if value not in self.tensors:
            ref = self.constant(unsigned(value.array))
            self.tensors[value] = Emitted(ref, as_4d(value.shape), MinMax.of(value.type))
        return self.tensors[value]

    def constant(self, data: Array) -> Ref:
        """A constant for one reader alone, as the library reworks weights in place."""
        self.nodes.append(Const(len(self.nodes) + 1, data.reshape(as_4d(data.shape)).copy()))
        return Ref(len(self.nodes))

    def append(
        self,
        op: str,
        operands: Sequence[Operand],
        outputs: Sequence[TensorType],
        padding: PaddingMode = PaddingMode.NA,
    ) -> list[Ref]:
        inputs = tuple(ref for operand in operands for ref in self._refs(operand))
        node = Operation(len(self.nodes) + 1, op, padding, inputs, tuple(outputs), self.layer)
        self.nodes.append(node)
        return [Ref(node.id, index) for index in range(len(outputs))]

    def add(
        self,
        op: str,
        *operands: Operand,
        shape: Shape,
        range: MinMax | Reported | None,
        dtype: DType = DType.UINT8,
        padding: PaddingMode = PaddingMode.NA,
    ) -> Emitted:
        """A node that gives data, a minimum and a maximum. `range` is None if it chooses those."""
        result = TensorType(dtype, as_4d(shape))
        data, low, high = self.append(op, operands, [result, BOUND, BOUND], padding)
        return Emitted(data, result.shape, range or Reported(low, high))

    def indices(self, op: str, *operands: Operand, shape: Shape) -> Emitted:
        """A node that gives plain integers."""
        (data,) = self.append(op, operands, [TensorType(DType.INT32, shape)])
        return Emitted(data, shape, None)

    def reshaped(self, x: Emitted, shape: Shape) -> Emitted:
        result = TensorType(DType.UINT8 if x.range else DType.INT32, as_4d(shape))
        if result.shape == x.shape:
            return x
        lengths = shape if 1 <= len(shape) <= RANK else result.shape
        (data,) = self.append("Reshape", [x, lengths], [result])
        return Emitted(data, result.shape, x.range)

    def requantized(self, x: Emitted, range: MinMax) -> Emitted:
        if x.range == range:
            return x
        if isinstance(x.range, MinMax) and x.range.step >= _MAX_GAIN * range.step:
            return self.looked_up(x, range.encode(x.range.decode(np.arange(STEPS + 1))), range)
        return self.add("Requantize_8to8", x, x.range, range, shape=x.shape, range=range)

    def looked_up(self, x: Emitted, table: Array, range: MinMax) -> Emitted:
        index = self.indices("CastUInt8ToInt32", x, shape=x.shape)
        return self.add("Gather_8", index, table, range, shape=x.shape, range=range)

    def _refs(self, operand: Operand) -> Iterator[Ref]:
        match operand:
            case None:
                pass
            case Ref():
                yield operand
            case Emitted():
                yield operand.ref
            case Reported():
                yield from operand
            case MinMax():
                yield from (self._share(np.array(end, np.float32)) for end in operand)
            case np.ndarray():
                yield self._share(operand)
            case float():
                yield self._share(np.array(operand, np.float32))
            case _:
                yield self._share(np.array(operand, np.int32))

    def _share(self, data: Array) -> Ref:
        key = (data.dtype.name, as_4d(data.shape), data.tobytes())
        if key not in self._shared:
            self._shared[key] = self.constant(data)
        return self._shared[key]


def extent(pair: Pair) -> Array:
    """A stride or a pool's window: a constant whose shape is the value."""
    return np.zeros((1, *pair, 1), np.uint8)
