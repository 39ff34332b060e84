"""The error of each layer: what has accumulated by then, and what it adds by itself."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from requant import ops
from requant.analysis.figures import LayerFigures
from requant.analysis.gains import GainFit, rescaled_values
from requant.analysis.matching import match_values
from requant.analysis.probes import LayerObserver
from requant.analysis.weights import CONVERSIONS, are_unrelated
from requant.data import Samples
from requant.ir import Array, Batch, Graph, Node, Value
from requant.runtime.base import RuntimeFactory
from requant.runtime.fidelity import ModelPair
from requant.runtime.observers import tap
from requant.runtime.ports import pair_ports
from requant.runtime.runner import Runner
from requant.support.diagnostics import progress, warn

_VALUES_IN_ALL = 2**25
_VALUES_AT_ONCE = 2**23
_FEWEST_SAMPLES, _MOST_SAMPLES = 8, 256

_Reader = Callable[[str], Iterator[tuple[Batch, Batch]]]
"""Under a title, it gives both models' real values, by the names of the quantized one's tensors."""


def measure_layers(
    reference: Graph, load: RuntimeFactory, quantized: Runner, samples: Samples
) -> tuple[tuple[LayerFigures, ...], int]:
    """The figures of each layer that has a twin, and the number of samples behind them."""
    graph = quantized.graph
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
    tapped = Runner(tap(graph, names), quantized.arithmetic, threads=quantized.threads)
    pair = ModelPair(load(tap(reference, names.values())), tapped, names)
    per_sample = sum(value.type.size for value in twins)
    some = samples.spread(min(max(_VALUES_IN_ALL // per_sample, _FEWEST_SAMPLES), _MOST_SAMPLES))
    read = partial(_read, pair, some, max(_VALUES_AT_ONCE // per_sample, 1))

    gains = _fit_gains(read, twins.keys() & rescaled_values(graph, comparable))
    observers = [LayerObserver(value, reference, quantized, twins, gains) for value in results]
    for wanted, actual in read("Comparing layers"):
        for observer in observers:
            observer.add(wanted, actual)
    return tuple(each.figures() for each in observers), len(some.rows)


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
        for batch in samples.batches(size):
            yield pair.run(batch)
            advance(size)


def _fit_gains(read: _Reader, rescaled: Iterable[Value]) -> dict[Value, Array]:
    fits = {value: GainFit() for value in rescaled}
    if fits:
        for wanted, actual in read("Finding rescaled channels"):
            for value, fit in fits.items():
                fit.add(wanted[value.name], actual[value.name])
    return {value: gains for value, fit in fits.items() if (gains := fit.solve()) is not None}
