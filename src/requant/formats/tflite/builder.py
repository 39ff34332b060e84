"""A TFLite file while it is being written, and the subgraphs in it."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count

import numpy as np

from requant.formats.tflite.carried import body_fields
from requant.formats.tflite.container import MIN_RUNTIME_VERSION, AlignedBuffer, stored_metadata
from requant.formats.tflite.schema import ABSENT, Table, builtin_code, listed, tfl
from requant.formats.tflite.tensors import stored_bytes, write_contents, write_tensor
from requant.formats.tflite.versions import FIRST_RUNTIME, lowest_version
from requant.ir import Array, DType, Shape, TensorType, Value

Operand = Value | Sequence[int] | Sequence[Sequence[int]] | int | None
"""A value, integers that become an int32 constant, or None for an operand that is left out."""


class FileBuilder:
    """Equal buffers and operator codes are stored once."""

    def __init__(self) -> None:
        self.subgraphs: list[Table] = []
        self.runtime: tuple[int, ...] = FIRST_RUNTIME
        self._buffers = {b"": 0}
        self._codes: dict[tuple[int, bytes | None, int], int] = {}
        self._bodies: dict[int, int] = {}
        self._uncopied: list[tuple[Table, Table]] = []
        self._sources: set[int] = set()

    def buffer(self, data: bytes) -> int:
        return self._buffers.setdefault(data, len(self._buffers))

    def code(self, builtin: int, version: int, custom: bytes | None = None) -> int:
        return self._codes.setdefault((builtin, custom, version), len(self._codes))

    def copy_tensor(self, file: Table, tensor: Table) -> Table:
        stored, tensor = stored_bytes(file, tensor), copy.copy(tensor)
        tensor.buffer = 0 if stored is None else self.buffer(stored.tobytes())
        return tensor

    def copy_operator(self, file: Table, operator: Table) -> Table:
        """An operator of another file. The subgraphs that it runs follow it into this one."""
        self._inherit_runtime(file)
        code, operator = file.operatorCodes[operator.opcodeIndex], copy.copy(operator)
        operator.opcodeIndex = self.code(builtin_code(code), code.version, code.customCode)
        operator.debugMetadataIndex = ABSENT
        operator.builtinOptions = self._copy_options(file, operator.builtinOptions)
        operator.builtinOptions2 = self._copy_options(file, operator.builtinOptions2)
        return operator

    def _copy_options(self, file: Table, options: Table) -> Table:
        options = copy.copy(options)
        for field in body_fields(options):
            stored = getattr(options, field)
            if isinstance(stored, int):
                setattr(options, field, self._body(file, stored))
            else:
                setattr(options, field, [self._body(file, index) for index in listed(stored)])
        return options

    def _body(self, file: Table, index: int) -> int:
        source = file.subgraphs[index]
        if id(source) not in self._bodies:
            self._bodies[id(source)] = len(self.subgraphs)
            self.subgraphs.append(copy.copy(source))
            self._uncopied.append((file, self.subgraphs[-1]))
        return self._bodies[id(source)]

    def _inherit_runtime(self, file: Table) -> None:
        """We know no more about what a carried operator needs than its file says."""
        if id(file) not in self._sources:
            self._sources.add(id(file))
            parts = stored_metadata(file).get(MIN_RUNTIME_VERSION, b"").split(b".")[:2]
            if all(part.isdigit() and len(part) < 4 for part in parts):
                self.runtime = max(self.runtime, tuple(map(int, parts)))

    def finish(self, metadata: Mapping[str, bytes]) -> Table:
        while self._uncopied:
            file, body = self._uncopied.pop()
            body.tensors = [self.copy_tensor(file, each) for each in listed(body.tensors)]
            body.operators = [self.copy_operator(file, each) for each in listed(body.operators)]
            body.debugMetadataIndex = ABSENT
        runtime = ".".join(map(str, (*self.runtime, 0))).encode().ljust(16, b"\0")
        entries = [
            tfl.MetadataT(name=name, buffer=self.buffer(data))
            for name, data in {**metadata, MIN_RUNTIME_VERSION: runtime}.items()
        ]
        saturated = tfl.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES
        codes = [
            tfl.OperatorCodeT(min(builtin, saturated), custom, version, builtin)
            for builtin, custom, version in self._codes
        ]
        buffers = list(map(AlignedBuffer, self._buffers))
        return tfl.ModelT(3, codes, self.subgraphs, buffers=buffers, metadata=entries)


class SubgraphBuilder:
    def __init__(
        self, file: FileBuilder, names: Mapping[Value, str], open_shapes: Mapping[str, Shape]
    ) -> None:
        """`names` has the names of the graph's values, and `open_shapes` the shapes that vary."""
        self.file = file
        self.tensors: list[Table] = []
        self.operators: list[Table] = []
        self._names, self._open_shapes = names, open_shapes
        self._indices: dict[object, int] = {}
        taken, numbered = set(names.values()), (f"operand_{number}" for number in count())
        self._spare_names = (name for name in numbered if name not in taken)

    def open_axes(self, value: Value) -> list[int]:
        return [axis for axis, n in enumerate(self._open_shapes.get(value.name, ())) if n == -1]

    def index(self, operand: Operand) -> int:
        if operand is None:
            return ABSENT
        if not isinstance(operand, Value):
            data = np.array(operand, np.int32)
            key = (data.shape, data.tobytes())
            if key not in self._indices:
                self._indices[key] = self.index(integers(data.shape, data))
            return self._indices[key]
        if operand not in self._indices:
            name = self._names.get(operand) or next(self._spare_names)
            tensor = write_tensor(name, operand.type, self._open_shapes.get(operand.name))
            if operand.is_constant:
                tensor.buffer = self.file.buffer(write_contents(operand))
            self._enter(operand, tensor)
        return self._indices[operand]

    def hold(self, name: str, before: Value, after: Value) -> None:
        """Let one variable tensor be both ends of a state."""
        self._indices[after] = index = self.index(before)
        self.tensors[index].name, self.tensors[index].isVariable = name, True

    @contextmanager
    def updating(self, states: Mapping[Value, Value]) -> Iterator[list[Value]]:
        """Variable tensors for an operator to update. A state that is none is copied in and out."""
        copies = {
            before: Value("", after.type)
            for before, after in states.items()
            if self.index(before) != self.index(after)
        }
        for before, variable in copies.items():
            self.tensors[self.index(variable)].isVariable = True
            self._copy(before, variable)
        yield [copies.get(before, before) for before in states]
        for before, variable in copies.items():
            self._copy(variable, states[before])

    def _copy(self, source: Value, result: Value) -> None:
        """Not by RESHAPE, whose result LiteRT lets share its operand's memory."""
        self.add(
            "SLICE",
            [source, [0] * source.rank, source.shape],
            [result],
            traits=[source.dtype.name.lower()],
        )

    def copied_index(self, file: Table, tensor: Table) -> int:
        """A tensor of another file. One that two operators share stays shared."""
        if id(tensor) not in self._indices:
            self._enter(id(tensor), self.file.copy_tensor(file, tensor))
        return self._indices[id(tensor)]

    def _enter(self, key: object, tensor: Table) -> None:
        self._indices[key] = len(self.tensors)
        self.tensors.append(tensor)

    def add(
        self,
        builtin: str,
        operands: Sequence[Operand],
        results: Sequence[Value],
        options: Table = None,
        traits: Iterable[str] = (),
    ) -> None:
        version = lowest_version(builtin, traits)
        self.file.runtime = max(self.file.runtime, version.runtime)
        operator = tfl.OperatorT(
            opcodeIndex=self.file.code(getattr(tfl.BuiltinOperator, builtin), version.number),
            inputs=list(map(self.index, operands)),
            outputs=list(map(self.index, results)),
        )
        if options is not None:
            operator.builtinOptions = options
            table = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(tfl.BuiltinOptions, table)
        self.operators.append(operator)


def integers(shape: Shape, data: Array | None = None) -> Value:
    """A tensor of lengths or axes, which TFLite needs and the graph does not have."""
    return Value("", TensorType(DType.INT32, shape), data=data)
