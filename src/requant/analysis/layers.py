"""The error of each layer: what has accumulated by then, and what it adds by itself."""

from collections.abc import Iterable, Iterator, Mapping

from requant import ops
from requant.analysis.figures import LayerFigures
from requant.analysis.gains import GainFit, rescaled_values
from requant.analysis.matching import match_values
from requant.analysis.ports import feed, laid_out, pair_ports
from requant.analysis.probes import Probe
from requant.analysis.programs import GraphProgram
from requant.analysis.weights import CONVERSIONS, are_unrelated
from requant.data import Samples
from requant.ir import Array, Graph, Node, Value
from requant.runtime.fidelity import real
from requant.support.diagnostics import progress, warn

_VALUES_IN_ALL = 2**25
_VALUES_AT_ONCE = 2**23
_FEWEST_SAMPLES, _MOST_SAMPLES = 8, 256

_Reading = tuple[dict[Value, Array], dict[Value, Array]]
"""The float model's real values and the quantized one's, by the latter's tensors."""


def measure_layers(
    reference: GraphProgram, quantized: GraphProgram, samples: Samples
) -> tuple[tuple[LayerFigures, ...], int]:
    """The figures of each layer that has a twin, and the number of samples behind them."""
    graph = quantized.graph
    inputs = pair_ports(reference.inputs, quantized.inputs, "inputs")
    matched = match_values(reference.graph, graph, inputs)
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
        value: _as_trained(reference.graph, twin) if value.is_quantized else twin
        for value, twin in comparable.items()
        if value.producer is None
    }
    twins |= {value: comparable[value] for value in results if value.producer}

    taps = _Taps(reference, quantized, twins, samples)
    gains = _fit_gains(taps, twins.keys() & rescaled_values(graph, comparable))
    probes = [Probe(value, reference.graph, quantized, twins, gains) for value in results]
    for wanted, actual in taps.read("Comparing layers"):
        for probe in probes:
            probe.add(wanted, actual[probe.value])
    return tuple(probe.figures() for probe in probes), len(taps.samples.rows)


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


class _Taps:
    """Both models with every twin as an output, and as many samples as that leaves room for."""

    def __init__(
        self,
        reference: GraphProgram,
        quantized: GraphProgram,
        twins: Mapping[Value, Value],
        samples: Samples,
    ) -> None:
        self._reference, self._quantized, self._twins = reference, quantized, twins
        self._run_reference = reference.tapping(twins.values()).start()
        self._run_quantized = quantized.tapping(twins).start()
        per_sample = sum(value.type.size for value in twins)
        affordable = _VALUES_IN_ALL // per_sample
        self.samples = samples.spread(min(max(affordable, _FEWEST_SAMPLES), _MOST_SAMPLES))
        self._batch_size = max(_VALUES_AT_ONCE // per_sample, 1)

    def read(self, label: str) -> Iterator[_Reading]:
        inputs = self._reference.inputs, self._quantized.inputs
        with progress(label, len(self.samples)) as advance:
            for batch in self.samples.batches(self._batch_size):
                floats = self._run_reference(batch, 0)
                codes = self._run_quantized(feed(batch, *inputs), 0)
                wanted = {
                    value: laid_out(real(floats[twin.name], twin.type), value.shape)
                    for value, twin in self._twins.items()
                }
                yield wanted, {value: real(codes[value.name], value.type) for value in wanted}
                advance(self._batch_size)


def _fit_gains(taps: _Taps, rescaled: Iterable[Value]) -> dict[Value, Array]:
    fits = {value: GainFit() for value in rescaled}
    if fits:
        for wanted, actual in taps.read("Finding rescaled channels"):
            for value, fit in fits.items():
                fit.add(wanted[value], actual[value])
    return {value: gains for value, fit in fits.items() if (gains := fit.solve()) is not None}
