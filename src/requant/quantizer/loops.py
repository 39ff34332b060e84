"""Loops. A body is a problem of its own, whose samples are the steps that the float loop took.

So one set of scales and weights serves every step. It computes in 16 bits where the target can,
whatever the layers around it do: a state gathers the errors of all the steps that it remembers.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from requant import ops
from requant.data import Samples, open_samples
from requant.ir import Array, DType, Graph, Node, Rewriter, is_a
from requant.options import Effort
from requant.quantizer.preparation import prepare
from requant.quantizer.problem import Problem
from requant.quantizer.refine.fitting import fit_layers
from requant.quantizer.refine.observations import Observations
from requant.quantizer.refine.trial import RefinementContext, Trial
from requant.quantizer.rules import layer_name, port_anchor
from requant.runtime.observers import Reducer, observe, reducing
from requant.solver import Anchor, Constraint, Couple

_MOST_STEPS = 2**13
_MOST_BYTES = 2**25
_HEADROOM = 2
"""One of 16 bits is kept for the states that other sequences will reach."""
_THOROUGHNESS = 8
"""A step gives a dense layer only one row to be fitted on."""

Observe = Callable[[Problem, Samples | None], Problem]
"""It gives a problem its statistics, and its own loops."""


def quantize_loops(problem: Problem, samples: Samples | None, observe_body: Observe) -> Problem:
    loops = [node for node in problem.graph.nodes if is_a(node, ops.Scan)]
    steps = _sample_steps(problem, loops, samples) if loops and samples is not None else {}
    integer = {
        layer_name(node): _quantize_loop(problem, node.op, steps.get(node), observe_body)
        for node in loops
    }
    return replace(problem, loops=integer)


def _quantize_loop(
    outer: Problem, loop: ops.Scan, steps: Samples | None, observe_body: Observe
) -> ops.Scan:
    dtype = outer.loop_type
    options = replace(
        outer.options, activations=dtype, weights=DType.INT8, input_type=dtype, output_type=dtype
    )
    problem = observe_body(prepare(loop.body, outer.description, options), steps)
    if dtype is DType.INT16:
        statistics = {
            name: replace(seen, low=_HEADROOM * seen.low, high=_HEADROOM * seen.high)
            for name, seen in problem.statistics.items()
        }
        problem = replace(problem, statistics=statistics)
    trial = Trial(problem).with_facts(list(_carry_constraints(problem, loop.carries)))
    if steps is not None and options.effort is not Effort.MINMAX:
        context = RefinementContext(Observations(steps), options, shared=frozenset())
        trial = fit_layers(trial, context, _THOROUGHNESS) or trial
    return replace(loop, body=trial.integer)


def _carry_constraints(problem: Problem, carries: int) -> Iterator[Constraint]:
    graph = problem.graph
    ports = zip(graph.inputs.values(), graph.outputs.items(), strict=False)
    for before, (port, after) in list(ports)[:carries]:
        if before.dtype.is_float:
            why = "the next step reads these very codes"
            yield Couple(Anchor(before.name), port_anchor(port, after.name), why=why)
            yield problem.range_of(after, Anchor(before.name))


@dataclass(frozen=True)
class _Steps:
    rows: Array

    @staticmethod
    def of(stride: int, sequences: Array) -> "_Steps":
        return _Steps(sequences.reshape(-1, *sequences.shape[2:])[::stride].copy())

    def merge(self, other: "_Steps") -> "_Steps":
        return _Steps(np.concatenate([self.rows, other.rows]))


def _sample_steps(
    problem: Problem, loops: list[Node[ops.Scan]], samples: Samples
) -> Mapping[Node[ops.Scan], Samples]:
    """What each body reads, at as many steps as calibration needs."""
    b = Rewriter(problem.graph)
    traces, reducers = {}, dict[str, Reducer[_Steps]]()
    for node in loops:
        b.layer, loop = node.layer, node.op
        stacked = _tracing(loop).apply(b, *node.inputs)[loop.carries :]
        traces[node] = {port: y.name for port, y in zip(loop.body.inputs, stacked, strict=True)}
        reducer = reducing(partial(_Steps.of, _stride(loop, len(samples))))
        reducers |= dict.fromkeys(traces[node].values(), reducer)
    graph: Graph = replace(problem.graph, nodes=(*problem.graph.nodes, *b.nodes))
    seen = observe(graph, samples, reducers, threads=problem.options.threads, label="Tracing loops")
    return {
        node: open_samples(
            {port: seen[name].rows for port, name in names.items()}, node.op.body.input_types
        )
        for node, names in traces.items()
    }


def _tracing(loop: ops.Scan) -> ops.Scan:
    """The loop that stacks its body's inputs, instead of its further outputs."""
    body = loop.body
    carried = dict(list(body.outputs.items())[: loop.carries])
    echoes = {f"echo_{index}": value for index, value in enumerate(body.inputs.values())}
    return replace(loop, body=body.with_outputs(carried | echoes))


def _stride(loop: ops.Scan, samples: int) -> int:
    """It has no factor in common with the length, so every time in a sequence gets its turn."""
    size = sum(each.nbytes for each in loop.body.input_types.values())
    least = math.ceil(samples * loop.steps * max(1 / _MOST_STEPS, size / _MOST_BYTES))
    return next(stride for stride in count(least) if math.gcd(stride, loop.steps) == 1)
