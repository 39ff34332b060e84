"""Cross-layer equalization: scaling channels, so that quiet ones get as many codes as loud ones.

Scaling a channel by s divides the rounding noise of its activations by s, and multiplies that of
the weights which read it by s. The sum is least where s squared is the size of those weights over
the spread of the activations, both counted in codes. A channel may grow until it fills its tensor's
range, and shrink until its weights fill theirs. Ranges then tighten, so this is done in rounds.

What is in float counts as if it were in int8. So a layer that widens leaves its neighbours their
gains, which the floor relies on when it chooses that layer.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from requant import ops
from requant.ir import Array, DType, Graph, Node, Value
from requant.ops.pointwise import activation_of
from requant.passes.matching import made_by
from requant.quantizer.problem import Problem
from requant.quantizer.refine.channel_statistics import ChannelStatistics
from requant.quantizer.refine.channels import PINNED, group_channels
from requant.quantizer.refine.gates import open_gates
from requant.quantizer.refine.im2col import Im2Col
from requant.quantizer.refine.ranges import calibrated
from requant.quantizer.refine.trial import RefinementContext, Trial, has_weights, is_open
from requant.quantizer.residual_stream import find_residual_stream
from requant.quantizer.rules import LayerTypes, layer_name
from requant.solver import FLOAT, Anchor, Candidate, Cap, Scheme

_ROUNDS = 8
_PACE = 0.7
"""A layer's inputs and outputs move at once, so a full step could overshoot."""
_LARGEST_GAIN = 2.0**8
_STEADINESS, _TRUST = (0.3, 0.6), (0.0, 0.8)
"""From how steady a channel is to the share, in decibels, of its unused range that it may take."""
_BOLD_TRUST = (0.6, 0.95)
"""The same in a poor model, where rounding costs far more than rare clipping can."""
_SHORT_SIDE = 0.5
"""Up to this share of a range's long side, its short side is cheap to extend. After a gate all
channels reach the same way below zero, so none could grow otherwise."""
_FEEDBACK_RELIEF = 2
"""How many times less a weight's rounding error costs, once it is fed back."""
_INDIFFERENCE = 20
"""So much less is the pull on a channel whose weights do not mind. It only keeps gains finite."""

_INT8_CODES = 127
SHUT = "its gate is shut below this"


def expected_reach(seen: ChannelStatistics, trusts: tuple[float, float]) -> tuple[Array, Array]:
    """How low and how high each channel may go on other samples.

    A channel that answers to rare things, such as a kind of animal, may have been quiet only by
    chance. The less steady it and its neighbours are, the more of the range it keeps in reserve.
    """
    is_live = seen.peaks > 0
    if not is_live.any():
        return np.zeros_like(seen.low), np.zeros_like(seen.high)
    steadiness = np.minimum(seen.steadiness, np.median(seen.steadiness[is_live]))
    trust = np.interp(steadiness, _STEADINESS, trusts)
    stretch = np.where(is_live, seen.peaks / seen.peaks.max(), 1) ** (trust - 1)

    def reach(ends: Array) -> Array:
        return np.where(is_live, np.minimum(ends * stretch, ends.max()), ends.max())

    return -reach(np.maximum(-seen.low, 0)), reach(np.maximum(seen.high, 0))


@dataclass(frozen=True)
class ActivationSummary:
    """The channels of an activation: their numbers, and how far each is expected to reach."""

    numbers: Array
    low: Array
    high: Array
    variance: Array
    storage: Candidate
    clamp: ops.Clamp

    def ends(self, gains: Array) -> tuple[float, float]:
        low, high = (self.low * gains).min(), (self.high * gains).max()
        if self.storage.scheme is not Scheme.ASYMMETRIC:
            return min(low, -high), max(high, -low)
        return low, high

    def step(self, gains: Array) -> float:
        low, high = self.ends(gains)
        return (high - low) / (self.storage.highest - self.storage.lowest) or 1.0

    def room(self, gains: Array) -> Array:
        """By how much each channel can grow before the tensor's range must grow by much."""
        low, high = self.ends(gains)
        least = _SHORT_SIDE * max(-low, high)
        return self._room_within(min(low, -least), max(high, least)) / gains

    def gain_limits(self) -> tuple[Array, Array]:
        """A clamp's bounds stay put. A channel must keep clear of them, or not be scaled at all."""
        low, high = self.clamp.low or -np.inf, self.clamp.high or np.inf
        most = self._room_within(low, high) if low < 0 < high else np.ones_like(self.low)
        return np.where(most > 1, 0, 1), np.maximum(most, 1)

    def _room_within(self, low: float, high: float) -> Array:
        used = np.maximum(self.low / (low or -1), self.high / (high or 1))
        return np.asarray(1 / np.maximum(used, 1e-30))


@dataclass(frozen=True)
class WeightSummary:
    """A layer's weights, summarized over its taps as [groups, output channels, input channels]."""

    source: str
    result: str
    peaks: Array
    energies: Array
    taps: int
    highest: int
    per_channel: bool

    @classmethod
    def of(cls, trial: Trial, node: Node[ops.Weighted]) -> "WeightSummary":
        layer, weights = Im2Col(node), trial.weights(node)
        highest, per_channel = _INT8_CODES, True
        if weights.quantization:
            highest, per_channel = weights.candidate.highest, weights.quantization.axis is not None
        filters = layer.filters(node.inputs[1].array)
        by_tap = filters.reshape(*filters.shape[:2], -1, node.input.shape[-1] // layer.groups)
        summary = np.abs(by_tap).max(2), np.square(by_tap).sum(2), by_tap.shape[2]
        return cls(node.input.name, node.output.name, *summary, highest, per_channel)

    def in_codes(self, gains_in: Array, gains_out: Array) -> tuple[Array, Array]:
        """What turns each weight into codes at these gains, and each output channel's scale."""
        groups = len(self.peaks)
        factors = gains_out.reshape(groups, -1, 1) / gains_in.reshape(groups, 1, -1)
        peaks = (self.peaks * factors).max(2 if self.per_channel else None, keepdims=True)
        scales = np.where(peaks > 0, peaks, 1) / self.highest
        return factors / scales, scales


def balance(tensors: Mapping[str, ActivationSummary], kernels: Sequence[WeightSummary]) -> Array:
    """The gain of each channel number."""
    least, most = _gain_limits(tensors.values())
    gains = np.ones_like(most)
    for _ in range(_ROUNDS):
        gains = np.clip(gains * _best_change(tensors, kernels, gains) ** _PACE, least, most)
    return gains


def _gain_limits(tensors: Collection[ActivationSummary]) -> tuple[Array, Array]:
    count = 1 + max(tensor.numbers.max() for tensor in tensors)
    least, most = np.full(count, 1 / _LARGEST_GAIN), np.full(count, _LARGEST_GAIN)
    least[PINNED] = most[PINNED] = 1
    for tensor in tensors:
        lower, upper = tensor.gain_limits()
        np.maximum.at(least, tensor.numbers, lower)
        np.minimum.at(most, tensor.numbers, upper)
    return least, most


def shrunk(gains: Array, support: float) -> Array:
    """A gain within `support` of 1 may be an accident of the samples. A far larger one is not."""
    with np.errstate(divide="ignore", invalid="ignore"):
        doubt = np.square(np.log(support) / np.log(gains))
    return np.asarray(gains ** (1 - np.fmin(doubt, 1)))


def _best_change(
    tensors: Mapping[str, ActivationSummary], kernels: Sequence[WeightSummary], gains: Array
) -> Array:
    least, most = np.zeros_like(gains), np.full_like(gains, np.inf)
    activation_noise, weight_noise, inherited = np.zeros((3, len(gains)))
    for tensor in tensors.values():
        np.minimum.at(most, tensor.numbers, tensor.room(gains[tensor.numbers]))
    for kernel in kernels:
        source, result = tensors[kernel.source], tensors[kernel.result]
        gains_in = gains[source.numbers]
        factors, scales = kernel.in_codes(gains_in, gains[result.numbers])
        filled = kernel.peaks * factors / kernel.highest
        variance = source.variance * gains_in**2
        noise = source.step(gains_in) ** 2 + inherited[source.numbers]
        energies = (kernel.energies * factors**2).mean(1).ravel()
        np.add.at(activation_noise, source.numbers, _FEEDBACK_RELIEF * noise * energies)
        np.maximum.at(least, source.numbers, filled.max(1).ravel())
        # A filter with a scale of its own and one input channel does not notice that one's gain.
        is_indifferent = kernel.per_channel and kernel.peaks.shape[2] == 1
        pull = kernel.taps / (_INDIFFERENCE if is_indifferent else 1)
        np.add.at(weight_noise, source.numbers, pull * variance)
        if not kernel.per_channel:
            # With one scale for all filters, a channel's gain also decides how fine its own are.
            np.minimum.at(most, result.numbers, 1 / np.maximum(filled.max(2).ravel(), 1e-30))
            made = scales.item() ** 2 * kernel.taps * variance.reshape(len(filled), -1).sum(1)
            np.add.at(inherited, result.numbers, made.repeat(filled.shape[1]))
            inherited[PINNED] = 0
    ideal = ((activation_noise + 1e-30) / (weight_noise + 1e-30)) ** 0.25
    return np.asarray(np.clip(ideal, least, most))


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
    trusts: tuple[float, float] = _TRUST

    def run(self, trial: Trial) -> Trial | None:
        if not self.context.support:
            return None
        trial = self._fill_excitations(trial)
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
        by_number = shrunk(balance(tensors, kernels), self.context.support)
        gains = {name: by_number[tensor.numbers] for name, tensor in tensors.items()}
        caps = (
            Cap(Anchor(name), (tensors[name].low * gains[name]).min(), np.inf, why=SHUT)
            for name in self.floors
            if name in tensors
        )
        problem = self.context.seen.scaled(problem, {x.name: gains[x.name] for x in movable})
        return calibrated(replace(problem, facts=(*problem.facts, *caps)), self.context.seen)

    def _fill_excitations(self, trial: Trial) -> Trial:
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
        _, most = _gain_limits(tensors.values())
        for factor in (tensors[x.name] for x in factors if x in watched):
            np.minimum.at(most, factor.numbers, factor.room(np.ones_like(factor.low)))
        by_number = np.ones_like(most)
        by_number[own] = shrunk(most[own], self.context.support)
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
