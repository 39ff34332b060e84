"""The error of each layer: what has accumulated by then, and what it adds by itself."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from requant import ops
from requant.analysis.gains import GainFit, rescaled_values
from requant.analysis.inventory import count_macs, weight_bytes
from requant.analysis.isolation import Isolated, isolate, original_of
from requant.analysis.matching import CONVERSIONS, match_values, weights_of
from requant.analysis.outputs import feed, laid_out, pair_ports
from requant.analysis.programs import GraphProgram
from requant.analysis.spread import Histogram, Spread, code_range
from requant.diagnostics import progress
from requant.execute.error import Energy, real, stored
from requant.formats.samples import Samples
from requant.ir import Array, Batch, Graph, Node, Value

_VALUES_IN_ALL = 2**25
_VALUES_AT_ONCE = 2**23
_FEWEST_SAMPLES, _MOST_SAMPLES = 8, 256


@dataclass(frozen=True)
class LayerFigures:
    """One result of the quantized model beside its float twin. Shares run from 0 to 1."""

    name: str
    layer: str
    """The float model's name for it, as a recipe takes it."""
    reads: tuple[str, ...]
    """The names of the results that it is computed from."""
    operator: str
    dtype: str
    shape: tuple[int, ...]
    sqnr_db: float
    """With all the error of the layers before it."""
    own_sqnr_db: float | None
    """On the float model's inputs: what this layer alone causes."""
    rounding_sqnr_db: float | None
    """Of merely rounding its float result to its codes. Weights cause most of the rest."""
    shift_share: float
    """The share of its error so far that is a steady offset of each channel, not noise."""
    clipped: float
    codes_used: float | None
    range: tuple[float, float] | None
    observed: tuple[float, float]
    channel_spread: float
    """The widest channel's reach over the median channel's."""
    is_output: bool
    joins: str | None
    """The concatenation whose scale it must share."""
    keeps_scale: bool
    """Whether it has its operand's scale, as pools and operators that only move values must."""
    weight_dtype: str | None
    weight_scales: int
    weight_bytes: int
    macs: int
    histogram: Histogram = field(repr=False, compare=False)
    weight_ranges: tuple[float, ...] = field(repr=False, compare=False)


def measure_layers(
    reference: GraphProgram, quantized: GraphProgram, samples: Samples
) -> tuple[tuple[LayerFigures, ...], int]:
    """The figures of each layer that has a twin, and the number of samples behind them."""
    inputs = pair_ports(reference.inputs, quantized.inputs, "inputs")
    twins = match_values(reference.graph, quantized.graph, inputs)
    twins = {value: twin for value, twin in twins.items() if _is_real(value) and _is_real(twin)}
    taps = _Taps(reference, quantized, twins)
    per_sample = max(sum(value.type.size for value in twins), 1)
    some = samples.spread(min(max(_VALUES_IN_ALL // per_sample, _FEWEST_SAMPLES), _MOST_SAMPLES))
    size = max(_VALUES_AT_ONCE // per_sample, 1)
    fits = {value: GainFit() for value in rescaled_values(quantized.graph, twins)}
    with progress("Comparing layers", len(some) * (2 if fits else 1)) as advance:
        for batch in some.batches(size) if fits else ():
            wanted, actual = taps.read(batch)
            for value, fit in fits.items():
                fit.add(wanted[value], actual[value])
            advance(size)
        gains = {value: fit.solve() for value, fit in fits.items()}
        probes = [
            _Probe(value, twins, gains, quantized) for value in _results(quantized.graph, twins)
        ]
        for batch in some.batches(size):
            wanted, actual = taps.read(batch)
            for probe in probes:
                probe.add(wanted, actual[probe.value])
            advance(size)
    return tuple(probe.figures(quantized.graph) for probe in probes), len(some.rows)


def _is_real(value: Value) -> bool:
    return value.type.size > 0 and (value.dtype.is_float or value.is_quantized)


def _results(graph: Graph, twins: Mapping[Value, Value]) -> Iterator[Value]:
    """The values worth a row: not those that are about to be quantized, nor a mere dequantize."""
    for value in twins:
        users = graph.users[value]
        is_pending = (
            not value.is_quantized and users and all(isinstance(n.op, CONVERSIONS) for n in users)
        )
        is_echo = value.producer is not None and isinstance(value.producer.op, ops.Dequantize)
        is_float_input = value.producer is None and not value.is_quantized
        if not (is_pending or is_echo or is_float_input):
            yield value


class _Taps:
    """Both models, with every matched tensor as an output."""

    def __init__(
        self, reference: GraphProgram, quantized: GraphProgram, twins: Mapping[Value, Value]
    ) -> None:
        self._reference, self._quantized, self._twins = reference, quantized, twins
        self._run_reference = reference.tapping(twins.values()).start()
        self._run_quantized = quantized.tapping(twins).start()

    def read(self, batch: Batch) -> tuple[dict[Value, Array], dict[Value, Array]]:
        """Real values, by the quantized model's tensors and in their shapes."""
        floats = self._run_reference(batch, 0)
        codes = self._run_quantized(feed(batch, self._reference.inputs, self._quantized.inputs), 0)
        wanted = {
            value: laid_out(real(floats[twin.name], twin.type), value.shape)
            for value, twin in self._twins.items()
        }
        return wanted, {value: real(codes[value.name], value.type) for value in self._twins}


class _Probe:
    """The running figures of one value."""

    def __init__(
        self,
        value: Value,
        twins: Mapping[Value, Value],
        gains: Mapping[Value, Array],
        quantized: GraphProgram,
    ) -> None:
        self.value, self._twins, self._gains = value, twins, gains
        self._total = self._own = self._rounding = Energy()
        self._spread = Spread(value)
        self._layer = isolate(value, twins)
        original = original_of(self._layer, twins) if self._layer else None
        self._original = original.graph() if original else None
        if self._layer and original:
            self._run_layer = GraphProgram.of(self._layer.graph(), quantized.like, 1).start()

    def add(self, wanted: Mapping[Value, Array], actual: Array) -> None:
        value = self.value
        ideal = self._scaled(value, wanted[value])
        self._total += Energy.between(ideal, actual)
        self._rounding += Energy.between(ideal, real(stored(ideal, value.type), value.type))
        self._spread.add(ideal, actual)
        if self._layer and self._original:
            self._own += self._alone(self._layer, self._original, wanted)

    def _alone(self, layer: Isolated, original: Graph, wanted: Mapping[Value, Array]) -> Energy:
        """Both forms of the layer get the same inputs: the float model's, rounded to codes."""
        codes, floats = {}, {}
        for operand in layer.operands:
            port, twin = operand.name, self._twins[operand]
            codes[port] = stored(self._scaled(operand, wanted[operand]), operand.type)
            rounded = real(codes[port], operand.type) / self._gains.get(operand, np.float32(1))
            floats[twin.name] = laid_out(rounded, twin.shape)
        (actual,) = self._run_layer(codes, 0).values()
        with np.errstate(all="ignore"):
            runs = [
                ops.evaluate(original, {port: each[i] for port, each in floats.items()})
                for i in range(len(actual))
            ]
        ideal = laid_out(
            np.stack([result for run in runs for result in run.values()]), self.value.shape
        )
        return Energy.between(self._scaled(self.value, ideal), real(actual, self.value.type))

    def _scaled(self, value: Value, values: Array) -> Array:
        return values * self._gains[value] if value in self._gains else values

    def figures(self, graph: Graph) -> LayerFigures:
        value, twin, spread = self.value, self._twins[self.value], self._spread
        nodes = self._layer.nodes if self._layer else tuple(filter(None, [value.producer]))
        main = next(
            (node for node in nodes if not isinstance(node.op, CONVERSIONS)), value.producer
        )
        main = max(nodes, key=count_macs) if any(map(count_macs, nodes)) else main
        operands = self._layer.operands if self._layer else ()
        weights = weights_of(main) if main else None
        # Its noise is set against the true signal, which a clipped operand may have shrunk.
        alone = Energy(self._total.signal, self._own.noise) if self._original else None
        own = alone if main else self._rounding
        joins = (node.layer for node in graph.users[value] if isinstance(node.op, ops.Concat))
        return LayerFigures(
            name=_name(value, twin),
            layer=twin.producer.layer if twin.producer else twin.name,
            reads=tuple(_name(each, self._twins[each]) for each in operands),
            operator=main.op.name if main else "Input",
            dtype=str(value.dtype),
            shape=value.shape,
            sqnr_db=self._total.sqnr_db,
            own_sqnr_db=own.sqnr_db if own else None,
            rounding_sqnr_db=self._rounding.sqnr_db if value.is_quantized else None,
            shift_share=spread.shift_energy / self._total.noise if self._total.noise else 0.0,
            clipped=spread.clipped,
            codes_used=spread.codes_used,
            range=code_range(value),
            observed=spread.observed,
            channel_spread=spread.channel_spread,
            is_output=value in graph.outputs.values(),
            joins=next(joins, None),
            keeps_scale=bool(
                main and value.is_quantized and main.input.type.quantization == value.quantization
            ),
            weight_dtype=str(weights.dtype) if weights else None,
            weight_scales=len(weights.quantization.scales)
            if weights and weights.is_quantized
            else 0,
            weight_bytes=sum(map(weight_bytes, nodes)),
            macs=sum(map(count_macs, nodes)),
            histogram=spread.histogram(),
            weight_ranges=_weight_ranges(main, weights) if main and weights else (),
        )


def _name(value: Value, twin: Value) -> str:
    """A requantize has no name that the user would know, but what it reads has."""
    node = value.producer
    is_requantize = node and isinstance(node.op, ops.Quantize) and node.input.is_quantized
    return (
        f"{twin.name} (as {value.name})"
        if is_requantize and value.name != twin.name
        else value.name
    )


def _weight_ranges(node: Node, weights: Value) -> tuple[float, ...]:
    others = tuple(axis for axis in range(weights.rank) if axis != node.op.channel_axis)
    return tuple(np.abs(ops.real_values(weights)).max(others).tolist())
