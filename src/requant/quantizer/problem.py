"""Everything that decides how one graph is quantized."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from requant import ops
from requant.ir import DType, Graph, Node, Value
from requant.options import QuantizeOptions
from requant.quantizer.description import Description
from requant.quantizer.layers import LayerTypes
from requant.quantizer.rules import share_scale
from requant.quantizer.statistics import Statistics
from requant.solver import Anchor, Candidate, Constraint, Interval, Range, Scheme

_HUGE_SCALE = 2.0**100


@dataclass(frozen=True, eq=False)
class Problem:
    """Vary it with `dataclasses.replace`, and solve again."""

    graph: Graph
    """In float, simplified and legalized."""

    description: Description
    options: QuantizeOptions

    trained: Mapping[str, ops.FakeQuant] = field(default_factory=dict)
    """The grids that constants were trained on, by name. The constants lie on them already."""

    statistics: Statistics = field(default_factory=dict)

    types: Mapping[str, LayerTypes] = field(default_factory=dict)
    """The layers that depart from the options, by `layer_name`."""

    facts: tuple[Constraint, ...] = ()
    """What refinement proposes, and what a recipe demands."""

    def observed(self, value: Value) -> Interval:
        """The range of a tensor's values: the whole line where nothing is known."""
        if value.is_constant:
            values = value.array if value.array.size else value.array.sum()
            return Interval(float(values.min()), float(values.max()))
        statistics = self.statistics.get(value.name)
        return statistics.range if statistics else Interval()

    def range_of(self, value: Value, anchor: Anchor) -> Range:
        """What was observed, as a fact."""
        if value.is_constant:
            return Range(anchor, *self.observed(value), why="its values span this")
        seen = self.statistics.get(value.name)
        why = seen.origin if seen else "it had no samples"
        return Range(anchor, *self.observed(value), why=why)

    def follows(self, node: Node) -> bool:
        """Whether a node's results take their scale from its operands."""
        return self.description.rules.find(node.op) is share_scale

    def limits_scale(self, node: Node, types: LayerTypes) -> bool:
        """Whether some scale is too large for a kernel that a node has."""
        return self.description.limits.declines(node, *types, scale=_HUGE_SCALE) is not None

    @cached_property
    def candidates(self) -> Mapping[DType, Candidate]:
        """How the target stores each activation type under the options, the one asked for first."""
        options, storage = self.options, self.description.storage
        candidates = {}
        for dtype in sorted(storage, key=lambda dtype: dtype is not options.activations):
            own = storage[dtype].activations
            candidates[dtype] = replace(
                own,
                scheme=Scheme.SYMMETRIC if options.symmetric else own.scheme,
                power_of_two=options.power_of_two or own.power_of_two,
            )
        return candidates
