"""A .tosa file to a model whose graph is primitives."""

from collections.abc import Mapping
from dataclasses import replace

from requant import ops, prims
from requant.formats.importer import (
    OPEN,
    DeclinedError,
    ImportBuilder,
    Importer,
    InputType,
    MalformedError,
    SourceGraph,
    SourceNode,
    import_graphs,
    reading,
    require,
)
from requant.formats.tosa.decode import DECODINGS
from requant.formats.tosa.parse import parse
from requant.formats.tosa.profile import profile_breach
from requant.formats.tosa.program import Element, Operator, Program, Tensor
from requant.ir import Model, Node, Shape, ShapeError, TensorType, Value
from requant.lowering.term import Term
from requant.options import ReadOptions

_FOLDED = (ops.Concat, ops.Reshape, ops.Slice, ops.Transpose, prims.Elementwise)


def read_tosa(data: bytes, source: str, options: ReadOptions | None = None) -> Model:
    options = options or ReadOptions()
    with reading(source):
        block = _Block(source, parse(data, source), is_resized=bool(options.input_shape))
        return Model(import_graphs([block], options), source=source)


class _Block(SourceGraph[Tensor, Operator]):
    def __init__(self, path: str, program: Program, *, is_resized: bool) -> None:
        require(program.outputs, "it has no outputs")
        self._is_resized = is_resized
        nodes = [SourceNode(o.layer, o.kind, o.inputs, (o.output,), o) for o in program.operators]
        tensors = (*program.inputs, *(o.output for o in program.operators), *program.outputs)
        super().__init__(
            path,
            nodes,
            {tensor: tensor.name for tensor in tensors},
            {tensor.name: tensor for tensor in program.inputs},
            {tensor.name: tensor for tensor in program.outputs},
            trial_batches=None,
        )

    def input_type(self, port: str, key: Tensor, given: Shape | None) -> InputType:
        """TOSA's integers have no sign. An input is unsigned if a RESCALE takes it so."""
        if key.element in (Element.INT4, Element.INT48, Element.SHAPE) or not port:
            raise MalformedError(f"the input {port!r} has no name or no usable type")
        readers = (node.raw for node in self.nodes if node.inputs[:1] == (key,))
        is_unsigned = any(operator.attributes.get("input_unsigned") for operator in readers)
        type = _scaled(TensorType(key.element.as_dtype(unsigned=is_unsigned), ()), key)
        shape = tuple(length if length > 0 else OPEN for length in key.shape)
        return InputType(type.dtype, shape, type.quantization)

    def stored(self, key: Tensor, b: ImportBuilder) -> Value | None:
        return None if key.data is None else b.constant(key.data, key.element.dtype)

    def convert(
        self, node: SourceNode[Tensor, Operator], importer: Importer[Tensor, Operator]
    ) -> Mapping[Tensor, Value]:
        operator, declared, b = node.raw, node.raw.output, importer.b
        if breach := profile_breach(operator):
            raise DeclinedError(breach)
        first, operands = len(b.nodes), list[Term]()
        for tensor in operator.inputs:
            term = _Unfolded(b, importer.value(tensor))
            operands.append(term if operator.kind == "RESCALE" else term.to(tensor.element.dtype))
        try:
            result = DECODINGS[operator.kind](operator, *operands).value()
        except ShapeError as error:
            raise DeclinedError(str(error)) from None
        self._check(result, declared)
        is_new = result.producer in b.nodes[first:]
        b.fold_from(first, _is_cheap)
        if is_new:
            b.relabel(b.rename(result, declared.name), type=_scaled(result.type, declared))
        return {declared: result}

    def _check(self, result: Value, declared: Tensor) -> None:
        is_open = self._is_resized or -1 in declared.shape
        fits = result.rank == len(declared.shape) and (is_open or result.shape == declared.shape)
        if not fits or 0 in result.shape or Element.holding(result.dtype) is not declared.element:
            said = TensorType(declared.element.dtype, declared.shape)
            raise MalformedError(f"{declared.name} is declared {said}, but is {result.type}")


class _Unfolded(Term):
    """An operand that is not computed on the spot even if constant, as it is not yet checked."""

    @property
    def data(self) -> None:
        return None


def _is_cheap(node: Node) -> bool:
    """Whether to fold a node whose operands are constant, as when weights get transposed."""
    size = sum(value.type.size for value in node.inputs)
    return isinstance(node.op, _FOLDED) and node.output.type.size <= size


def _scaled(type: TensorType, tensor: Tensor) -> TensorType:
    scaled = replace(type, quantization=tensor.quantization)
    return replace(type, quantization=None) if scaled.flaw() else scaled
