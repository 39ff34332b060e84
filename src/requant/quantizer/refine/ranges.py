"""Proposing a range for each set of activations that share a scale."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Array, Node, Value
from requant.quantizer.refine.draft import RefinementContext, Trial, is_open
from requant.quantizer.refine.judge import without_heads
from requant.quantizer.refine.lattice import range_for_levels
from requant.quantizer.refine.tails import Tail, least_error_range, range_with_headroom
from requant.solver import Anchor, Cluster, Interval, Range, Salience

_LEVEL_SAMPLES = 8


def choose_ranges(
    trial: Trial, context: RefinementContext, caution: float = 1.0, *, only_headroom: bool = False
) -> Trial | None:
    """`only_headroom` leaves the 8-bit tensors within the graph as they are."""
    # Under the effort asked for, the solver also leaves out what a saturating reader ignores.
    trial = Trial(replace(trial.problem, options=context.options))
    graph = trial.problem.graph
    exposed = {value for each in (graph, without_heads(graph)) for value in each.outputs.values()}
    batch = context.samples.spread(_LEVEL_SAMPLES).read()
    inputs = {value: batch[port] for port, value in graph.inputs.items()}

    def choose(cluster: Cluster, tensors: Sequence[Value]) -> tuple[Interval, str]:
        if ends := _on_levels(trial, cluster, tensors, inputs):
            return ends, "the samples lie on evenly spaced levels, and this gives each a code"
        below, above = zip(*(_tails(trial, value) for value in tensors), strict=True)
        if cluster.candidate.dtype.bits > 8:
            return range_with_headroom(below, above), "this leaves room for larger values"
        ends = least_error_range(
            below,
            above,
            cluster.candidate,
            len(context.samples),
            may_clip=exposed.isdisjoint(tensors),
            caution=caution,
        )
        return ends, "this leaves the least error from clipping and rounding together"

    facts = []
    for cluster in filter(is_open, trial.solution.clusters):
        tensors = _tensors(trial, cluster)
        is_inner = cluster.candidate.dtype.bits <= 8 and exposed.isdisjoint(tensors)
        if tensors and not (only_headroom and is_inner and inputs.keys().isdisjoint(tensors)):
            ends, why = choose(cluster, tensors)
            makers = [fact.anchor for fact in cluster.deciders if not fact.anchor.reader]
            facts += [Range(anchor, *ends, Salience.PROPOSED, why=why) for anchor in makers]
    return trial.with_facts(facts) if facts else None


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


def _tails(trial: Trial, value: Value) -> tuple[Tail, Tail]:
    histogram = trial.problem.statistics[value.name].histogram
    assert histogram is not None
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
        return Tail(sign * centres[order], histogram.counts[order], heed / max(value.type.size, 1))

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
