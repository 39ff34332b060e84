"""A target's limits as a table, and the one driver that legalizes a graph with them.

As in MLIR's dialect conversion, the table says which nodes are illegal, and only those are
rewritten. The first limit that a node breaks decides: its cure is tried, and then the table's
decompositions. For a node that stays illegal, that limit's reason is the refusal.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from functools import partial

import numpy as np

from requant import ops
from requant.ir import (
    DType,
    Graph,
    Node,
    Op,
    Quantization,
    Rewriter,
    Rule,
    TensorType,
    Value,
    apply_rules,
    is_a,
    rewrite,
)
from requant.ir.graph import OpT
from requant.ir.rewrite import Replacement, Rewrite
from requant.legalize.arithmetic import ARITHMETIC_RULES
from requant.passes.batch import keeping_batch_open
from requant.support.errors import Refusal

Families = type[Op] | tuple[type[Op], ...]

_MODEST_SCALE = 2.0**-24


class Phase(Flag):
    """When a limit counts."""

    CHOOSING = auto()
    """Before calibration, as types are chosen. A limit of this phase alone marks a kernel that
    requant avoids, yet leaves in others' models."""

    FINISHED = auto()
    """In a graph that is about to be written. Only then are scales and codes known."""

    BOTH = CHOOSING | FINISHED


class Limit:
    """One thing that a target cannot do. In `why`, {dtype} stands for the type of the data.

    Before calibration, `breaks` sees a layer as it would be quantized, and `cure` the float one.
    A layer that is not cured then gets what breaks no limit: one weight scale, other types, or
    float.
    """

    def __init__(
        self,
        families: type[OpT] | tuple[type[OpT], ...],
        breaks: Callable[[Node[OpT]], object],
        why: str,
        cure: Rewrite[OpT] | None = None,
        phase: Phase = Phase.BOTH,
    ) -> None:
        classes = families if isinstance(families, tuple) else (families,)
        self.families: tuple[type[Op], ...] = classes
        self.breaks: Callable[[Node], bool] = lambda n: is_a(n, *classes) and bool(breaks(n))
        self.why, self.phase = why, phase
        self.cure = None if cure is None else rewrite(*classes)(cure).apply

    def where(self, condition: Callable[[Node], object]) -> "Limit":
        """This limit, for the nodes that also meet a condition."""

        def breaks(node: Node) -> object:
            return self.breaks(node) and condition(node)

        return Limit(self.families, breaks, self.why, self.cure, self.phase)


def during(phase: Phase, *limits: Limit) -> list[Limit]:
    """`limits`, for one phase only."""
    return [Limit(x.families, x.breaks, x.why, x.cure, x.phase & phase) for x in limits]


@dataclass(frozen=True)
class Limits:
    """A target's table."""

    rows: Sequence[Limit]

    decompositions: Sequence[Rule] = ()
    """Exact rewrites to try on any illegal node. Before calibration, `ARITHMETIC_RULES` follow."""

    cleanups: Sequence[Rule] = ()
    """Rewrites for any node, legal or not."""

    prepare: Callable[[Graph], Graph] = lambda graph: graph
    """A pass that comes first, for what concerns the whole graph."""

    accelerator: "Limits | None" = None
    """A stricter table, which is met where it can be. Nothing is refused for breaking it."""

    _rows_by_op: dict[tuple[type[Op], Phase], list[Limit]] = field(
        default_factory=dict, init=False, repr=False
    )

    def cure(self, graph: Graph, activations: DType, layers: Container[str]) -> Graph:
        """Rewrite only some layers of a legal float graph, which are to get other `activations`."""
        curing = self._curing(activations)

        @rewrite(Op)
        def chosen(node: Node, b: Rewriter) -> Replacement | None:
            return curing.apply(node, b) if node.layer in layers else None

        return keeping_batch_open(graph, partial(apply_rules, rules=[chosen]))

    def legalize(self, graph: Graph, activations: DType | None = None) -> Graph:
        """Rewrite a float graph that is to get `activations` or, without them, a finished one."""
        tables = filter(None, (self.accelerator, self))
        rules = [*self.cleanups, *(table._curing(activations) for table in tables)]
        if activations is None:  # Until then, a body is quantized as a graph of its own.
            rules.append(_within_loops(rules))
        return keeping_batch_open(self.prepare(graph), partial(apply_rules, rules=rules))

    def refusals(self, graph: Graph) -> list[Refusal]:
        """The layers of a finished graph that are illegal as they stand."""
        return list(dict.fromkeys(self._refusals(graph, Phase.FINISHED)))

    def _refusals(self, graph: Graph, phase: Phase) -> Iterator[Refusal]:
        for node in graph.nodes:
            if why := self.why(node, phase):
                yield Refusal(node.layer, node.op.name, why)
            elif is_a(node, ops.Nesting):
                # A body that is written back as it came meets only the limits of the kernels.
                inner = Phase.BOTH if isinstance(node.op, ops.Opaque) else phase
                for body in node.op.bodies:
                    yield from self._refusals(body, inner)

    def declines(
        self,
        node: Node,
        activations: DType,
        weights: DType = DType.INT8,
        *,
        per_channel: bool = False,
        scale: float = _MODEST_SCALE,
    ) -> str | None:
        """Why a float layer should not be given these types, and activations of this scale."""
        if is_a(node, ops.Scan) and activations.is_float:
            return next(
                filter(None, (self.declines(n, activations) for n in node.op.body.nodes)), None
            )
        return self.why(_quantized(node, activations, weights, per_channel, scale), Phase.CHOOSING)

    def why(self, node: Node, phase: Phase = Phase.FINISHED) -> str | None:
        """The reason of the first limit that a node breaks; None if it is legal."""
        limit = self._first_broken(node, phase)
        return limit.why.format(dtype=data_type(node)) if limit else None

    def _first_broken(self, node: Node, phase: Phase) -> Limit | None:
        key = type(node.op), phase
        if key not in self._rows_by_op:
            own = (row for row in self.rows if _applies(row, node.op))
            self._rows_by_op[key] = [row for row in own if phase in row.phase]
        return next((row for row in self._rows_by_op[key] if row.breaks(node)), None)

    def _curing(self, activations: DType | None) -> Rule:
        decompositions = (*self.decompositions, *(ARITHMETIC_RULES if activations else ()))

        def broken_by(node: Node) -> Limit | None:
            if activations is None:
                return self._first_broken(node, Phase.FINISHED)
            return self._first_broken(_quantized(node, activations), Phase.CHOOSING)

        def attempts(limit: Limit, node: Node, b: Rewriter) -> Iterator[Replacement | None]:
            if limit.cure:
                yield limit.cure(node, b)
            for rule in decompositions:
                first = len(b.nodes)
                found = rule.apply(node, b) if isinstance(node.op, rule.ops) else None
                # It must bring in no illegal arithmetic: one layer in float is better than several.
                new = (n for n in b.nodes[first:] if not is_a(n, ops.Movement, type(node.op)))
                yield None if any(map(broken_by, new)) else found

        @rewrite(Op)
        def cure(node: Node, b: Rewriter) -> Replacement | None:
            limit = broken_by(node)
            return next(filter(None, attempts(limit, node, b)), None) if limit else None

        return cure


def _applies(limit: Limit, op: Op) -> bool:
    """A loop is no kernel, and any target can unroll it. Its body is what must be legal."""
    return (
        ops.Scan in limit.families if isinstance(op, ops.Scan) else isinstance(op, limit.families)
    )


def _within_loops(rules: Sequence[Rule]) -> Rule:
    @rewrite(ops.Scan)
    def rewrite_body(node: Node[ops.Scan], b: Rewriter) -> Replacement | None:
        body = apply_rules(node.op.body, rules)
        is_same = body.nodes == node.op.body.nodes
        return None if is_same else replace(node.op, body=body).apply(b, *node.inputs)

    return rewrite_body


def _quantized(
    node: Node,
    activations: DType,
    weights: DType = DType.INT8,
    per_channel: bool = False,
    scale: float = _MODEST_SCALE,
) -> Node:
    """A float node as it would be once quantized. Its shapes and types are right, its codes 0."""
    if activations.is_float:
        return node

    def retyped(value: Value, dtype: DType, grid: Quantization) -> Value:
        if value.dtype is not DType.FLOAT32:
            return value
        codes = np.broadcast_to(np.int8(0), value.shape) if value.is_constant else None
        return Value(value.name, TensorType(dtype, value.shape, grid), value.producer, codes)

    grid = Quantization.per_tensor(scale)
    formats = [(operand_type(node, index, activations), grid) for index in range(len(node.inputs))]
    if isinstance(node.op, ops.Weighted):
        axis, weight_grid = node.op.channel_axis, grid
        if per_channel:
            weight_grid = Quantization.per_channel([scale] * node.inputs[1].shape[axis], axis)
        bias = DType.INT64 if activations is DType.INT16 else DType.INT32
        formats[1:] = (weights, weight_grid), (bias, grid)
    inputs = (retyped(value, *each) for value, each in zip(node.inputs, formats, strict=False))
    outputs = (retyped(value, activations, grid) for value in node.outputs)
    return Node(node.op, tuple(inputs), tuple(outputs), node.layer)


def operand_type(node: Node, index: int, activations: DType) -> DType:
    """The int16 PRELU kernels read their slopes as int8, whatever the file says."""
    is_slopes = isinstance(node.op, ops.Prelu) and index == 1
    return DType.INT8 if is_slopes and not activations.is_float else activations


def data_type(node: Node) -> DType:
    return node.input.dtype if node.inputs else DType.FOREIGN


def always(node: Node) -> bool:
    return True


def has_computed_parameters(node: Node) -> bool:
    return not all(operand.is_constant for operand in node.inputs[1:])


def rank_limit(families: Families, most: int) -> Limit:
    def is_over(node: Node) -> bool:
        return any(value.rank > most for value in node.inputs + node.outputs)

    return Limit(families, is_over, f"takes at most {most} dimensions")
