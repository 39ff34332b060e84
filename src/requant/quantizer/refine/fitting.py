"""Refitting weights and correcting biases, on what the integer layers before them really give.

The float graph and the integer one run side by side. Each layer is fitted to turn the integer
graph's input into the float graph's output, and so makes up for earlier errors as well as its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from requant import ops
from requant.ir import Array, Batch, Builder, Graph, Node, Value, is_a
from requant.quantizer.refine.adaptive_rounding import Residuals, fit_filters
from requant.quantizer.refine.im2col import Im2Col
from requant.quantizer.refine.trial import RefinementContext, Trial
from requant.quantizer.rules import operand_anchor
from requant.runtime.base import RuntimeFactory, feed
from requant.runtime.batches import blas_threads
from requant.runtime.litert import LiteRTRuntime
from requant.solver import Anchor, Candidate, Interval
from requant.support.diagnostics import progress

_ROWS = 2048
_ROWS_PER_DEPTH = 8
_MOST_SAMPLES = 128
_MOST_STEPS = 1024
"""A step of a stream gives a layer few rows, and is much like the step before."""
_CARRIED_BYTES = 2**28
_PATCH_VALUES = 6 * 2**20
_MACS_FOR_THREADS = 2**31


def fit_layers(trial: Trial, context: RefinementContext, thoroughness: int = 1) -> Trial | None:
    graph, threads = trial.problem.graph, trial.problem.options.threads
    layers = [node for node in trial.untrained_layers if not _is_exact(trial, node)]
    free = set(context.free_layers(trial))
    if not layers:
        return None
    most = thoroughness * (_MOST_STEPS if graph.states else _MOST_SAMPLES)
    count = np.clip(_CARRIED_BYTES // peak_bytes(graph), 4, most)
    batch = context.read(int(count))
    count = len(next(iter(batch.values())))
    floats = Cursor(graph, batch, partial(LiteRTRuntime, threads=threads))
    encoded = feed(batch, graph.input_types, trial.integer.input_types)
    integers = Cursor(trial.integer, encoded, trial.runtime)
    twins = dict(zip(_weighted(graph), _weighted(trial.integer), strict=True))
    codes, support = dict[Anchor, Array](), context.support(trial.problem)
    with progress("Fitting weights", len(layers)) as advance:
        for node in layers:
            twin = twins[node]
            # More rows pay only where the weights are coarser than the activations.
            is_coarse = trial.weights(node).candidate.dtype.bits < twin.input.dtype.bits
            picks = _pick_rows(Im2Col(node), count, thoroughness * (2 if is_coarse else 1))
            inputs = floats.read(node.input), integers.read(twin.input)
            storage = trial.weights(node).candidate if node in free else None
            is_large = len(picks) * node.inputs[1].type.size > _MACS_FOR_THREADS
            with blas_threads(threads if is_large else 1):
                fitted = _fit(node, twin, *inputs, picks, storage, support)
            pairs = zip(twin.inputs[1:], fitted, strict=True)
            integers.substitute(twin, [twin.input, *(replace(v, data=data) for v, data in pairs)])
            codes |= {operand_anchor(node, index): data for index, data in enumerate(fitted, 1)}
            advance(1)
    return trial.with_codes(codes)


def _is_exact(trial: Trial, node: Node[ops.Weighted]) -> bool:
    """Whether each of its weights has a scale of its own."""
    grid = trial.weights(node).quantization
    return grid is not None and len(grid.scales) == node.inputs[1].type.size


def _weighted(graph: Graph) -> list[Node[ops.Weighted]]:
    return [node for node in graph.nodes if is_a(node, ops.Weighted)]


def _fit(
    node: Node[ops.Weighted],
    twin: Node[ops.Weighted],
    reals: Array,
    codes: Array,
    picks: Array,
    storage: Candidate | None,
    support: float,
) -> list[Array]:
    """Weights and bias for `twin`, the integer layer of `node`, from the inputs of both.

    Without a `storage` to fit them in, the weights stay as they are.
    """
    layer = Im2Col(node)
    x, weights, bias = twin.inputs
    by_channel = (layer.groups, 1, -1)
    weight_scales = np.broadcast_to(weights.quantization.scales, layer.channels).reshape(by_channel)
    filters = (layer.filters(node.inputs[1].array) / weight_scales.mT).astype(np.float32)
    offsets = bias.array.reshape(by_channel)

    wanted = layer.patches(reals, picks) @ (filters / np.float32(x.scale)).mT
    inputs = np.subtract(layer.patches(codes, picks, x.zero_point), x.zero_point, dtype=np.float32)
    found = inputs @ filters.mT
    low, high = (
        (end / (x.scale * weight_scales) - offsets).astype(np.float32) for end in _visible(twin)
    )
    matters = (np.maximum(found, wanted) > low) & (np.minimum(found, wanted) < high)
    seen = Residuals(inputs, wanted - found, matters)

    if storage:
        fitted = fit_filters(filters, seen, storage.lowest, storage.highest, support)
    else:
        fitted = layer.filters(weights.array)
    corrections = seen.after(fitted - filters).mean_shortfall().ravel()
    return [layer.weights(fitted).astype(weights.dtype.numpy), _corrected(bias, corrections)]


def _pick_rows(layer: Im2Col, samples: int, thoroughness: int) -> Array:
    """Enough patches to tell how the inputs vary together, in the order of their samples."""
    widest = max(layer.groups * layer.depth, layer.channels)
    wanted = thoroughness * max(_ROWS, _ROWS_PER_DEPTH * layer.depth)
    affordable = max(_PATCH_VALUES // widest, samples)
    total = samples * layer.positions
    rng = np.random.default_rng(0)
    return np.sort(rng.choice(total, min(wanted, affordable, total), replace=False))


def _visible(node: Node[ops.Weighted]) -> Interval:
    """The real values beyond which an integer layer's result saturates."""
    result, clamp = node.output, node.op.activation
    held = Interval.of_codes(result.quantization, result.dtype.lowest, result.dtype.highest)
    return held.clipped(Interval(clamp.low, clamp.high))


def _corrected(bias: Value, corrections: Array) -> Array:
    # The solver leaves a quarter of the accumulator to spare.
    most = min(bias.dtype.highest, 2**47) // 8
    return np.asarray(bias.array + np.rint(corrections).clip(-most, most), bias.dtype.numpy)


class Cursor:
    """A place in a graph, with the tensors that the nodes from there on still need."""

    def __init__(self, graph: Graph, batch: Batch, load: RuntimeFactory) -> None:
        self._nodes = graph.nodes
        self._load = load
        self._next = 0
        self._made_at, self._last_read = _lifetimes(graph)
        self._known = {value: batch[port] for port, value in graph.inputs.items()}
        self._operands: dict[Node, Sequence[Value]] = {}

    def read(self, value: Value) -> Array:
        """The samples of a tensor that a node ahead reads."""
        if value not in self._known:
            self._advance(self._made_at[value] + 1)
        return self._known[value]

    def substitute(self, node: Node, operands: Sequence[Value]) -> None:
        """Give other constants to a node ahead."""
        self._operands[node] = operands

    def _advance(self, stop: int) -> None:
        b = Builder()
        copies: dict[Value, Value] = {}
        batch = {}
        for node in self._nodes[self._next : stop]:
            operands = self._operands.pop(node, node.inputs)
            for value in operands:
                if value not in copies and not value.is_constant:
                    copies[value] = b.input(value.name, value.type)
                    batch[value.name] = self._known[value]
            b.layer = node.layer
            results = b.add_many(
                node.op,
                *(copies.get(value, value) for value in operands),
                like=[value.type for value in node.outputs],
                names=[value.name for value in node.outputs],
            )
            copies.update(zip(node.outputs, results, strict=True))
        self._next = stop
        self._known = {value: each for value, each in self._known.items() if self._is_live(value)}
        wanted = [value for value in copies if value not in self._known and self._is_live(value)]
        found = self._load(b.finish([copies[value] for value in wanted])).run(batch)
        self._known |= {value: found[value.name] for value in wanted}

    def _is_live(self, value: Value) -> bool:
        return self._last_read.get(value, -1) >= self._next


def peak_bytes(graph: Graph) -> int:
    """The most that a cursor holds of one run of the graph."""
    made_at, last_read = _lifetimes(graph)
    changes = [0] * (len(graph.nodes) + 1)
    for value, last in last_read.items():
        if not value.is_constant:
            changes[made_at.get(value, 0)] += value.type.nbytes
            changes[last + 1] -= value.type.nbytes
    return max(accumulate(changes))


def _lifetimes(graph: Graph) -> tuple[Mapping[Value, int], Mapping[Value, int]]:
    """For each tensor, the position of the node that makes it, and of the last that reads it."""
    nodes = list(enumerate(graph.nodes))
    return (
        {value: position for position, node in nodes for value in node.outputs},
        {value: position for position, node in nodes for value in node.inputs},
    )
