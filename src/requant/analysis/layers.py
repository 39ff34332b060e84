"""The error of each layer: what has accumulated by then, and what it adds by itself."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from requant import ops, prims
from requant.analysis.blame import sqnrs_at_outputs
from requant.analysis.figures import LayerFigures, ValueObserver, code_range
from requant.analysis.inventory import has_codes, weight_bytes
from requant.analysis.matching import Isolated, isolate, match_values, original_of
from requant.analysis.weights import (
    CONVERSIONS,
    GainFit,
    are_refitted,
    are_unrelated,
    channel_reach,
    rescaled_values,
    weights_of,
)
from requant.data import Samples
from requant.ir import Array, Batch, Graph, Node, Op, State, Value
from requant.quantizer.costs import count_macs
from requant.quantizer.measurement import Gauge
from requant.quantizer.relevance import unsaturated
from requant.runtime.base import RuntimeFactory, laid_out, pair_ports, real, stored
from requant.runtime.fidelity import Energy, ModelPair
from requant.runtime.graph import GraphRuntime
from requant.runtime.observers import tap
from requant.runtime.streams import streamed
from requant.solver import Interval
from requant.support.diagnostics import progress, warn

_VALUES_IN_ALL = 2**25
_VALUES_AT_ONCE = 2**23
_FEWEST_SAMPLES, _MOST_SAMPLES = 8, 256
_MOST_TO_FOLLOW = 64
_MOST_SUSPECTS = 256

_Reader = Callable[[str], Iterator[tuple[Batch, Batch]]]
"""Under a title, it gives both models' real values, by the names of the quantized one's tensors."""

Twins = Mapping[Value, Value]
Gains = Mapping[Value, Array]
"""For each value that equalization has rescaled, the factor on its channels."""


def measure_layers(
    reference: Graph,
    load: RuntimeFactory,
    quantized: GraphRuntime,
    states: Sequence[State],
    samples: Samples,
) -> tuple[tuple[LayerFigures, ...], int]:
    """The figures of each layer that has a twin, and the number of samples behind them."""
    # A variable's ports must show, as they may have the names of tensors that are tapped.
    graph = replace(quantized.graph, states=tuple(states)).with_state_as(variables=False)
    reference = reference.with_state_as(variables=False)
    inputs = pair_ports(reference.input_types, quantized.inputs, "inputs")
    matched = match_values(reference, graph, inputs)
    if are_unrelated(matched):
        warn(
            "The two models' weights are unrelated, so the figures for layers mean little. "
            "Compare a model with the one that it was made from."
        )
    comparable = {v: twin for v, twin in matched.items() if _is_real(v) and _is_real(twin)}
    results = [value for value in comparable if _is_result(graph, value)]
    if not results:
        return (), 0
    twins = {
        value: _as_trained(reference, twin) if value.is_quantized else twin
        for value, twin in comparable.items()
        if value.producer is None
    }
    twins |= {value: comparable[value] for value in results if value.producer}

    names = {value.name: twin.name for value, twin in twins.items()}
    tapped = GraphRuntime(tap(graph, names), quantized.arithmetic, threads=quantized.threads)
    original = streamed(load(tap(reference, names.values())), reference.states)
    pair = ModelPair(original, streamed(tapped, graph.states), names)
    per_sample = sum(value.type.size for value in twins)
    some = samples.spread(min(max(_VALUES_IN_ALL // per_sample, _FEWEST_SAMPLES), _MOST_SAMPLES))
    read = partial(_read, pair, some, max(_VALUES_AT_ONCE // per_sample, 1))

    rescaled = twins.keys() & rescaled_values(graph, comparable)
    gains = _fit_gains(read, {v: GainFit(_heeded(v, twins[v], reference)) for v in rescaled})
    observers = [LayerObserver(value, reference, quantized, twins, gains) for value in results]
    for wanted, actual in read("Comparing layers"):
        for observer in observers:
            observer.add(wanted, actual)
    figures = [each.figures() for each in observers]
    if reference.nodes and not has_codes(reference):
        count = min(max(_VALUES_AT_ONCE // per_sample, 2), _MOST_TO_FOLLOW)
        # An error can be followed through a state only from each step to the next.
        few = samples[:count] if reference.states else samples.spread(count)
        ((wanted, _),) = pair.on(few, count)
        measured = (i for i, each in enumerate(figures) if each.own_sqnr_db is not None)
        suspects = sorted(measured, key=lambda i: figures[i].own_sqnr_db or 0)[:_MOST_SUSPECTS]
        errors = [observers[i].own_error(wanted, figures[i].is_refitted) for i in suspects]
        gauge = Gauge(reference, samples, quantized.threads)
        scales = {twin: max(v.quantization.scales) for v, twin in twins.items() if v.is_quantized}
        costs = sqnrs_at_outputs(reference, errors, scales, few, gauge, quantized.threads)
        for i, sqnr in zip(suspects, costs, strict=True):
            figures[i] = replace(figures[i], output_sqnr_db=sqnr)
    return tuple(figures), len(some.rows)


def _is_real(value: Value) -> bool:
    return value.type.size > 0 and (value.dtype.is_float or value.is_quantized)


def _as_trained(graph: Graph, x: Value) -> Value:
    """What a trained range clips off an input, the float model never sees either."""
    match graph.users[x]:
        case (Node(op=ops.FakeQuant()) as trained,):
            return trained.output
    return x


def _is_result(graph: Graph, value: Value) -> bool:
    """Whether it is worth a row: a float on its way into codes, or just out of them, is not."""
    node, users = value.producer, graph.users[value]
    if value.is_quantized:
        return True
    if node is None or (users and all(isinstance(user.op, CONVERSIONS) for user in users)):
        return False
    if isinstance(node.op, ops.FakeQuant) and node.input.producer:
        node = node.input.producer
    return not isinstance(node.op, ops.Dequantize)


def _read(
    pair: ModelPair, samples: Samples, size: int, title: str
) -> Iterator[tuple[Batch, Batch]]:
    with progress(title, len(samples)) as advance:
        for both in pair.on(samples, size):
            yield both
            advance(size)


def _fit_gains(read: _Reader, fits: Mapping[Value, GainFit]) -> dict[Value, Array]:
    if fits:
        for wanted, actual in read("Finding rescaled channels"):
            for value, fit in fits.items():
                fit.add(wanted[value.name], actual[value.name])
    return {value: gains for value, fit in fits.items() if (gains := fit.solve()) is not None}


class LayerObserver:
    """The running figures of one result of the quantized model."""

    def __init__(
        self, value: Value, reference: Graph, quantized: GraphRuntime, twins: Twins, gains: Gains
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
            self._runtime = GraphRuntime(self._layer.graph(), quantized.arithmetic, threads=1)

    def add(self, wanted: Batch, found: Batch) -> None:
        """Each model's real values, by the names of the quantized one's tensors."""
        value = self.value
        ideal, actual = self._ideal(wanted[value.name]), found[value.name]
        self._total += Energy.between(ideal, actual)
        self._rounding += Energy.between(ideal, real(stored(ideal, value.type), value.type))
        self._values.add(ideal, actual)
        if self._original:
            self._own += Energy.between(*self._alone(self._original, wanted))

    def own_error(self, wanted: Batch, is_refitted: bool) -> tuple[Value, Array]:
        """The float model's tensor, and what this layer adds to it.

        Refitted weights depart on purpose, to cancel earlier errors, so only rounding counts. So
        too between rescaled channels, where the doubt in the fitted gains would pass for error.
        """
        value, twin = self.value, self._twins[self.value]
        is_rescaled = not self._gains.keys().isdisjoint((value, *self._layer.operands))
        if self._original and not (is_refitted or is_rescaled):
            ideal, actual = self._alone(self._original, wanted)
        else:
            ideal = self._ideal(wanted[value.name])
            actual = real(stored(ideal, value.type), value.type)
        error = np.nan_to_num((actual - ideal) / self._gain(value), posinf=0, neginf=0)
        return twin, laid_out(error.astype(np.float32), twin.shape)

    def _alone(self, original: Graph, wanted: Batch) -> tuple[Array, Array]:
        """Both forms of the layer get the same inputs: the float model's, rounded to codes."""
        value, codes, floats = self.value, {}, {}
        for operand in self._layer.operands:
            gain, twin = self._gain(operand), self._twins[operand]
            rounded = codes[operand.name] = stored(wanted[operand.name] * gain, operand.type)
            floats[twin.name] = laid_out(real(rounded, operand.type) / gain, twin.shape)
        (actual,) = self._runtime.run(codes).values()
        ideal = self._ideal(laid_out(_evaluate(original, floats), value.shape))
        if ends := code_range(value):
            # To clip what only the operands' rounding has pushed out of range does no harm.
            true = self._ideal(wanted[value.name])
            ideal = ideal.clip(np.minimum(true, ends[0]), np.maximum(true, ends[1]))
        return ideal, real(actual, value.type)

    def _ideal(self, floats: Array) -> Array:
        gain, ends = self._gain(self.value), code_range(self.value) or Interval()
        low = np.minimum(ends[0], self._heeded.low * gain)
        high = np.maximum(ends[1], self._heeded.high * gain)
        return np.asarray((floats * gain).clip(low, high), np.float32)

    def _gain(self, value: Value) -> Array:
        return self._gains.get(value, np.ones((), np.float32))

    def figures(self) -> LayerFigures:
        value, twin, seen = self.value, self._twins[self.value], self._values
        nodes, total = self._layer.nodes, self._total
        main = _main_node(nodes, twin)
        # A convolution that stands for a pool or a gate has no weights that the user could change.
        source = self._original.nodes if self._original else nodes
        has_weights = any(isinstance(node.op, ops.Weighted) for node in source)
        weights = weights_of(main) if main and has_weights else None
        weight_grid = weights.type.quantization if weights else None
        users = self._graph.users[value]
        return LayerFigures(
            name=_name(value, twin),
            layer=twin.producer.layer if twin.producer else twin.name,
            reads=tuple(_name(each, self._twins[each]) for each in self._layer.operands),
            operator=_operator(main, twin, self._original),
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
    readers = reference.users[twin]
    if not (readers and code_range(value)) or twin in reference.outputs.values():
        return Interval()
    return Interval.hull(unsaturated(reader, value.dtype.bits) for reader in readers)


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


def _operator(main: Node | None, twin: Value, original: Graph | None) -> str:
    """The user's own: a decomposition's parts, or a lowered graph's, would mean little."""
    if main is None:
        return "Input"
    if original and len(original.nodes) == 1 and not isinstance(main.op, CONVERSIONS):
        return original.nodes[0].op.name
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
