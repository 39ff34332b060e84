"""Scaling channels where a wide stream meets an 8-bit layer, as SmoothQuant does.

A norm's result has a few channels far louder than the rest, and so has what is added to the stream.
Equalization cannot reach them, as no scaling passes through a norm or a curve. But a factor for
each channel costs no accuracy in a wide type: one before a layer moves the outliers of its input
into its weights, and one after it lets each channel of its result fill the codes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Array, DType, Graph, Node, Rewriter, Value, rebuild
from requant.passes.matching import made_by
from requant.quantizer.refine.balance import ActivationSummary, WeightSummary, balance, shrunk
from requant.quantizer.refine.channels import PINNED, scale_channels
from requant.quantizer.refine.equalization import SHUT, Equalizer
from requant.quantizer.refine.ranges import calibrated
from requant.quantizer.refine.trial import RefinementContext, Trial, is_open
from requant.quantizer.relevance import unsaturated
from requant.quantizer.residual_stream import find_residual_stream
from requant.quantizer.rules import LayerTypes, layer_name, operand_anchor
from requant.solver import Anchor, Cap

_LARGEST_GAIN = 32
"""In int16, the factors that undo the gains share one scale."""


def smooth(trial: Trial, context: RefinementContext) -> Trial | None:
    problem = trial.problem
    if not find_residual_stream(problem.graph) or not (support := context.support(problem)):
        return None
    layers = [node for node in context.free_layers(trial) if _is_free_and_narrow(trial, node)]
    entries = _entries(trial, layers)
    exits = {node.output: dtype for node in layers if (dtype := _read_as(trial, node.output))}
    if not entries and not exits:
        return None

    floors = {y.name: _floor(problem.graph, y) for y in exits}
    tensors = Equalizer(context, floors).summarize(trial, _numbered(layers, list(entries)))
    gains = _entry_gains(trial, layers, tensors) | {
        y.name: _exit_gains(tensors[y.name]) for y in exits
    }
    gains = {x.name: shrunk(gains[x.name], support) for x in (*entries, *exits)}

    factors = _Factors(set(layers), entries, exits, gains)
    graph = rebuild(problem.graph, factors.visit)
    entered = {factors.made[x.name].name: gains[x.name] for x in entries}
    graph = scale_channels(graph, entered | {y.name: gains[y.name] for y in exits})
    caps = (
        Cap(Anchor(y.name), (tensors[y.name].low * gains[y.name]).min(), np.inf, why=SHUT)
        for y in exits
        if floors[y.name] > problem.observed(y).low
    )
    types, facts = {**problem.types, **factors.types}, (*problem.facts, *caps)
    multiples = {y.name: (y.name, gains[y.name]) for y in exits} | {
        made.name: (name, gains[name] if made.name in entered else np.ones(1))
        for name, made in factors.made.items()
    }
    problem = context.seen.rescaled(replace(problem, types=types, facts=facts), graph, multiples)
    smoothed = calibrated(problem, context.seen)
    return smoothed.with_facts(list(_without_headroom(smoothed, entered)))


def _without_headroom(trial: Trial, entries: Iterable[str]) -> Iterator[Cap]:
    """An int16 tensor has room for larger values, which 8 bits cannot afford to take over."""
    graph, why = trial.problem.graph, "the samples reached no further"
    for x in (graph.by_name[name] for name in entries):
        for node in graph.users[x]:
            yield Cap(operand_anchor(node, 0), *trial.problem.observed(x), why=why)


def _is_free_and_narrow(trial: Trial, node: Node) -> bool:
    """A dense layer may also cut its input into other rows than its channels."""
    clusters = trial.solution[operand_anchor(node, 0)], trial.solution[Anchor(node.output.name)]
    is_dense = isinstance(node.op, ops.FullyConnected)
    is_recut = is_dense and node.inputs[1].shape[1] != node.input.shape[-1]
    return not is_recut and all(is_open(x) and x.candidate.dtype.bits == 8 for x in clusters)


def _wide_type(trial: Trial, anchor: Anchor) -> DType | None:
    dtype = trial.solution[anchor].candidate.dtype
    return None if dtype.bits <= 8 else DType.FLOAT32 if dtype.is_float else DType.INT16


def _entries(trial: Trial, layers: Sequence[Node]) -> dict[Value, DType]:
    """The wide tensors that the layers read, with their types."""
    return {node.input: dtype for node in layers if (dtype := _made_as(trial, node.input))}


def _made_as(trial: Trial, value: Value) -> DType | None:
    """The type of the layer that computes a tensor, if wide. It looks past those that move it."""
    while move := made_by(value, ops.Reshape, ops.Transpose):
        value = move.input
    return _wide_type(trial, Anchor(value.name)) if value.producer else None


def _read_as(trial: Trial, value: Value) -> DType | None:
    """The type of a tensor's readers, if they are all wide. It looks past those that move it."""
    graph = trial.problem.graph
    types = {
        _read_as(trial, node.output)
        if isinstance(node.op, ops.Reshape | ops.Transpose | ops.Concat)
        else _wide_type(trial, operand_anchor(node, node.inputs.index(value)))
        for node in graph.users[value]
    }
    return types.pop() if len(types) == 1 and value not in graph.outputs.values() else None


def _floor(graph: Graph, value: Value) -> float:
    """Below it, no reader tells one value from another."""
    return min(unsaturated(node, DType.INT8.bits).low for node in graph.users[value])


def _numbered(layers: Sequence[Node], entries: Sequence[Value]) -> dict[Value, Array]:
    """For `balance`, which is to move the entries' channels alone."""
    values = (value for node in layers for value in (node.input, node.output))
    numbers = {value: np.full(value.shape[-1], PINNED) for value in values}
    count = PINNED + 1
    for x in entries:
        numbers[x] = count + np.arange(x.shape[-1])
        count += x.shape[-1]
    return numbers


def _entry_gains(
    trial: Trial, layers: Sequence[Node[ops.Weighted]], tensors: Mapping[str, ActivationSummary]
) -> dict[str, Array]:
    """An entry is rounded after its factor, and so beyond any clamp."""
    narrow = trial.problem.candidates[DType.INT8]
    rounded = {name: replace(x, storage=narrow, clamp=ops.UNCLAMPED) for name, x in tensors.items()}
    by_number = balance(rounded, [WeightSummary.of(trial, node) for node in layers])
    by_number = by_number.clip(1 / _LARGEST_GAIN, _LARGEST_GAIN)
    return {name: by_number[x.numbers] for name, x in tensors.items()}


def _exit_gains(tensor: ActivationSummary) -> Array:
    _, most = tensor.gain_limits()
    return np.minimum(tensor.room(np.ones_like(most)), most).clip(1, _LARGEST_GAIN)


class _Factors:
    """Puts in the factors that make up for the gains which the weights are to take."""

    def __init__(
        self,
        layers: set[Node],
        entries: Mapping[Value, DType],
        exits: Mapping[Value, DType],
        gains: Mapping[str, Array],
    ) -> None:
        self._layers = set(map(layer_name, layers))
        self._entries = {x.name: (gains[x.name], dtype) for x, dtype in entries.items()}
        self._exits = {y.name: (1 / gains[y.name], dtype) for y, dtype in exits.items()}
        self.made: dict[str, Value] = {}
        self.types: dict[str, LayerTypes] = {}

    def visit(self, node: Node, b: Rewriter) -> Sequence[Value]:
        is_narrow = layer_name(node) in self._layers
        factors = self._entries if is_narrow else self._exits
        if factors.keys().isdisjoint(x.name for x in node.inputs):
            return b.reconnect(node).outputs
        if is_narrow and node.input.producer:
            b.layer = node.input.producer.layer  # A factor counts as part of the wide layer.
        operands = [
            self._scaled(b, x, *factors[x.name]) if x.name in factors else b.mapped(x)
            for x in node.inputs
        ]
        b.layer = node.layer
        return b.add_many(node.op, *operands, like=[y.type for y in node.outputs])

    def _scaled(self, b: Rewriter, x: Value, factors: Array, dtype: DType) -> Value:
        if x.name not in self.made:
            constant = b.constant(factors, DType.FLOAT32)
            scaled = b.add(ops.Mul(), b.mapped(x), constant, name=f"{x.name}/smoothed")
            self.made[x.name], self.types[scaled.name] = scaled, LayerTypes(dtype)
        return self.made[x.name]
