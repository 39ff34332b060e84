"""Operators that fail near zero. Their operands are kept a code away from it."""

from dataclasses import replace

import numpy as np

from requant import ops
from requant.data import Samples
from requant.ir import Graph, Node, Rewriter, Value, rebuild
from requant.quantizer.calibration import Statistics, calibrate
from requant.quantizer.problem import Problem
from requant.quantizer.rules import layer_name

LEAST_STEPS = {(ops.Sqrt, 0): 0, (ops.Rsqrt, 0): 1, (ops.Log, 0): 1, (ops.Div, 1): 1}
"""By operator and operand."""


def domain_in_steps(problem: Problem, node: Node, index: int) -> ops.Clamp:
    """Where an operand must stay, in codes from its zero point."""
    least = LEAST_STEPS.get((node.op.__class__, index))
    if least is None or node.inputs[index].is_constant:
        return ops.UNCLAMPED
    seen = problem.observed(node.inputs[index])
    if isinstance(node.op, ops.Div) and seen.is_finite and seen.low < 0:
        return ops.Clamp(high=-least) if seen.high <= 0 else ops.UNCLAMPED
    return ops.Clamp(low=least) if seen.is_finite or index == 0 else ops.UNCLAMPED


def calibrate_problem(problem: Problem, samples: Samples) -> Statistics:
    """Calibrate with each operand as far from zero as its integer form will be.

    Otherwise the rsqrt of an epsilon, which no code stands for, would set its result's range.
    """
    threads = problem.options.threads
    if not problem.statistics:
        statistics = calibrate(problem.graph, samples, threads=threads)
        problem = replace(problem, statistics=statistics)
        if not domain_limits(problem):
            return statistics
    return calibrate(guarded(problem), samples, threads=threads)


def domain_limits(problem: Problem) -> dict[tuple[Node, int], ops.Clamp]:
    """In real values, for the operands that the samples brought within a step of zero."""
    limits = {}
    for node in problem.graph.nodes:
        asked = problem.types.get(layer_name(node), problem.options).activations
        for index, value in enumerate(node.inputs):
            steps = domain_in_steps(problem, node, index)
            if steps in (ops.UNCLAMPED, ops.RELU) or asked not in problem.candidates:
                continue
            if (seen := problem.observed(value)).is_finite:
                step = problem.candidates[asked].scale_for(seen)
                if np.abs(seen).min() < step:
                    limits[node, index] = ops.Clamp(steps.low * step, steps.high * step)
    return limits


def guarded(problem: Problem) -> Graph:
    """The float graph, with a clamp at each of those limits."""
    limits = domain_limits(problem)

    def visit(node: Node, b: Rewriter) -> tuple[Value, ...]:
        operands = [
            b.add(limits[node, index], b.mapped(x)) if (node, index) in limits else b.mapped(x)
            for index, x in enumerate(node.inputs)
        ]
        return b.add_many(node.op, *operands, like=[value.type for value in node.outputs])

    return rebuild(problem.graph, visit) if limits else problem.graph
