"""Rewrites of loops: making, pruning and unrolling them, and turning sequences into queues."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Builder, Graph, Node, Rewriter, Value, apply_rules, is_a, rewrite
from requant.ir.rewrite import Replacement
from requant.passes.matching import made_by


def inline(
    b: Builder, graph: Graph, known: dict[Value, Value], wanted: Sequence[Value]
) -> list[Value]:
    """Copy the nodes that lead from the `known` values of `graph` to those `wanted`.

    Constants join the known ones, so that a further copy can share them.
    """
    live, needed = set(wanted), []
    for node in reversed(graph.nodes):
        if any(value in live and value not in known for value in node.outputs):
            needed.append(node)
            live.update(node.inputs)
    for value in graph.values():
        if value in live and value.is_constant and value not in known:
            known[value] = b.constant(
                value.array, value.dtype, value.type.quantization, name=value.name
            )
    copies, layer = dict(known), b.layer
    for node in reversed(needed):
        b.layer = node.layer
        like, names = [y.type for y in node.outputs], [y.name for y in node.outputs]
        results = b.add_many(node.op, *(copies[x] for x in node.inputs), like=like, names=names)
        copies |= zip(node.outputs, results, strict=True)
    b.layer = layer
    return [copies[value] for value in wanted]


def _ports(loop: ops.Scan) -> tuple[list[Value], list[Value]]:
    return list(loop.body.inputs.values()), list(loop.body.outputs.values())


def _rows(b: Builder, x: Value, start: int, stop: int) -> Value:
    return b.add(ops.Slice.along(0, ops.Span(start, stop), x.rank), x)


def _is_rows(node: Node | None, start: int, stop: int) -> bool:
    if not is_a(node, ops.Slice):
        return False
    first, *others = node.input.shape
    picked = list(map(ops.Span.indices, node.op.spans, (first, *others)))
    return picked == [range(start, stop), *map(range, others)]


def _as_row(b: Builder, x: Value) -> Value:
    return b.add(ops.Reshape((1, *x.shape)), x)


def _from_row(b: Builder, x: Value) -> Value:
    return b.add(ops.Reshape(x.shape[1:]), x)


@rewrite(ops.Recurrent)
def recurrence_by_scan(node: Node[ops.Recurrent], b: Rewriter) -> Sequence[Value] | None:
    """A fused layer stays one, as the runtimes have a kernel for it."""
    return None if node.op.in_place else node.op.as_scan(b, *node.inputs)


@rewrite(ops.Scan)
def prune_loop(node: Node[ops.Scan], b: Rewriter) -> Sequence[Value] | None:
    """Drop the results that nothing reads, and the operands that only they need."""
    loop, (inputs, _) = node.op, _ports(node.op)
    ports = list(loop.body.outputs.items())
    results = {index for index, value in enumerate(node.outputs) if b.is_used(value)}
    while True:
        body = loop.body.with_outputs(dict(ports[index] for index in sorted(results)))
        read = {*body.outputs.values(), *(x for each in body.nodes for x in each.inputs)}
        operands = {index for index, value in enumerate(inputs) if value in read}
        carries = {index for index in operands | results if index < loop.carries}
        if carries <= results:
            break
        results |= carries
    operands |= carries
    if not operands or (len(operands), len(results)) == (len(inputs), len(ports)):
        return None
    kept = {port: x for index, (port, x) in enumerate(body.inputs.items()) if index in operands}
    pruned = ops.Scan(replace(body, inputs=kept), loop.steps, len(carries))
    found = iter(pruned.apply(b, *(node.inputs[index] for index in sorted(operands))))
    return [next(found) if index in results else y for index, y in enumerate(node.outputs)]


@rewrite(ops.Scan)
def unroll(node: Node[ops.Scan], b: Rewriter) -> Sequence[Value]:
    loop, (inputs, outputs) = node.op, _ports(node.op)
    carried, rows, known = node.inputs[: loop.carries], [], dict[Value, Value]()
    for step in range(loop.steps):
        now = [_rows(b, x, step, step + 1) for x in node.inputs[loop.carries :]]
        known |= zip(inputs, [*carried, *(_from_row(b, x) for x in now)], strict=True)
        results = inline(b, loop.body, known, outputs)
        carried = tuple(results[: loop.carries])
        rows.append([_as_row(b, y) for y in results[loop.carries :]])
    stacked = (b.add(ops.Concat(0), *x) if len(x) > 1 else x[0] for x in zip(*rows, strict=True))
    return [*carried, *stacked]


def unroll_loops(graph: Graph, most_steps: float = math.inf) -> Graph:
    """All the steps share their weights and scales."""

    def is_short(node: Node) -> bool:
        return is_a(node, ops.Scan) and node.op.steps <= most_steps

    @rewrite(ops.Scan)
    def unroll_if_short(node: Node[ops.Scan], b: Rewriter) -> Replacement | None:
        return unroll.apply(node, b) if is_short(node) else None

    return apply_rules(graph, [unroll_if_short]) if any(map(is_short, graph.nodes)) else graph


def has_sequences(node: Node[ops.Scan]) -> bool:
    return max(len(node.inputs), len(node.outputs)) > node.op.carries


def sequences_to_queues(node: Node[ops.Scan], b: Rewriter) -> Sequence[Value]:
    """Carry each sequence as a queue, which loses its first row and gains a last at each step.

    So no shape depends on the step, and no kernel needs an index, which few take in 16 bits.
    """
    loop, (inputs, outputs) = node.op, _ports(node.op)
    operands = list(node.inputs)
    for y in node.outputs[loop.carries :]:
        blank = b.constant(np.zeros((1,) * y.rank), y.dtype, y.type.quantization)
        operands.append(b.add(ops.Broadcast(y.shape), blank))
    inner = Builder(reserved=loop.body.by_name)
    inner.layer = node.layer
    taken = [inner.input(f"carried_{index}", x.type) for index, x in enumerate(operands)]
    queues = taken[loop.carries :]
    heads = [_rows(inner, x, 0, 1) for x in taken[loop.carries : len(inputs)]]
    rests = [_rows(inner, x, 1, loop.steps) for x in queues]
    given = [*taken[: loop.carries], *(_from_row(inner, head) for head in heads)]
    results = inline(inner, loop.body, dict(zip(inputs, given, strict=True)), outputs)
    tails = [*heads, *(_as_row(inner, y) for y in results[loop.carries :])]
    moved = (inner.add(ops.Concat(0), *pair) for pair in zip(rests, tails, strict=True))
    body = ops.finish_body(inner, [*results[: loop.carries], *moved])
    found = ops.Scan(body, loop.steps, len(operands)).apply(b, *operands)
    return found[: loop.carries] + found[len(inputs) :]


@rewrite(ops.Scan)
def queue_to_sequences(node: Node[ops.Scan], b: Rewriter) -> Sequence[Value] | None:
    """A queue that is emptied once is a sequence that is read, and another that is written."""
    loop, (inputs, outputs) = node.op, _ports(node.op)
    index = next((i for i in range(loop.carries) if _is_queue(loop, inputs[i], outputs[i])), None)
    if index is None:
        return None
    queue, join = inputs.pop(index), outputs.pop(index).producer
    assert join is not None
    inner = Builder(reserved=loop.body.by_name)
    inner.layer = node.layer
    known = {x: inner.input(x.name, x.type) for x in inputs}
    head = _as_row(inner, inner.input(queue.name, replace(queue.type, shape=queue.shape[1:])))
    known |= {each.output: head for each in loop.body.users[queue] if each.output is not join.input}
    *results, tail = inline(inner, loop.body, known, [*outputs, join.inputs[1]])
    body = ops.finish_body(inner, [*results, _from_row(inner, tail)])
    operands = list(node.inputs)
    operands.append(operands.pop(index))
    *found, stacked = ops.Scan(body, loop.steps, loop.carries - 1).apply(b, *operands)
    return [*found[:index], stacked, *found[index:]]


def _is_queue(loop: ops.Scan, before: Value, after: Value) -> bool:
    join = made_by(after, ops.Concat)
    if not join or (join.op.axis, len(join.inputs), before.shape[:1]) != (0, 2, (loop.steps,)):
        return False
    users, outputs, rest = loop.body.users, loop.body.outputs.values(), join.input
    heads = [each for each in users[before] if each is not rest.producer]
    is_shift = rest.producer in users[before] and _is_rows(rest.producer, 1, loop.steps)
    is_private = (users[rest], users[after]) == ((join,), ()) and rest is not join.inputs[1]
    leaves_once = [each for each in outputs if each in (before, rest, after)] == [after]
    return is_shift and is_private and leaves_once and all(_is_rows(each, 0, 1) for each in heads)


def tidy_loops(graph: Graph) -> Graph:
    """The loops of a file, without what only served to spell them."""
    has_loops = any(is_a(node, ops.Scan) for node in graph.nodes)
    return apply_rules(graph, [queue_to_sequences, prune_loop]) if has_loops else graph
