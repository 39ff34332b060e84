"""A .tosa file to a model whose graph is primitives."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from requant import ops, prims
from requant.formats.tosa.decode import DECODINGS
from requant.formats.tosa.parse import MalformedError, parse, unreadable
from requant.formats.tosa.profile import profile_breach
from requant.formats.tosa.program import Element, Operator, Program, Tensor
from requant.ir import Builder, Graph, Model, Node, Shape, ShapeError, TensorType, Value
from requant.lowering.term import Term
from requant.options import ReadOptions
from requant.support.errors import ModelError, Refusal, UsageError, suggest

_FOLDED = (ops.Concat, ops.Reshape, ops.Slice, ops.Transpose, prims.Elementwise)


def read_tosa(data: bytes, source: str, options: ReadOptions | None = None) -> Model:
    try:
        program = parse(data, source)
        graph = _Reader(program, source, options or ReadOptions()).graph()
    except MalformedError as error:
        raise ModelError(f"{source}: {error}.\nExport or copy the model again.") from None
    return Model((graph,), source=source)


class _Unfolded(Term):
    """An operand that is not computed on the spot even if constant, as it is not yet checked."""

    @property
    def data(self) -> None:
        return None


def _fold(node: Node, b: Builder) -> None:
    """Make a node's result a constant if its operands are, as when weights get transposed."""
    size = sum(value.type.size for value in node.inputs)
    cheap = node.output.type.size <= size and isinstance(node.op, _FOLDED)
    if cheap and all(value.is_constant for value in node.inputs):
        data = np.asarray(node.op.evaluate(*(value.array for value in node.inputs)))
        b.replace(node.output, Value(node.output.name, node.output.type, data=data))


class _Reader:
    def __init__(self, program: Program, source: str, options: ReadOptions) -> None:
        self.program, self.source, self.options = _cut(program, source, options), source, options
        results = (operator.output for operator in self.program.operators)
        self.b = Builder(tensor.name for tensor in (*self.program.inputs, *results))
        self.values: dict[Tensor, Value] = {}

    def graph(self) -> Graph:
        breaches = ((operator, profile_breach(operator)) for operator in self.program.operators)
        if refusals := [Refusal(op.layer, op.kind, reason) for op, reason in breaches if reason]:
            raise unreadable(self.source, refusals)
        self._add_inputs()
        for operator in self.program.operators:
            self._add(operator)
        if not self.program.outputs:
            raise MalformedError("it has no outputs")
        return self.b.finish({tensor.name: self._value(tensor) for tensor in self.program.outputs})

    def _add_inputs(self) -> None:
        """TOSA's integers have no sign. An input is unsigned if a RESCALE takes it so."""
        unsigned = {
            operator.inputs[0]
            for operator in self.program.operators
            if operator.attributes.get("input_unsigned")
        }
        for tensor in dict.fromkeys(self.program.inputs):
            if tensor.element in (Element.INT4, Element.INT48, Element.SHAPE) or not tensor.name:
                raise MalformedError(f"the input {tensor.name!r} has no name or no usable type")
            dtype = tensor.element.as_dtype(unsigned=tensor in unsigned)
            type = _scaled(TensorType(dtype, self._input_shape(tensor)), tensor)
            self.values[tensor] = self.b.input(tensor.name, type)

    def _input_shape(self, tensor: Tensor) -> Shape:
        shape = self.options.input_shape.get(tensor.name, tensor.shape)
        if min(shape, default=1) < 1:
            example = ",".join(str(max(length, 1)) for length in shape)
            raise ModelError(
                f"{self.source}: the input {tensor.name} has an open dimension, {list(shape)}.\n"
                f"Fix it with --input-shape {tensor.name}={example}."
            )
        return shape

    def _value(self, tensor: Tensor) -> Value:
        if tensor not in self.values:
            if tensor.data is None:
                raise MalformedError(f"nothing computes {tensor.name}")
            self.values[tensor] = self.b.constant(tensor.data, tensor.element.dtype)
        return self.values[tensor]

    def _operand(self, tensor: Tensor, reader: Operator) -> Term:
        term = _Unfolded(self.b, self._value(tensor))
        return term if reader.kind == "RESCALE" else term.to(tensor.element.dtype)

    def _add(self, operator: Operator) -> None:
        b, declared = self.b, operator.output
        b.layer, first = operator.layer, len(b.nodes)
        operands = [self._operand(tensor, operator) for tensor in operator.inputs]
        try:
            result = DECODINGS[operator.kind](operator, *operands).value()
        except ShapeError as error:
            refusal = Refusal(operator.layer, operator.kind, str(error))
            raise unreadable(self.source, [refusal]) from None
        self._check(result, declared)
        if result.producer in b.nodes[first:]:
            b.relabel(result, name=declared.name, type=_scaled(result.type, declared))
        for position in range(first, len(b.nodes)):
            _fold(b.nodes[position], b)
        self.values[declared] = b.current(result)

    def _check(self, result: Value, declared: Tensor) -> None:
        is_open = self.options.input_shape or -1 in declared.shape
        fits = result.rank == len(declared.shape) and (is_open or result.shape == declared.shape)
        if not fits or 0 in result.shape or Element.holding(result.dtype) is not declared.element:
            said = TensorType(declared.element.dtype, declared.shape)
            raise MalformedError(f"{declared.name} is declared {said}, but is {result.type}")


def _scaled(type: TensorType, tensor: Tensor) -> TensorType:
    scaled = replace(type, quantization=tensor.quantization)
    return replace(type, quantization=None) if scaled.flaw() else scaled


def _check_names(names: Iterable[str], known: Collection[str], source: str) -> None:
    for name in names:
        if name not in known:
            raise UsageError(f"{source} has no such tensor as {name!r}. {suggest(name, known)}")


def _cut(program: Program, source: str, options: ReadOptions) -> Program:
    """The part of a program between the tensors that the user names."""
    results = (operator.output for operator in program.operators)
    tensors = {tensor.name: tensor for tensor in (*program.inputs, *results)}
    ports = options.inputs or [tensor.name for tensor in program.inputs]
    _check_names(options.inputs + options.outputs, tensors, source)
    _check_names(options.input_shape, ports, source)
    inputs = [tensors[name] for name in ports]
    outputs = tuple(tensors[name] for name in options.outputs) or program.outputs
    given, needed, kept = set(inputs), set(outputs), []
    for operator in reversed(program.operators):
        if operator.output in needed and operator.output not in given:
            kept.append(operator)
            needed.update(operator.inputs)
    inputs += [tensor for tensor in program.inputs if tensor in needed and tensor not in given]
    return Program(tuple(inputs), tuple(reversed(kept)), outputs)
