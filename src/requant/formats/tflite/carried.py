"""What an Opaque operator holds so that it can be written back, and the types of its results."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

from flatbuffers import flexbuffers

from requant.formats.importer import MalformedError
from requant.formats.tflite.schema import Table, entry, listed, operator_name
from requant.formats.tflite.tensors import open_axes, read_type
from requant.ir import DType, Shape, TensorType, Value
from requant.passes.batch import with_batch
from requant.support.errors import ModelError

# The fields of options tables that hold a subgraph's index, or a list of them.
_BODY_FIELDS = frozenset(
    {
        "bodySubgraphIndex",
        "branchSubgraphIndices",
        "comparatorSubgraphIndex",
        "condSubgraphIndex",
        "decompositionSubgraphIndex",
        "elseSubgraphIndex",
        "initSubgraphIndex",
        "subgraph",
        "thenSubgraphIndex",
        "updateComputationSubgraphIndex",
    }
)


@dataclass(frozen=True, eq=False)
class Carried:
    """An operator in its file, where its constants, intermediates and subgraphs are."""

    file: Table
    subgraph: Table
    operator: Table
    computed: tuple[int, ...]
    """The indices in `subgraph` of the tensors that the node's inputs stand for."""

    @property
    def code(self) -> Table:
        return self.file.operatorCodes[self.operator.opcodeIndex]

    @property
    def kind(self) -> str:
        return str(operator_name(self.code))

    @property
    def kinds(self) -> set[str]:
        """The names of this operator and of all that it runs."""
        operators = [self.operator]
        for body in reachable_bodies(self.file, operators):
            operators += listed(body.operators)
        return {str(operator_name(self.file.operatorCodes[o.opcodeIndex])) for o in operators}


def body_fields(options: Table) -> list[str]:
    return sorted(_BODY_FIELDS.intersection(vars(options))) if options else []


def reachable_bodies(file: Table, operators: Sequence[Table]) -> list[Table]:
    """The subgraphs that some operators run, directly or not, each once."""
    found, pending = dict[int, Table](), list(operators)
    while pending:
        for body in _bodies_of(file, pending.pop()):
            if id(body) not in found:
                found[id(body)] = body
                pending += listed(body.operators)
    return list(found.values())


def _bodies_of(file: Table, operator: Table) -> list[Table]:
    indices: list[int] = []
    for options in (operator.builtinOptions, operator.builtinOptions2):
        for field in body_fields(options):
            stored = getattr(options, field)
            indices += [stored] if isinstance(stored, int) else listed(stored)
    return [entry(file.subgraphs, index, "subgraph") for index in indices]


_SIZED_BY_DATA = ("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "RANGE", "UNIQUE", "WHERE")
_POST_PROCESS = "TFLite_Detection_PostProcess"
_KEEP_AXES = ("RFFT2D", "COMPLEX_ABS", "REAL", "IMAG", "FLOOR", "ROUND", "CUMSUM")
"""Where the file leaves a length of their result open, it is the operand's."""


def result_types(carried: Carried, operands: Sequence[Value], layer: str) -> list[TensorType]:
    """A result whose shape is known only when the model runs is FOREIGN, so all leave it alone."""
    tensors = carried.subgraph.tensors
    given = [(tensors[i], value) for i, value in zip(carried.computed, operands, strict=True)]
    for tensor, value in given:
        _check_unresized(tensor, value, carried, layer)
    results = [tensors[index] for index in listed(carried.operator.outputs)]
    if carried.kind == _POST_PROCESS and len(results) == 4:
        return [TensorType(DType.FLOAT32, shape) for shape in _detection_shapes(carried.operator)]
    is_unary = len(results) == len(operands) == 1
    if is_unary and (shape := _followed_shape(carried, operands[0], results[0])):
        return [replace(read_type(results[0]), shape=shape)]
    # An open batch that enters the operator is taken to leave it too.
    batches = (v.shape[0] for t, v in given if 0 in open_axes(t) and v.dtype is not DType.FOREIGN)
    batch = None if carried.kind in _SIZED_BY_DATA else next(batches, None)
    return [_result_type(tensor, batch, bool(carried.code.customCode)) for tensor in results]


def _followed_shape(carried: Carried, x: Value, result: Table) -> Shape | None:
    """With an open batch, converters lose track of other lengths too, as of a spectrum's frames."""
    declared, free = listed(result.shape), open_axes(result)
    lengths = list(x.shape)
    if carried.kind == "SQUEEZE":
        dropped = listed(getattr(carried.operator.builtinOptions, "squeezeDims", None))
        lengths = [n for axis, n in enumerate(lengths) if {axis, axis - x.rank}.isdisjoint(dropped)]
    elif carried.kind not in _KEEP_AXES:
        return None
    if not _has_known_shape(x) or len(lengths) != len(declared):
        return None
    return tuple(lengths[axis] if axis in free else n for axis, n in enumerate(declared))


def _has_known_shape(value: Value) -> bool:
    """A complex spectrum is FOREIGN only for its type."""
    while value.dtype is DType.FOREIGN:
        node = value.producer
        if not node or not node.inputs or node.op.name not in ("RFFT2D", "SQUEEZE"):
            return False
        value = node.input
    return True


def _result_type(tensor: Table, batch: int | None, is_custom: bool) -> TensorType:
    type, free = read_type(tensor), open_axes(tensor)
    if free == [0] and batch is not None:
        return replace(type, shape=with_batch(type.shape, batch))
    is_unknown = free or (is_custom and not type.shape)
    return TensorType(DType.FOREIGN, type.shape) if is_unknown else type


def _check_unresized(tensor: Table, value: Value, carried: Carried, layer: str) -> None:
    declared, free = tuple(listed(tensor.shape)), open_axes(tensor)
    lengths = enumerate(zip(declared, value.shape, strict=False))
    fits = value.rank == len(declared) and all(a == b or axis in free for axis, (a, b) in lengths)
    if declared and not fits:
        raise ModelError(
            f"{layer}: requant has no shape rule for {carried.kind}, so its input must stay"
            f" {list(declared)} and cannot be {list(value.shape)}.\n"
            "Export the model at the shape that you need, or end it earlier with --outputs."
        )


def _detection_shapes(operator: Table) -> list[Shape]:
    """Boxes, classes, scores and their count. Converters leave these shapes out of the file."""
    count = _option(operator, "max_detections") * _option(operator, "max_classes_per_detection")
    return [(1, count, 4), (1, count), (1, count), (1,)]


def detected_classes(payload: object) -> int | None:
    """How many classes it tells apart, if an opaque operator is the detection post-process."""
    if isinstance(payload, Carried) and payload.kind == _POST_PROCESS:
        return _option(payload.operator, "num_classes")
    return None


def _option(operator: Table, key: str) -> int:
    try:
        return int(flexbuffers.GetRoot(bytes(listed(operator.customOptions))).AsMap[key].AsInt)
    except (LookupError, TypeError, ValueError, struct.error):
        raise MalformedError("its options are damaged") from None
