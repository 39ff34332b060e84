"""The form in which a runtime's kernels are described, and what follows from a description."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from requant import ops
from requant.ir import DType, Graph, Node, Op, Rule, apply_rules
from requant.legalize import where_declined
from requant.legalize.arithmetic import ARITHMETIC_RULES
from requant.legalize.tflite import SPELLING_RULES, pad_before_average_pool
from requant.passes.batch import keeping_batch_open
from requant.passes.io_types import narrow_indices
from requant.passes.movement import drop_if_type_stays, merge_reshapes
from requant.support.diagnostics import note
from requant.support.errors import Refusal

Families = type[Op] | tuple[type[Op], ...]


class Use(NamedTuple):
    """A node, with the types that its data and its weights have or are to get."""

    node: Node
    data: DType
    weights: DType

    @property
    def is_quantized(self) -> bool:
        """Whether the data are codes, as against floats or plain integers."""
        x = self.node.input
        return x.is_quantized or (x.dtype.is_float and self.data.is_integer)


@dataclass(frozen=True)
class Limit:
    """A case that the kernels of some operators do not take."""

    ops: Families
    applies: Callable[[Use], object]
    why: str
    still_runs: bool = False
    """The kernel is there but unsound: we never choose it, yet leave it in others' models."""


def rank_limit(families: Families, most: int) -> Limit:
    def is_over(use: Use) -> bool:
        return any(value.rank > most for value in use.node.inputs + use.node.outputs)

    return Limit(families, is_over, f"takes at most {most} dimensions")


@dataclass(frozen=True)
class Kernels:
    runtime: str
    types: Mapping[Families, frozenset[DType]]
    """The types of data that operators take. The first entry that covers an operator holds."""
    limits: Sequence[Limit]
    exact_rules: Sequence[Rule]
    """Ways round what it declines that hold for codes as for floats."""
    needs_stored_shape: Families = ()
    """Operators whose result's shape must be a constant, and so cannot follow an open batch."""
    takes_int64: bool = True

    def declines(self, node: Node, activations: DType, weights: DType = DType.INT8) -> str | None:
        """Why a float node should not be given these types. Any other keeps those that it has."""
        is_real = bool(node.inputs) and node.input.dtype is DType.FLOAT32
        use = Use(node, activations, weights) if is_real else _as_it_is(node)
        return next(self._objections(use, choosing=is_real), None)

    def legalize(self, graph: Graph, activations: DType) -> Graph:
        """Spell a float graph in operators that have kernels for `activations`, where it can be."""
        rules = where_declined(
            (*self.exact_rules, *ARITHMETIC_RULES), lambda node: self.declines(node, activations)
        )
        return _rewrite(self._with_own_indices(graph), (pad_before_average_pool, *rules))

    def fit(self, graph: Graph) -> Graph:
        """Spell a finished graph, float or integer, in kernels that exist. Its values stay."""
        graph = self._with_own_indices(graph)
        graph = _rewrite(graph, (*SPELLING_RULES, *where_declined(self.exact_rules, self._refuses)))
        if graph.open_batch and any(isinstance(n.op, self.needs_stored_shape) for n in graph.nodes):
            note(f"The batch is fixed at 1, as {self.runtime} cannot compute shapes as it runs.")
            return replace(graph, open_batch=frozenset())
        return graph

    def refusals(self, graph: Graph) -> list[Refusal]:
        """The layers of a finished graph that cannot run, even when it is fitted."""
        nodes = self.fit(graph).nodes
        found = (Refusal(n.layer, n.op.name, why) for n in nodes if (why := self._refuses(n)))
        return list(dict.fromkeys(found))

    def _with_own_indices(self, graph: Graph) -> Graph:
        return graph if self.takes_int64 else narrow_indices(graph)

    def _refuses(self, node: Node) -> str | None:
        return next(self._objections(_as_it_is(node), choosing=False), None)

    def _objections(self, use: Use, choosing: bool) -> Iterator[str]:
        op = use.node.op
        types = next((types for kinds, types in self.types.items() if isinstance(op, kinds)), ())
        if use.data not in types:
            yield f"{self.runtime} has no {use.data} kernel for it"
        for limit in self.limits:
            if (
                isinstance(op, limit.ops)
                and (choosing or not limit.still_runs)
                and limit.applies(use)
            ):
                yield f"{self.runtime} {limit.why}"


def _as_it_is(node: Node) -> Use:
    data = node.input.dtype if node.inputs else DType.FOREIGN
    return Use(node, data, node.inputs[1].dtype if isinstance(node.op, ops.Weighted) else data)


def _rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    tidied = (*rules, merge_reshapes, drop_if_type_stays)
    return keeping_batch_open(graph, lambda sized: apply_rules(sized, tidied))
