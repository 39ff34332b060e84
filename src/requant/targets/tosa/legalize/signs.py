"""TOSA computes only on signed codes. An unsigned port keeps its type, behind a RESCALE."""

from dataclasses import replace
from functools import cache

from requant import ops, prims
from requant.ir import DType, Graph, Node, Op, Quantization, Rewriter, TensorType, Value, rebuild
from requant.lowering.term import Term
from requant.prims import Fold
from requant.targets.tosa.legalize.rules import SHIFTS, recentre, standing_for

_SIGNED = {DType.UINT8: DType.INT8, DType.UINT16: DType.INT16}


def to_signed(graph: Graph) -> Graph:
    """Hold each unsigned code as the signed one that is half the range lower."""
    outputs = set(graph.outputs.values())

    @cache
    def signed(value: Value, b: Rewriter) -> Term:
        x = Term(b, b.mapped(value))
        return recentre(x, _SIGNED[x.dtype], x_zero=_offset(value)) if x.dtype in _SIGNED else x

    def visit(node: Node, b: Rewriter) -> Value:
        result = node.output
        if not any(map(_offset, (*node.inputs, result))):
            return b.reconnect(node).output
        codes = _on_signed(node, *(signed(value, b) for value in node.inputs))
        if result in outputs and _offset(result):
            unsigned = recentre(codes, result.dtype, zero=_offset(result))
            return standing_for(result, unsigned.value(), b)
        return standing_for(replace(result, type=_signed_type(result)), codes.value(), b)

    return rebuild(graph, visit)


def _offset(value: Value) -> int:
    return 2 ** (value.dtype.bits - 1) if value.dtype in _SIGNED else 0


def _signed_type(value: Value) -> TensorType:
    if value.dtype not in _SIGNED:
        return value.type
    old = value.type.quantization
    moved = old and Quantization(
        old.scales, tuple(zero - _offset(value) for zero in old.zero_points), old.axis
    )
    return TensorType(_SIGNED[value.dtype], value.shape, moved)


def _on_signed(node: Node, x: Term, *others: Term) -> Term:
    """The node's result, held signed, from operands that are."""
    if (op := _moved(node)) is not None:
        return x.apply(op, *others)
    if isinstance(node.op, ops.Gather):
        return x.apply(node.op, others[0].centred(-_offset(node.inputs[1])))
    # The rest depend on where code 0 is, so they get the true codes in a wider type.
    is_pool = isinstance(node.op, prims.WindowAverage) and x.dtype is DType.INT8
    wide = DType.INT16 if is_pool else DType.INT32
    x, *rest = (
        term.centred(-_offset(value)).to(wide) if _offset(value) else term
        for term, value in zip((x, *others), node.inputs, strict=True)
    )
    if isinstance(node.op, prims.Combine) and node.op.function in SHIFTS:
        rest = [rest[0] & (node.input.dtype.bits - 1)]
    if not _offset(node.output):
        return x.apply(node.op, *rest)
    result = x if isinstance(node.op, prims.Convert) else x.apply(node.op, *rest)
    return result.to(_SIGNED[node.output.dtype]) ^ -_offset(node.output)


def _moved(node: Node) -> Op | None:
    """The operator that does the same to signed codes, if there is one."""
    op, before, after = node.op, _offset(node.input), _offset(node.output)
    match op:
        case prims.Rescale():
            to = _SIGNED.get(op.to, op.to)
            return replace(op, to=to, x_zero=op.x_zero - before, zero=op.zero - after)
        case prims.Product():
            weight_zero = op.weight_zero - _offset(node.inputs[1])
            return replace(op, x_zero=op.x_zero - before, weight_zero=weight_zero)
        case prims.Clip():
            return prims.Clip(op.low - before, op.high - before)
        case ops.Gather() | prims.Reduce(fold=Fold.SUM):
            return None
        case ops.Movement() | ops.Select() | prims.Lookup() | prims.WindowMax() | prims.Reduce():
            return op
    return None
