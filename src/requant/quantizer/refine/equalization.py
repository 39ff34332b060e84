"""Scaling channels across layers, so that quiet ones get as many codes as loud ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Array, Graph, Node, Rewriter, Value, is_a, rebuild
from requant.ops.pointwise import activation_of
from requant.quantizer.domains import measure
from requant.quantizer.layers import layer_name
from requant.quantizer.refine.balance import Kernel, Tensor, balance, expected_reach
from requant.quantizer.refine.channels import observe_channels
from requant.quantizer.refine.draft import Draft, Lesson, is_open
from requant.quantizer.refine.patches import Unrolled
from requant.quantizer.refine.ties import PINNED, tie_channels
from requant.solver import FLOAT, Anchor, Candidate

_MOST_SAMPLES = 256


def equalize(draft: Draft, lesson: Lesson, daring: float = 1.0) -> Draft | None:
    problem, threads = draft.problem, draft.problem.options.threads
    free = lesson.free_layers(draft)
    numbers = tie_channels(problem.graph, _pinned(draft, free))
    movable = {value for value, each in numbers.items() if (each != PINNED).any()}
    if not movable:
        return None
    layers = [node for node in free if {node.input, node.output} & movable]
    touched = movable | {value for node in layers for value in (node.input, node.output)}
    watched = [value for value in numbers if value in touched]
    seen = observe_channels(problem.graph, watched, lesson.samples.spread(_MOST_SAMPLES), threads)
    tensors = {
        value.name: Tensor(
            numbers[value],
            *expected_reach(seen[value.name], daring),
            seen[value.name].variance,
            _storage(draft, value),
            activation_of(value.producer) if value.producer else ops.UNCLAMPED,
        )
        for value in watched
    }
    by_number = balance(tensors, [_kernel(draft, node) for node in layers])
    gains = {value.name: by_number[numbers[value]] for value in watched if value in movable}
    problem = replace(problem, graph=scale_channels(problem.graph, gains))
    return Draft(replace(problem, statistics=measure(problem, lesson.samples, histograms=True)))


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
    layer = Unrolled(node)
    x, weights, *bias = node.inputs
    before = gains.get(x.name, np.ones(layer.groups))
    after = gains.get(node.output.name, np.ones(layer.channels))
    factors = after.reshape(layer.groups, -1, 1) / layer.columns(before)
    scaled = layer.weights(layer.filters(weights.array) * factors)
    return [scaled, *(each.array * after for each in bias)]


def _pinned(draft: Draft, free: Sequence[Node]) -> set[str]:
    """Tensors whose grids are decided, and the results of layers whose weights must stay."""
    nodes = draft.problem.graph.nodes
    held = {layer_name(node) for node in nodes if isinstance(node.op, ops.Weighted)}
    decided = (cluster for cluster in draft.solution.clusters if not is_open(cluster))
    tensors = {anchor.tensor for cluster in decided for anchor in cluster.anchors}
    return tensors | held - set(map(layer_name, free))


def _storage(draft: Draft, value: Value) -> Candidate:
    """A float tensor is quantized on its way into an integer layer."""
    own, problem = draft.solution[Anchor(value.name)].candidate, draft.problem
    return problem.candidates[problem.options.activations] if own == FLOAT else own


def _kernel(draft: Draft, node: Node[ops.Weighted]) -> Kernel:
    weights = draft.weights(node)
    assert weights.quantization is not None
    return Kernel.of(node, weights.candidate.highest, weights.quantization.axis is not None)
