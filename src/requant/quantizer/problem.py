"""Everything that decides how one graph is quantized: target, options and statistics."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from requant import ops
from requant.ir import DType, Graph, Node, Registry, Value
from requant.legalize import Limits
from requant.options import QuantizeOptions
from requant.quantizer.calibration import Statistics
from requant.quantizer.rules import LayerTypes, ScaleRule, share_scale
from requant.solver import Anchor, Candidate, Constraint, Interval, Range, Scheme


@dataclass(frozen=True)
class Storage:
    """How a target holds the layers of one activation type."""

    activations: Candidate
    bias: DType = DType.INT32
    accumulator_bits: int = 32


INT8_STORAGE = Storage(Candidate(DType.INT8, Scheme.ASYMMETRIC))
INT16_STORAGE = Storage(Candidate(DType.INT16, Scheme.SYMMETRIC), DType.INT64, 48)


@dataclass(frozen=True)
class Description:
    name: str

    like: str
    """The arithmetic that the executor uses to stand in for the target."""

    limits: Limits

    rules: Registry[ScaleRule]

    storage: Mapping[DType, Storage] = field(
        default_factory=lambda: {DType.INT8: INT8_STORAGE, DType.INT16: INT16_STORAGE}
    )
    """By the activation types that a user can ask for."""

    weights: tuple[DType, ...] = (DType.INT8,)

    min_channel_ratio: float = 0.0
    """The least that a channel's weight scale may be, as a share of the layer's largest."""

    fuses_casts: bool = False
    """Whether it joins a cast of plain integers to the quantize after it, needing no table."""

    costs: Mapping[DType, float] = field(
        default_factory=lambda: {DType.INT8: 1, DType.INT16: 2, DType.FLOAT32: 10}
    )
    """Roughly how long a layer takes in each type."""

    runs_in_litert: bool = False
    """Whether LiteRT runs its integer graphs as they are."""

    fast_path: Limits | None = None
    """What its runtime's fast kernels take, with decompositions for other integer layers."""

    def on_fast_path(self, graph: Graph, options: QuantizeOptions) -> Graph:
        """An integer graph in the operators that run fastest.

        Options that restrict types or scales are for other hardware, which wants the plain ones.
        """
        restrictions = options.per_tensor, options.symmetric, options.power_of_two
        if self.fast_path is None or options.integer_only or any(restrictions):
            return graph
        return self.fast_path.legalize(graph)

    def declines(self, node: Node, types: LayerTypes) -> str | None:
        """Why a float node has no kernel at these types, which may be float; None if it has one."""
        if isinstance(node.op, ops.Opaque) and not types.activations.is_float:
            return "requant has no integer form of it"
        return self.limits.declines(node, *types)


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

    port_types: Mapping[str, DType] = field(default_factory=dict)
    """The inputs and outputs that have a type of their own, by the tensor's name."""

    facts: tuple[Constraint, ...] = ()
    """What refinement proposes, and what a recipe demands."""

    loops: Mapping[str, ops.Scan] = field(default_factory=dict)
    """The integer form of each loop, by `layer_name`."""

    @property
    def loop_type(self) -> Literal[DType.INT8, DType.INT16]:
        """The widest that the target has."""
        return DType.INT16 if DType.INT16 in self.description.storage else DType.INT8

    def observed(self, value: Value) -> Interval:
        """The range of a tensor's values: the whole line where nothing is known."""
        if value.is_constant:
            values = value.array if value.array.size else value.array.sum()
            return Interval(float(values.min()), float(values.max()))
        statistics = self.statistics.get(value.name)
        return statistics.range if statistics else Interval()

    def without_held_out(self) -> "Problem":
        """With the statistics of only those samples that may be fitted on."""
        statistics = {name: each.fitting or each for name, each in self.statistics.items()}
        return replace(self, statistics=statistics)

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
