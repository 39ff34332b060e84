"""Fitting weights and biases layer by layer, on what the integer layers before them really give.

The float graph and the integer one run side by side. Each layer is fitted to turn the integer
graph's input into the float graph's output, and so makes up for earlier errors as well as its own.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from requant import ops
from requant.ir import Array, Graph, Node, Value, is_a
from requant.quantizer.layers import operand_anchor
from requant.quantizer.refine.cursor import Cursor, peak_bytes
from requant.quantizer.refine.draft import RefinementContext, Trial
from requant.quantizer.refine.patches import Im2Col
from requant.quantizer.refine.regression import Residuals, fit_filters
from requant.runtime.floating import FloatRunner
from requant.runtime.ports import feed
from requant.solver import Anchor, Candidate, Interval
from requant.support.diagnostics import progress

_ROWS = 4096
_ROWS_PER_DEPTH = 16
_MOST_SAMPLES = 128
_CARRIED_BYTES = 2**28
_PATCH_VALUES = 6 * 2**20


def fit_layers(trial: Trial, context: RefinementContext, thoroughness: int = 1) -> Trial | None:
    graph, threads = trial.problem.graph, trial.problem.options.threads
    layers, free = trial.untrained_layers, set(context.free_layers(trial))
    if not layers:
        return None
    count = np.clip(_CARRIED_BYTES // peak_bytes(graph), 4, thoroughness * _MOST_SAMPLES)
    samples = context.samples.spread(int(count))
    batch = samples.read()
    floats = Cursor(graph, batch, partial(FloatRunner, threads=threads))
    encoded = feed(batch, graph.input_types, trial.integer.input_types)
    integers = Cursor(trial.integer, encoded, trial.runtime)
    twins = dict(zip(_weighted(graph), _weighted(trial.integer), strict=True))
    codes: dict[Anchor, Array] = {}
    with progress("Fitting weights", len(layers)) as advance:
        for node in layers:
            twin = twins[node]
            picks = _pick_rows(Im2Col(node), len(samples), thoroughness)
            inputs = floats.read(node.input), integers.read(twin.input)
            storage = trial.weights(node).candidate if node in free else None
            fitted = _fit(node, twin, *inputs, picks, storage)
            pairs = zip(twin.inputs[1:], fitted, strict=True)
            integers.substitute(twin, [twin.input, *(replace(v, data=data) for v, data in pairs)])
            codes |= {operand_anchor(node, index): data for index, data in enumerate(fitted, 1)}
            advance(1)
    return replace(trial, codes=codes)


def _weighted(graph: Graph) -> list[Node[ops.Weighted]]:
    return [node for node in graph.nodes if is_a(node, ops.Weighted)]


def _fit(
    node: Node[ops.Weighted],
    twin: Node[ops.Weighted],
    reals: Array,
    codes: Array,
    picks: Array,
    storage: Candidate | None,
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
        fitted = fit_filters(filters, seen, storage.lowest, storage.highest)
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
