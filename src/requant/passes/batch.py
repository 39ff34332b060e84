"""An open batch: whether it can stay open, and keeping it so through work on fixed shapes.

It stays open only if no operator works along it. Each sample's result then depends on that sample
alone, so what holds for one size, be it a rewrite or a calibrated range, holds for all.

Work that knows only fixed shapes, such as reading a file or a pass, is done for two sizes. That
shows which attributes hold the batch's length, and those are rewritten so that they no longer do.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import (
    Array,
    Graph,
    Node,
    Op,
    Rewriter,
    Shape,
    ShapeError,
    Value,
    apply_rules,
    is_a,
    rebuild,
    rewrite,
)
from requant.ops import Binary, Broadcast, Opaque, Reshape, Select, Slice, Span
from requant.support.diagnostics import collect_remarks, warn
from requant.support.errors import ModelError
from requant.support.limits import MAX_TENSOR_ELEMENTS


class _FixedBatchError(Exception):
    """The argument says what ties the graph to one batch size."""


def for_any_batch(make: Callable[[int], Graph], sizes: tuple[int, int] = (2, 3)) -> Graph:
    """The graph that `make` gives for a batch of 1, left open to other sizes where it can be.

    `make(size)` gives the inputs in its graph's `open_batch` that size. A pass must not be tried
    at size 1, since it may move and drop axes of that length freely.
    """
    try:
        first = make(sizes[0])
        with collect_remarks():  # the second time has nothing new to say
            second = make(sizes[1])
        first, second = _with_shared_tokens(first, second)
        return with_batch_size(first, 1, _generalize(first, second))
    except (ModelError, _FixedBatchError) as error:
        cause = _cause(error)
    # The model may still work for a single sample; if not, it fails again here.
    return _fixed(make(1), cause)


def close_mixed_batch(graph: Graph) -> Graph:
    """Fix the batch at 1 if some operator lets its samples meet."""
    try:
        shapes = open_shapes(graph)
    except ModelError as error:
        return _fixed(graph, _cause(error))
    for node in graph.nodes if shapes else ():
        operands = [shapes.get(value.name, value.shape) for value in node.inputs]
        pairs_samples = any(shapes.get(value.name, ()).count(-1) > 1 for value in node.outputs)
        if pairs_samples or -1 in _worked_lengths(node.op, *operands):
            return _fixed(graph, f"{node.layer} works along it")
    return graph


def _worked_lengths(op: Op, x: Shape = (), *others: Shape) -> Iterable[int]:
    """The lengths of the axes along which an operator combines values, or picks them by place."""
    match op:
        case ops.Concat():
            return ()
        case ops.AlongAxis():
            return [x[op.axis]]
        case ops.Reduction():
            return [x[axis] for axis in op.axes]
        case ops.Normalization():
            return x[-1:]
        case ops.Slice():
            return [n for n, span in zip(x, op.spans, strict=True) if not _is_endless(span)]
        case ops.Padding():
            return [n for n, amounts in zip(x, op.amounts, strict=True) if any(amounts)]
        case ops.BatchMatMul():
            return [x[-2 if op.transpose_a else -1]]
        case ops.FullyConnected():
            return others[0]
        case ops.Windowed() | ops.Resize() | ops.DepthShuffle() | ops.BatchShuffle():
            return x[1:]
    return ()


def _is_endless(span: Span) -> bool:
    return span.indices(MAX_TENSOR_ELEMENTS) == range(MAX_TENSOR_ELEMENTS)


def _cause(error: Exception) -> str:
    return str(error).splitlines()[0].rstrip(".")


def _fixed(graph: Graph, cause: str) -> Graph:
    warn(f"The open batch dimension is now fixed at 1 ({cause}). --input-shape sets another size.")
    return close_batch(graph)


def close_batch(graph: Graph) -> Graph:
    """`graph` for a batch of 1 alone."""
    if not graph.open_batch:
        return graph
    return apply_rules(replace(graph, open_batch=frozenset()), [_plain_token])


def keeping_batch_open(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    """Apply a pass that takes shapes to be fixed."""
    graph = close_mixed_batch(graph)
    if not graph.open_batch:
        return transform(graph)
    return for_any_batch(lambda size: transform(with_batch_size(graph, size)))


def with_batch(shape: Shape, size: int) -> Shape:
    return (size, *shape[1:])


def with_batch_size(graph: Graph, size: int, new_ops: Mapping[Node, Op] | None = None) -> Graph:
    """`graph` with its open batch resized, and `new_ops` in place of some nodes' operators."""
    opened = {port: graph.inputs[port].type for port in graph.open_batch}
    old_sizes = {type.shape[:1] for type in opened.values()}

    def visit(node: Node, b: Rewriter) -> tuple[Value, ...]:
        op, inputs = (new_ops or {}).get(node, node.op), list(map(b.mapped, node.inputs))
        shapes = tuple(value.shape for value in inputs)
        if isinstance(op, Opaque) and shapes != op.operand_shapes:
            # It has no shape rule, so the batch is taken to pass through it.
            results = [with_batch(s, size) if s[:1] in old_sizes else s for s in op.result_shapes]
            op = replace(op, operand_shapes=shapes, result_shapes=tuple(results))
        return b.add_many(op, *inputs, like=[value.type for value in node.outputs])

    types = {port: replace(t, shape=with_batch(t.shape, size)) for port, t in opened.items()}
    return rebuild(graph, visit, types)


def open_shapes(graph: Graph) -> dict[str, Shape]:
    """By name, the shapes that vary with the open batch, with -1 for each length that does."""
    if not graph.open_batch:
        return {}
    twins = with_batch_size(graph, 2).by_name
    shapes = {name: _common_shape(v.shape, twins[name].shape) for name, v in graph.by_name.items()}
    return {name: shape for name, shape in shapes.items() if -1 in shape}


def _common_shape(one: Shape, other: Shape) -> Shape:
    return tuple(a if a == b else -1 for a, b in zip(one, other, strict=True))


def _with_shared_tokens(first: Graph, second: Graph) -> tuple[Graph, Graph]:
    """Both graphs without the constants that they repeat for each sample and concatenate.

    Such a token is held once. A select that always picks it broadcasts it against a neighbour.
    """
    concats = ([n for n in graph.nodes if is_a(n, ops.Concat)] for graph in (first, second))
    tokens: dict[Value, Array] = {}
    for one, other in zip(*concats, strict=False):
        tokens.update(_tokens(one, other))

    def visit(node: Node, b: Rewriter) -> tuple[Value, ...]:
        if not is_a(node, ops.Concat) or tokens.keys().isdisjoint(node.inputs):
            return b.reconnect(node).outputs
        neighbour = b.mapped(next(x for x in node.inputs if _stored(x) is None))
        row = b.add(Slice.along(node.op.axis, Span(0, 1), neighbour.rank), neighbour)

        def part(x: Value) -> Value:
            if x not in tokens:
                return b.mapped(x)
            token = b.constant(tokens[x], x.dtype, x.type.quantization)
            return b.add(Select(), token, row, b.constant(True))

        return (b.add(node.op, *map(part, node.inputs), like=node.output.type),)

    return (rebuild(first, visit), rebuild(second, visit)) if tokens else (first, second)


def _tokens(one: Node, other: Node) -> Iterator[tuple[Value, Array]]:
    """The parts of twin concatenations that repeat a constant along the batch, and the constant."""
    has_one_grid = len({x.type.quantization for x in one.inputs}) == 1
    if not has_one_grid or all(_stored(x) is not None for x in one.inputs):
        return
    for x, twin in zip(one.inputs, other.inputs, strict=False):
        data, twin_data = _stored(x), _stored(twin)
        if data is None or twin_data is None or x.rank != twin.rank or x.shape == twin.shape:
            continue
        token = data[tuple(slice(abs(n)) for n in _common_shape(x.shape, twin.shape))]
        if (data == token).all() and (twin_data == token).all():
            yield from ((x, token), (twin, token))


def _stored(value: Value) -> Array | None:
    """The values of a constant, which may have been repeated since."""
    if not is_a(node := value.producer, Broadcast, ops.Tile, Reshape):
        return value.data
    data = _stored(node.input)
    return None if data is None else node.op.results(data)[0]


@rewrite(Select)
def _plain_token(node: Node, b: Rewriter) -> Value | None:
    token, _, condition = node.inputs
    is_always = condition.is_constant and condition.array.all()
    return token if is_always and token.type == node.output.type else None


def _generalize(first: Graph, second: Graph) -> dict[Node, Op]:
    """For each node of `first`, an operator that serves both graphs."""
    twins = dict(zip(first.inputs.values(), second.inputs.values(), strict=True))

    def correspond(one: Value, other: Value) -> bool:
        if one.is_constant and other.is_constant:
            return one.data is other.data or np.array_equal(one.array, other.array, equal_nan=True)
        return twins.get(one) is other

    if len(first.nodes) != len(second.nodes):
        raise _FixedBatchError("the layers vary with it")
    general = {}
    for one, other in zip(first.nodes, second.nodes, strict=True):
        is_alike = (len(one.inputs), len(one.outputs)) == (len(other.inputs), len(other.outputs))
        op = _common_op(one, other) if is_alike else None
        if op is None or not all(map(correspond, one.inputs, _unrepeated(other, one))):
            raise _FixedBatchError(f"{one.layer} varies with it")
        general[one] = op
        twins.update(zip(one.outputs, other.outputs, strict=True))
    if not all(map(correspond, first.outputs.values(), second.outputs.values())):
        raise _FixedBatchError("an output varies with it")
    return general


def _unrepeated(node: Node, twin: Node) -> tuple[Value, ...]:
    """`node`'s operands, with `twin`'s constants where broadcasting makes them the same."""

    def repeats(wide: Value, narrow: Value) -> bool:
        fits = wide.is_constant and narrow.is_constant and narrow.shape == with_batch(wide.shape, 1)
        return fits and bool((wide.array == narrow.array).all())

    if not isinstance(node.op, Binary | Select):
        return node.inputs
    operands = tuple(
        y if repeats(x, y) else x for x, y in zip(node.inputs, twin.inputs, strict=True)
    )
    has_batch = node.op.shapes(*(x.shape for x in operands)) == (node.output.shape,)
    return operands if has_batch else node.inputs


def _common_op(one: Node, other: Node) -> Op | None:
    op: Op = one.op
    if type(op) is not type(other.op):
        return None
    if op == other.op or isinstance(op, Opaque):
        return op
    match other.op:
        case Reshape() if one.output.rank == other.output.rank:
            op = Reshape(_common_shape(one.output.shape, other.output.shape))
        case Slice(spans=spans):
            op = Slice(tuple(map(_open_span, spans, other.input.shape)))
        case Broadcast() if one.output.rank == other.output.rank:
            op = Broadcast(tuple(map(abs, _common_shape(one.output.shape, other.output.shape))))
        case _:
            return None
    return op if _fits(op, one) and _fits(op, other) else None


def _open_span(span: Span, length: int) -> Span:
    return Span() if span.indices(length) == range(length) else span


def _fits(op: Op, node: Node) -> bool:
    try:
        return op.shapes(node.input.shape) == (node.output.shape,)
    except ShapeError:
        return False
