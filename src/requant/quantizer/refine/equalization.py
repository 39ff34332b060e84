"""Scaling channels across layers, so that quiet ones get as many codes as loud ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Array, Graph, Node, Rewriter, Value, is_a, rebuild
from requant.ops.pointwise import activation_of
from requant.quantizer.domains import measure
from requant.quantizer.layers import layer_name
from requant.quantizer.refine.balance import (
    ActivationSummary,
    WeightSummary,
    balance,
    expected_reach,
)
from requant.quantizer.refine.channels import observe_channels
from requant.quantizer.refine.draft import RefinementContext, Trial, is_open
from requant.quantizer.refine.patches import Im2Col
from requant.quantizer.refine.ties import PINNED, group_channels
from requant.solver import FLOAT, Anchor, Candidate

_MOST_SAMPLES = 256


def equalize(trial: Trial, context: RefinementContext, daring: float = 1.0) -> Trial | None:
    problem, threads = trial.problem, trial.problem.options.threads
    free = context.free_layers(trial)
    numbers = group_channels(problem.graph, _pinned(trial, free))
    movable = {value for value, each in numbers.items() if (each != PINNED).any()}
    if not movable:
        return None
    layers = [node for node in free if {node.input, node.output} & movable]
    touched = movable | {value for node in layers for value in (node.input, node.output)}
    watched = [value for value in numbers if value in touched]
    seen = observe_channels(problem.graph, watched, context.samples.spread(_MOST_SAMPLES), threads)
    tensors = {
        value.name: ActivationSummary(
            numbers[value],
            *expected_reach(seen[value.name], daring),
            seen[value.name].variance,
            _storage(trial, value),
            activation_of(value.producer) if value.producer else ops.UNCLAMPED,
        )
        for value in watched
    }
    by_number = balance(tensors, [_kernel(trial, node) for node in layers])
    gains = {value.name: by_number[numbers[value]] for value in watched if value in movable}
    problem = replace(problem, graph=scale_channels(problem.graph, gains))
    return Trial(replace(problem, statistics=measure(problem, context.samples, histograms=True)))


def scale_channels(graph: Graph, gains: Mapping[str, Array]) -> Graph:
    """The graph in which the named tensors' channels are `gains` times as large."""

    def visit(node: Node, b: Rewriter) -> Sequence[Value]:
        if not is_a(node, ops.Weighted) or gains.keys().isdisjoint(
            (node.input.name, node.output.name)
        ):
            return b.reconnect(node).outputs
        parameters = []
        for old, data in zip(node.inputs[1:], _scaled_parameters(node, gains), strict=False):
            parameters.append(b.constant(data))
            if len(graph.users[old]) == 1:
                b.substitute(old, parameters[-1])
        return b.add_many(node.op, b.mapped(node.input), *parameters)

    return rebuild(graph, visit)


def _scaled_parameters(node: Node[ops.Weighted], gains: Mapping[str, Array]) -> list[Array]:
    layer = Im2Col(node)
    x, weights, *bias = node.inputs
    before = gains.get(x.name, np.ones(layer.groups))
    after = gains.get(node.output.name, np.ones(layer.channels))
    factors = after.reshape(layer.groups, -1, 1) / layer.columns(before)
    scaled = layer.weights(layer.filters(weights.array) * factors)
    return [scaled, *(each.array * after for each in bias)]


def _pinned(trial: Trial, free: Sequence[Node]) -> set[str]:
    """Tensors whose grids are decided, and the results of layers whose weights must stay."""
    nodes = trial.problem.graph.nodes
    held = {layer_name(node) for node in nodes if isinstance(node.op, ops.Weighted)}
    decided = (cluster for cluster in trial.solution.clusters if not is_open(cluster))
    tensors = {anchor.tensor for cluster in decided for anchor in cluster.anchors}
    return tensors | held - set(map(layer_name, free))


def _storage(trial: Trial, value: Value) -> Candidate:
    """A float tensor is quantized on its way into an integer layer."""
    own, problem = trial.solution[Anchor(value.name)].candidate, trial.problem
    return problem.candidates[problem.options.activations] if own == FLOAT else own


def _kernel(trial: Trial, node: Node[ops.Weighted]) -> WeightSummary:
    weights = trial.weights(node)
    assert weights.quantization is not None
    return WeightSummary.of(node, weights.candidate.highest, weights.quantization.axis is not None)
