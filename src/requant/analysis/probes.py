"""Gathering one layer's figures, a batch of samples at a time."""

from collections.abc import Mapping, Sequence

import numpy as np

from requant import ops, prims
from requant.analysis.figures import LayerFigures
from requant.analysis.inventory import count_macs, weight_bytes
from requant.analysis.isolation import Isolated, isolate, original_of
from requant.analysis.spread import ValueObserver, code_range
from requant.analysis.weights import CONVERSIONS, are_refitted, channel_reach, weights_of
from requant.ir import Array, Batch, Graph, Node, Op, Value
from requant.quantizer.relevance import unsaturated
from requant.runtime.fidelity import Energy
from requant.runtime.ports import laid_out, real, stored
from requant.runtime.runner import Runner
from requant.solver import Interval

Twins = Mapping[Value, Value]
Gains = Mapping[Value, Array]
"""For each value that equalization has rescaled, the factor on its channels."""


class LayerObserver:
    """The running figures of one result of the quantized model."""

    def __init__(
        self, value: Value, reference: Graph, quantized: Runner, twins: Twins, gains: Gains
    ) -> None:
        self.value, self._graph = value, quantized.graph
        self._twins, self._gains = twins, gains
        self._total = self._own = self._rounding = Energy()
        self._values = ValueObserver(value)
        self._heeded = _heeded(value, twins[value], reference)
        layer = isolate(value, twins)
        original = original_of(layer, twins) if layer else None
        self._layer = layer or Isolated((), (value.producer,) if value.producer else (), value)
        self._original = original.graph() if original else None
        if original:
            self._runtime = Runner(self._layer.graph(), quantized.arithmetic, threads=1)

    def add(self, wanted: Batch, found: Batch) -> None:
        """Each model's real values, by the names of the quantized one's tensors."""
        value = self.value
        ideal, actual = self._ideal(wanted[value.name]), found[value.name]
        self._total += Energy.between(ideal, actual)
        self._rounding += Energy.between(ideal, real(stored(ideal, value.type), value.type))
        self._values.add(ideal, actual)
        if self._original:
            self._own += self._alone(self._original, wanted)

    def _alone(self, original: Graph, wanted: Batch) -> Energy:
        """Both forms of the layer get the same inputs: the float model's, rounded to codes."""
        value, codes, floats = self.value, {}, {}
        for operand in self._layer.operands:
            gain, twin = self._gain(operand), self._twins[operand]
            rounded = codes[operand.name] = stored(wanted[operand.name] * gain, operand.type)
            floats[twin.name] = laid_out(real(rounded, operand.type) / gain, twin.shape)
        (actual,) = self._runtime.run(codes).values()
        ideal = self._ideal(laid_out(_evaluate(original, floats), value.shape))
        return Energy.between(ideal, real(actual, value.type))

    def _ideal(self, floats: Array) -> Array:
        return np.asarray((floats * self._gain(self.value)).clip(*self._heeded))

    def _gain(self, value: Value) -> Array:
        return self._gains.get(value, np.ones((), np.float32))

    def figures(self) -> LayerFigures:
        value, twin, seen = self.value, self._twins[self.value], self._values
        nodes, total = self._layer.nodes, self._total
        main = _main_node(nodes, twin)
        weights = weights_of(main) if main else None
        weight_grid = weights.type.quantization if weights else None
        users = self._graph.users[value]
        return LayerFigures(
            name=_name(value, twin),
            layer=twin.producer.layer if twin.producer else twin.name,
            reads=tuple(_name(each, self._twins[each]) for each in self._layer.operands),
            operator=_operator(main, twin),
            dtype=str(value.dtype),
            shape=value.shape,
            sqnr_db=total.sqnr_db,
            own_sqnr_db=self._own_sqnr_db(),
            rounding_sqnr_db=self._rounding.sqnr_db if value.is_quantized else None,
            shift_share=seen.shift_energy / total.noise if total.noise else 0.0,
            clipped=seen.clipped,
            codes_used=seen.codes_used,
            range=code_range(value),
            observed=seen.observed,
            channel_spread=seen.channel_spread,
            is_output=value in self._graph.outputs.values(),
            joins=next((node.layer for node in users if isinstance(node.op, ops.Concat)), None),
            keeps_scale=main is not None and _keeps_scale(main, value),
            weight_dtype=str(weights.dtype) if weights else None,
            weight_scales=len(weight_grid.scales) if weight_grid else 0,
            weight_bytes=sum(map(weight_bytes, nodes)),
            macs=sum(map(count_macs, nodes)),
            is_refitted=bool(main and twin.producer and are_refitted(main, twin.producer)),
            histogram=seen.histogram(),
            weight_ranges=tuple(channel_reach(main, weights).tolist()) if main and weights else (),
        )

    def _own_sqnr_db(self) -> float | None:
        if self.value.producer is None:
            return self._rounding.sqnr_db
        if not self._original or (self._own.noise and not self._total.signal):
            return None  # a result that is zero throughout has no ratio to speak of
        # Its noise is set against the true signal, which a clipped operand may have shrunk.
        return Energy(self._total.signal, self._own.noise).sqnr_db


def _heeded(value: Value, twin: Value, reference: Graph) -> Interval:
    """To clip what lies beyond does no harm: every reader, such as a sigmoid, saturates there."""
    readers, ends = reference.users[twin], code_range(value)
    if not (readers and ends) or twin in reference.outputs.values():
        return Interval()
    needed = (unsaturated(reader, value.dtype.bits) for reader in readers)
    return Interval.hull([Interval(*ends), *needed])


def _evaluate(graph: Graph, batch: Batch) -> Array:
    """The only output of a float graph, for each sample."""
    samples = (dict(zip(batch, each, strict=True)) for each in zip(*batch.values(), strict=True))
    with np.errstate(all="ignore"):
        return np.stack([y for each in samples for y in ops.evaluate(graph, each).values()])


def _main_node(nodes: Sequence[Node], twin: Value) -> Node | None:
    """Of the nodes that make up a layer, the one that does its work."""

    def work(node: Node) -> tuple[int, bool, bool]:
        is_original = twin.producer is not None and type(node.op) is type(twin.producer.op)
        return count_macs(node), not isinstance(node.op, CONVERSIONS), is_original

    return max(nodes, key=work, default=None)


def _operator(main: Node | None, twin: Value) -> str:
    """A lowered graph's primitives would mean little to the user."""
    if main is None:
        return "Input"
    op: Op = twin.producer.op if twin.producer and prims.is_primitive(main.op) else main.op
    return op.name


def _keeps_scale(main: Node, value: Value) -> bool:
    grids = [operand.type.quantization for operand in main.inputs[:1]]
    return value.is_quantized and grids == [value.quantization]


def _name(value: Value, twin: Value) -> str:
    """A Q/DQ pair or a requantize has no name that the user would know, but what it reads has."""
    match value.producer:
        case Node(op=ops.FakeQuant()):
            return twin.name
        case Node(op=ops.Quantize(), inputs=(x,)) if x.is_quantized and value.name != twin.name:
            return f"{twin.name} (as {value.name})"
    return value.name
