"""Cross-layer equalization: scaling channels, so that quiet ones get as many codes as loud ones.

What is in float counts as if it were in int8. So a layer that widens leaves its neighbours their
gains, which the floor relies on when it chooses that layer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from requant import ops
from requant.ir import Array, DType, Graph, Node, Value
from requant.ops.pointwise import activation_of
from requant.passes.matching import made_by
from requant.quantizer.problem import Problem
from requant.quantizer.refine.balance import (
    TRUST,
    ActivationSummary,
    WeightSummary,
    balance,
    expected_reach,
    gain_limits,
    shrunk,
    with_zero_placed,
)
from requant.quantizer.refine.channels import PINNED, group_channels
from requant.quantizer.refine.gates import open_gates
from requant.quantizer.refine.ranges import calibrated
from requant.quantizer.refine.trial import RefinementContext, Trial, has_weights, is_open
from requant.quantizer.residual_stream import find_residual_stream
from requant.quantizer.rules import LayerTypes, layer_name
from requant.solver import FLOAT, Anchor, Candidate, Cap

_BOLD_TRUST = (0.6, 0.95)
"""In a poor model, rounding costs far more than rare clipping can."""
SHUT = "its gate is shut below this"


def equalize(trial: Trial, context: RefinementContext) -> Trial | None:
    return Equalizer(context).run(trial)


def equalize_through_gates(trial: Trial, context: RefinementContext) -> Trial | None:
    problem = trial.problem
    if problem.options.activations is not DType.INT8:
        return None
    ports = {value.name for value in problem.graph.outputs.values()}
    free = problem.graph.by_name.keys() - _pinned(trial, context) - ports
    if find_residual_stream(problem.graph):
        # Smoothing serves what is wide there, with factors that would pass for batch norms.
        clusters = trial.solution.by_anchor.items()
        free -= {anchor.tensor for anchor, own in clusters if own.candidate.dtype.bits > 8}
    graph, floors = open_gates(problem.graph, free)
    new = _respelled_types(problem, graph)
    if not new or any(problem.description.declines(node, own) for node, own in new.items()):
        return None
    types = {**problem.types, **{layer_name(node): own for node, own in new.items()}}
    problem = context.seen.ranges(replace(problem, graph=graph, types=types))
    equalized = Equalizer(context, floors, _BOLD_TRUST).run(Trial(problem))
    return equalized and replace(equalized, is_filled=True)


def _respelled_types(problem: Problem, graph: Graph) -> dict[Node, LayerTypes]:
    """The nodes that are new in `graph`, each as wide as the layer that it spells."""
    before = {layer_name(node): type(node.op) for node in problem.graph.nodes}
    named = (node for node in problem.graph.nodes if layer_name(node) in problem.types)
    widths = {node.layer: problem.types[layer_name(node)].activations for node in named}
    return {
        node: LayerTypes(widths.get(node.layer, DType.INT8))
        for node in graph.nodes
        if before.get(layer_name(node)) is not type(node.op)
    }


@dataclass(frozen=True)
class Equalizer:
    context: RefinementContext
    floors: Mapping[str, float] = field(default_factory=dict)
    """The tensors whose values make no difference below some level."""
    trusts: tuple[float, float] = TRUST

    def run(self, trial: Trial) -> Trial | None:
        if not (support := self.context.support(trial.problem)):
            return None
        trial = self._fill_excitations(trial, support)
        problem, free = trial.problem, _scalable_layers(trial, self.context)
        numbers = group_channels(problem.graph, _pinned(trial, self.context))
        movable = {value for value, each in numbers.items() if (each != PINNED).any()}
        if not movable:
            return None
        layers = [node for node in free if {node.input, node.output} & movable]
        touched = movable | {value for node in layers for value in (node.input, node.output)}
        watched = {value: each for value, each in numbers.items() if value in touched}
        tensors = self.summarize(trial, watched)
        kernels = [WeightSummary.of(trial, node) for node in layers]
        tensors = with_zero_placed(tensors, kernels, self.floors)
        by_number = shrunk(balance(tensors, kernels), support)
        gains = {name: by_number[tensor.numbers] for name, tensor in tensors.items()}
        caps = (
            Cap(Anchor(name), (tensors[name].low * gains[name]).min(), np.inf, why=SHUT)
            for name in self.floors
            if name in tensors
        )
        problem = self.context.seen.scaled(problem, {x.name: gains[x.name] for x in movable})
        problem = replace(problem, facts=(*problem.facts, *caps), options=self.context.options)
        return calibrated(problem, self.context.seen)

    def _fill_excitations(self, trial: Trial, support: float) -> Trial:
        """Scale the factors of each squeeze-and-excite until they fill their range.

        The other factor is scaled afterwards, and the product takes the gains of both.
        """
        graph = trial.problem.graph
        products = [node for node in graph.nodes if isinstance(node.op, ops.Mul)]
        factors = [
            x for node in products for x in node.inputs if x.type.size < node.output.type.size
        ]
        factors = [x for x in factors if not x.is_constant and not made_by(x, ops.Logistic)]
        if not factors:
            return trial
        numbers = group_channels(graph, _pinned(trial, self.context), set(factors))
        own = np.setdiff1d(np.concatenate([numbers[x] for x in factors]), PINNED)
        watched = {value: each for value, each in numbers.items() if np.isin(each, own).any()}
        if not watched:
            return trial
        tensors = self.summarize(trial, watched)
        _, most = gain_limits(tensors.values())
        for factor in (tensors[x.name] for x in factors if x in watched):
            np.minimum.at(most, factor.numbers, factor.room(np.ones_like(factor.low)))
        by_number = np.ones_like(most)
        by_number[own] = shrunk(most[own], support)
        gains = {name: by_number[tensor.numbers] for name, tensor in tensors.items()}
        return Trial(self.context.seen.scaled(trial.problem, gains))

    def summarize(
        self, trial: Trial, numbers: Mapping[Value, Array]
    ) -> dict[str, ActivationSummary]:
        seen = self.context.seen.channels(trial.problem)
        with_mixtures = self.context.seen.with_mixtures(trial.problem)

        def summary(value: Value) -> ActivationSummary:
            own = seen[value.name]
            low, high = expected_reach(with_mixtures[value.name], self.trusts)
            low = np.maximum(low, self.floors.get(value.name, -np.inf))
            clamp = activation_of(value.producer) if value.producer else ops.UNCLAMPED
            storage = _storage(trial, value)
            return ActivationSummary(numbers[value], low, high, own.variance, storage, clamp)

        return {value.name: summary(value) for value in numbers}


def _scalable_layers(trial: Trial, context: RefinementContext) -> list[Node[ops.Weighted]]:
    """The layers whose weights may change, be they integers or in float."""
    in_float = [
        node
        for node in filter(has_weights, trial.problem.graph.nodes)
        if trial.weights(node).quantization is None
        and node.inputs[1].name not in trial.problem.trained
        and layer_name(node) not in context.shared
    ]
    return context.free_layers(trial) + in_float


def _pinned(trial: Trial, context: RefinementContext) -> set[str]:
    """Tensors whose grids are decided, and the results of layers whose weights must stay."""
    nodes = trial.problem.graph.nodes
    held = {layer_name(node) for node in nodes if isinstance(node.op, ops.Weighted)}
    decided = (each for each in trial.solution.clusters if each.quantization and not is_open(each))
    tensors = {anchor.tensor for cluster in decided for anchor in cluster.anchors}
    return tensors | held - set(map(layer_name, _scalable_layers(trial, context)))


def _storage(trial: Trial, value: Value) -> Candidate:
    """A float tensor is quantized on its way into an integer layer."""
    own, problem = trial.solution[Anchor(value.name)].candidate, trial.problem
    return problem.candidates[problem.options.activations] if own == FLOAT else own
