"""The constraints on a graph's inputs and outputs."""

from collections.abc import Iterator

from requant import ops
from requant.ir import DType, Value
from requant.quantizer.layers import port_anchor
from requant.quantizer.problem import Problem
from requant.solver import FLOAT, Allow, Anchor, Candidate, Constraint, Link


def input_constraints(problem: Problem) -> Iterator[Constraint]:
    allowed = _allowed(problem, problem.options.input_type)
    for value in problem.graph.inputs.values():
        if value.dtype.is_float:
            yield Allow(Anchor(value.name), allowed, why="it is an input")
            yield problem.range_of(value, Anchor(value.name))


def output_constraints(problem: Problem) -> Iterator[Constraint]:
    graph = problem.graph
    for port, value in graph.outputs.items():
        if not value.dtype.is_float:
            continue
        anchor = port_anchor(port, value.name)
        asked = problem.options.output_type or (DType.FLOAT32 if _is_verdict(value) else None)
        yield Allow(anchor, _allowed(problem, asked), why="it is an output")
        if value.is_constant:
            yield problem.range_of(value, anchor)
        else:
            yield Link(anchor, Anchor(value.name), len(graph.nodes), why="it is an output")


def _is_verdict(value: Value) -> bool:
    """Whether it is one of several results of a foreign operator, such as a detector's last.

    Those hold classes and counts in floats, which any scale would spoil.
    """
    node = value.producer
    return node is not None and isinstance(node.op, ops.Opaque) and len(node.outputs) > 1


def _allowed(problem: Problem, asked: DType | None) -> frozenset[Candidate]:
    """The types that the integer graph may have at a port. A later pass bridges what remains."""
    integers = frozenset(problem.candidates.values())
    if asked is None:
        least = problem.options.activations.bits
        return frozenset(each for each in integers if each.dtype.bits >= least)
    if asked is DType.FLOAT32:
        return integers | {FLOAT}
    return frozenset(each for each in integers if each.dtype.bits == asked.bits) or integers
