"""Ranges of least expected error: for activations that share a scale, and for coarse weights.

A narrow range clips the tail, and a wide one rounds coarsely. The histograms show both errors, and
an exponential fitted to each tail stands for the larger values that other samples will bring.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from requant import ops
from requant.ir import Array, DType, Node, Value, is_a
from requant.quantizer.problem import Problem
from requant.quantizer.refine.channel_statistics import ChannelStatistics
from requant.quantizer.refine.histograms import Histogram
from requant.quantizer.refine.im2col import Im2Col
from requant.quantizer.refine.observations import Observations
from requant.quantizer.refine.trial import RefinementContext, Trial, is_open, without_heads
from requant.quantizer.rules import operand_anchor
from requant.runtime.observers import merged
from requant.solver import Anchor, Candidate, Cluster, Constraint, Interval, Range, Salience, Scheme

_SHARES = np.geomspace(1 / 16, 1, 64, endpoint=False)
"""The ends that are tried within the furthest value seen, as shares of it."""
_MOST_DECAYS = 10
"""How far along a tail's exponential the ends that are tried beyond that value go."""
_TAIL_VALUES = 16
_LOUDER = 1.2
_DEVIATIONS = 1.3
"""Inputs of another kind move a channel's level by this many deviations of its logarithm."""
_WIDE_HEADROOM = 2.0
"""With 16 bits, one of them buys more as room than as resolution."""
_RUNAWAY, _RUNAWAY_SHARES = 16, (0.002, 0.1)
"""A state runs away if some such share of its values reach beyond that part of its range."""

_MOST_VALUES = 2**17
_TOLERANCE = 0.02
_TIE_BREAK = 1 + 2.0**-12
"""Where zero lies midway between two levels, every value is a tie, and float error would decide
each. A step this much longer sends neighbouring levels the same way, which layers notice less."""
_LEVEL_SAMPLES = 8
_WEIGHT_SHARES = np.concatenate([np.geomspace(1, 0.4, 16), np.geomspace(0.36, 0.02, 16)])
"""The parts of the largest weight that are tried as the end of the range."""
_PATIENCE = 4


@dataclass(frozen=True)
class Tail:
    """A tensor's values as seen from one end: signed to grow outwards, the furthest first."""

    values: Array
    counts: Array
    weight: float
    """What a unit of squared error costs in one value on this side of zero."""
    louder: float = _LOUDER
    """One sample in so many will be this much louder throughout than any seen."""

    @property
    def furthest(self) -> float:
        return float(self.values[0])

    @cached_property
    def decay(self) -> float:
        """The scale of the exponential. It is 0 where values pile up against a limit."""
        ranks = np.cumsum(self.counts)
        rank = min(_TAIL_VALUES, max(ranks[-1] // 3, 2), ranks[-1])
        return (self.furthest - float(self.values[np.searchsorted(ranks, rank)])) / math.log1p(rank)

    @property
    def rounded(self) -> float:
        """What a unit of rounding noise costs. Zero has a code of its own, and no such noise."""
        return self.weight * float(self.counts[self.values > 0].sum())

    def clipping(self, ends: Array, samples: float) -> Array:
        """The cost of saturating at each of `ends`."""
        cost = self._seen_beyond(ends)
        if decay := self.decay:
            cost += self.louder**2 * self._seen_beyond(ends / self.louder) / samples
            short = np.maximum(self.furthest - ends, 0)
            chance = np.exp(-np.maximum(ends - self.furthest, 0) / decay)
            cost += chance * ((short + decay) ** 2 + decay**2)
        return self.weight * cost

    def _seen_beyond(self, ends: Array) -> Array:
        beyond = np.searchsorted(-self.values, -ends)
        count, total, squares = (
            np.cumsum(np.append(0, self.counts * self.values**power))[beyond] for power in range(3)
        )
        return np.asarray(squares - 2 * ends * total + ends**2 * count)


def range_with_headroom(below: Sequence[Tail], above: Sequence[Tail]) -> Interval:
    def end(tails: Sequence[Tail]) -> float:
        return max(_reach(tails, _MOST_DECAYS), _with_room(tails, _WIDE_HEADROOM))

    return Interval(-end(below), end(above))


def least_error_range(
    below: Sequence[Tail],
    above: Sequence[Tail],
    storage: Candidate,
    samples: float,
    *,
    room: float | None = None,
) -> Interval:
    """With `room` nothing is clipped, and the range holds so many times what was seen."""
    lows, highs = _trial_ends(below, room), _trial_ends(above, room)
    if storage.scheme is not Scheme.ASYMMETRIC:
        lows = highs = np.union1d(lows, highs)
        if room:
            lows = highs = lows[lows >= _with_room([*below, *above], room)]
    scales, _ = storage.fit(*np.meshgrid(-lows, highs, indexing="ij"))
    cost = sum(tail.rounded for tail in (*below, *above)) * scales**2 / 12
    for tail in below:
        cost += tail.clipping(lows, samples)[:, None]
    for tail in above:
        cost += tail.clipping(highs, samples)
    low, high = np.unravel_index(cost.argmin(), cost.shape)
    return Interval(-float(lows[low]), float(highs[high]))


def _trial_ends(tails: Sequence[Tail], room: float | None) -> Array:
    least = _with_room(tails, room or 1)
    louder = max(tail.louder for tail in tails)
    beyond = np.linspace(least, max(_reach(tails, _MOST_DECAYS), louder * least), 32)
    return np.asarray(np.unique(beyond) if room else np.union1d(least * _SHARES, beyond))


def _with_room(tails: Sequence[Tail], room: float) -> float:
    """Values that pile up against a limit need none."""
    return max(0, *(tail.furthest * (room if tail.decay else 1) for tail in tails))


def _reach(tails: Sequence[Tail], decays: float) -> float:
    return max(0, *(tail.furthest + decays * tail.decay for tail in tails))


def range_for_levels(values: Array, seen: Interval, storage: Candidate) -> Interval | None:
    """The range whose codes are as far apart as the levels of `values`, if they have levels.

    Inputs that are quantized already, as pixels are, lose nothing on their own grid.
    """
    steps = storage.highest - storage.lowest
    levels = np.unique(values.ravel()[:: values.size // _MOST_VALUES | 1]).astype(np.float64)
    if storage.scheme is not Scheme.ASYMMETRIC or not 2 <= len(levels) <= steps + 1:
        return None
    offsets = levels - levels[0]
    step = offsets[-1] / round(offsets[-1] / np.diff(levels).min())
    low, high = min(seen.low, 0), max(seen.high, 0)
    needed = (high - low) / step
    # A few levels are no evidence of a limit, and much of the range would go unused.
    if _off_whole(offsets / step).max() > _TOLERANCE or not steps / 2 < needed < steps + _TOLERANCE:
        return None
    if _off_whole(levels[0] / step) > 0.5 - _TOLERANCE:
        step *= _TIE_BREAK
    spare = steps * step - (high - low)
    low -= spare / 2 if low < 0 else 0
    return Interval(low, low + steps * step)


def _off_whole(numbers: Array) -> Array:
    return np.asarray(np.abs(numbers - np.rint(numbers)))


def calibrated(problem: Problem, seen: Observations) -> Trial:
    """A fresh start from the problem's statistics."""
    facts = tuple(fact for fact in problem.facts if not _is_proposal(fact))
    return with_headroom(Trial(replace(problem, facts=facts)), seen)


def with_headroom(trial: Trial, *seen: Observations) -> Trial:
    """Room in every wide tensor, beyond all that was `seen`.

    That is insurance against rare inputs, which a few held-out samples cannot price. So every
    trial has it, and no search may trade it away.
    """
    if not any(map(is_wide, trial.solution.clusters)):
        return trial
    histograms = merged(pair for each in seen for pair in _histograms(trial, each).items())
    proposals: list[Range] = []
    for cluster, tensors in _open_activations(trial):
        if is_wide(cluster):
            ends = range_with_headroom(*_tails_of_all(trial, histograms, tensors))
            proposals += _proposals(cluster, ends, "this leaves room for larger values")
    return trial.with_facts(proposals) if proposals else trial


def is_wide(cluster: Cluster) -> bool:
    return cluster.candidate.dtype is DType.INT16


def choose_ranges(
    trial: Trial, context: RefinementContext, *, only_ports: bool = False
) -> Trial | None:
    """Ranges for the 8-bit tensors, or for only those at the ports and the logits."""
    # Under the effort asked for, the solver also leaves out what a saturating reader ignores.
    if trial.problem.options != context.options:
        trial = replace(trial, problem=replace(trial.problem, options=context.options))
    graph = trial.problem.graph
    exposed = {value for each in (graph, without_heads(graph)) for value in each.outputs.values()}
    batch = context.seen.samples.spread(_LEVEL_SAMPLES).read()
    inputs = {value: batch[port] for port, value in graph.inputs.items()}
    channels, histograms = context.seen.channels(trial.problem), _histograms(trial, context.seen)
    samples = context.effective_samples(trial.problem)
    output_room = 1 + 2 / (1 + samples)

    def choose(cluster: Cluster, tensors: Sequence[Value]) -> tuple[Interval, str]:
        if ends := _on_levels(trial, cluster, tensors, inputs):
            return ends, "the samples lie on evenly spaced levels, and this gives each a code"
        room = None if exposed.isdisjoint(tensors) else output_room
        needs_reserve = trial.is_filled and not room
        louder = max(_louder(channels[x.name]) for x in tensors) if needs_reserve else _LOUDER
        ends = least_error_range(
            *_tails_of_all(trial, histograms, tensors, louder),
            cluster.candidate,
            samples,
            room=room,
        )
        return ends, "this leaves the least error from clipping and rounding together"

    proposals: list[Range] = []
    for cluster, tensors in _open_activations(trial):
        is_port = any(value in exposed or value in inputs for value in tensors)
        if not is_wide(cluster) and (is_port or not only_ports):
            proposals += _proposals(cluster, *choose(cluster, tensors))
    return trial.with_facts(proposals)


def _louder(seen: ChannelStatistics) -> float:
    """Deep in a network, channels answer to kinds of things, and other kinds go far beyond."""
    varying = seen.variety[seen.peaks > 0]
    deviation = math.sqrt(math.log1p(np.median(varying) ** 2)) if varying.size else 0
    return max(math.exp(_DEVIATIONS * deviation), _LOUDER)


def saturate_states(trial: Trial, context: RefinementContext) -> Trial | None:
    """Clip the few elements of a wide state that run away, as an LSTM's cells can for ever.

    No headroom would hold them. They are beyond the range all the time, so that held-out steps do
    show what clipping them costs. The product of such a state and a gate is clipped alike.
    """
    graph = trial.problem.graph
    carriers = {graph.inputs[state.input] for state in graph.states}
    proposals: list[Range] = []
    for cluster, tensors in _open_activations(trial) if carriers else ():
        gated = [
            x for x in tensors if is_a(x.producer, ops.Mul) and carriers & {*x.producer.inputs}
        ]
        found = gated or [x for x in tensors if x in carriers]
        if is_wide(cluster) and found and (end := _end_of_bulk(trial, context.seen, found)):
            carriers.update(tensors)
            proposals += _proposals(cluster, Interval(-end, end), "a few of its values run away")
    if not proposals:
        return None
    anchors = {each.anchor for each in proposals}
    kept = (f for f in trial.problem.facts if not (_is_proposal(f) and f.anchor in anchors))
    return replace(trial, problem=replace(trial.problem, facts=(*kept, *proposals)))


def _end_of_bulk(trial: Trial, seen: Observations, tensors: Sequence[Value]) -> float | None:
    """A small part of the range seen, if a steady few of the values lie beyond it."""
    below, above = _tails_of_all(trial, _histograms(trial, seen), tensors)
    end = max(tail.furthest for tail in (*below, *above)) / _RUNAWAY
    beyond = sum(tail.counts[tail.values > end].sum() for tail in (*below, *above))
    least, most = _RUNAWAY_SHARES
    return end if least < beyond / sum(tail.counts.sum() for tail in above) < most else None


def _open_activations(trial: Trial) -> Iterator[tuple[Cluster, list[Value]]]:
    for cluster in filter(is_open, trial.solution.clusters):
        tensors = _tensors(trial, cluster)
        if not all(_is_saturated(trial, value) for value in tensors):
            yield cluster, tensors


def _is_saturated(trial: Trial, value: Value) -> bool:
    """Whether it goes beyond what its readers heed at both ends, which leaves nothing to choose."""
    seen, need = trial.problem.observed(value), trial.solution.needs[Anchor(value.name)]
    return seen.low < need.low and need.high < seen.high


def _proposals(cluster: Cluster, ends: Interval, why: str) -> list[Range]:
    makers = [fact.anchor for fact in cluster.deciders if not fact.anchor.reader]
    return [Range(anchor, *ends, Salience.PROPOSED, why=why) for anchor in makers]


def _is_proposal(fact: Constraint) -> bool:
    return isinstance(fact, Range) and fact.salience is Salience.PROPOSED


def _tensors(trial: Trial, cluster: Cluster) -> list[Value]:
    problem = trial.problem
    names = [each.tensor for each in cluster.anchors if not each.reader]
    values = [problem.graph.by_name[name] for name in names if name in problem.statistics]
    return [value for value in values if value.type.size]


def _on_levels(
    trial: Trial, cluster: Cluster, tensors: Sequence[Value], inputs: Mapping[Value, Array]
) -> Interval | None:
    fed = [inputs[value].ravel() for value in tensors if value in inputs]
    seen = Interval.hull(map(trial.problem.observed, tensors))
    return range_for_levels(np.concatenate(fed), seen, cluster.candidate) if fed else None


def _histograms(trial: Trial, seen: Observations) -> Mapping[str, Histogram]:
    names = (value.name for _, tensors in _open_activations(trial) for value in tensors)
    return seen.histograms(trial.problem, names)


def _tails_of_all(
    trial: Trial,
    histograms: Mapping[str, Histogram],
    tensors: Sequence[Value],
    louder: float = _LOUDER,
) -> tuple[list[Tail], list[Tail]]:
    pairs = [_tails(trial, value, histograms[value.name], louder) for value in tensors]
    return [below for below, _ in pairs], [above for _, above in pairs]


def _tails(trial: Trial, value: Value, histogram: Histogram, louder: float) -> tuple[Tail, Tail]:
    seen = trial.problem.observed(value)
    need = seen.clipped(trial.solution.needs[Anchor(value.name)])
    centres = histogram.centres.astype(np.float64)
    # The outermost bins hold the extremes, which are known exactly.
    centres[[centres.argmin(), centres.argmax()]] = seen
    centres = centres.clip(*need)
    readers = trial.problem.graph.users[value]

    def tail(sign: int) -> Tail:
        order = np.argsort(-sign * centres, kind="stable")
        heed = max((_heed(reader, sign) for reader in readers), default=1)
        weight = heed / max(value.type.size, 1)
        return Tail(sign * centres[order], histogram.counts[order], weight, louder)

    return tail(-1), tail(1)


def _heed(reader: Node, sign: int) -> float:
    """The share of the squared error in an operand of this sign that a node passes on."""
    match reader.op:
        case ops.Sqrt() | ops.Rsqrt() | ops.Log() if sign < 0:
            return 0.0
        case ops.LeakyRelu(slope=slope) if sign < 0:
            return float(slope**2)
        case ops.Prelu() if sign < 0 and reader.inputs[1].is_constant:
            return float(np.square(reader.inputs[1].array).mean())
        case ops.AveragePool(window=window):
            # Clipped values come in patches, so they average out more slowly than noise does.
            return float(math.prod(window.kernel) ** -0.5)
    return 1.0


def clip_weights(trial: Trial, context: RefinementContext) -> Trial | None:
    problem = trial.problem
    layers = [node for node in context.free_layers(trial) if _is_coarse(trial.weights(node))]
    if not layers:
        return None
    seen = context.seen.channels(problem)
    return trial.with_facts(
        [_propose(node, trial.weights(node), seen[node.input.name]) for node in layers]
    )


def _is_per_tensor(weights: Cluster) -> bool:
    return weights.quantization is not None and weights.quantization.axis is None


def _is_coarse(weights: Cluster) -> bool:
    return weights.candidate.dtype.bits < 8 or _is_per_tensor(weights)


def _propose(node: Node[ops.Weighted], weights: Cluster, seen: ChannelStatistics) -> Range:
    layer = Im2Col(node)
    filters = layer.filters(node.inputs[1].array)
    # The bias makes up for an input's mean, except at a padded border.
    liveliness = 0.9 * seen.variance + 0.1 * seen.squares / seen.count
    if layer.depth * layer.groups % len(liveliness):
        liveliness = np.ones(layer.groups)
    importance = np.broadcast_to(layer.columns(liveliness.astype(np.float32)), filters.shape)
    rows = (1 if _is_per_tensor(weights) else layer.channels, -1)
    ends = _least_error_ends(filters.reshape(rows), importance.reshape(rows), weights.candidate)
    why = "clipping the largest weights leaves the least error"
    if _is_per_tensor(weights):
        return Range(operand_anchor(node, 1), -ends.item(), ends.item(), Salience.PROPOSED, why=why)
    axis = node.op.channel_axis
    return Range(operand_anchor(node, 1), -ends, ends, Salience.PROPOSED, axis, why=why)


def _least_error_ends(rows: Array, importance: Array, storage: Candidate) -> Array:
    """For each row, the magnitude to give the highest code."""
    peaks = np.abs(rows).max(1).astype(np.float64)
    ends, least = peaks.copy(), np.full(len(rows), np.inf)
    idle = 0
    for share in _WEIGHT_SHARES:
        scales, _ = storage.fit(-peaks * share, peaks * share)
        steps = scales[:, None].astype(np.float32)
        errors = rows - np.rint(rows / steps).clip(storage.lowest, storage.highest) * steps
        costs = np.einsum("ij,ij,ij->i", errors, errors, importance)
        better = costs < least
        ends[better], least[better] = peaks[better] * share, costs[better]
        idle = 0 if better.any() else idle + 1
        if idle == _PATIENCE:
            break
    return np.asarray(ends)
