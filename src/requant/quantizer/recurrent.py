"""The constraints of the layers that run over time: loops, and the fused LSTM."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import Array, DType, Node, is_a
from requant.quantizer.problem import INT16_STORAGE, Problem
from requant.quantizer.rules import Layer, layer_name
from requant.solver import (
    Allow,
    Anchor,
    Candidate,
    Cap,
    Constraint,
    Couple,
    Fixed,
    Floor,
    Link,
    Range,
    ScaleProduct,
    Scheme,
)

_CELL = replace(INT16_STORAGE.activations, power_of_two=True)
_LARGEST_CELL = 63.0
_USUAL_CELL = 8.0


def recurrent_constraints(problem: Problem, layer: Layer, position: int) -> Iterator[Constraint]:
    """All that is said of an integer layer's operands and results."""
    node = layer.node
    for index, value in enumerate(node.inputs):
        if value.dtype.is_float and not value.is_constant:
            why = f"{layer.title} reads it"
            yield Link(layer.operand(index), Anchor(value.name), position, why=why)
    yield from _lstm(problem, layer, node) if is_a(node, ops.Lstm) else _loop(problem, layer)


def _loop(problem: Problem, layer: Layer) -> Iterator[Constraint]:
    anchors = layer.operands + layer.results
    for anchor in anchors:
        yield _allow(
            anchor, layer.candidate, f"{layer.title} computes in {layer.types.activations}"
        )
    if loop := problem.loops.get(layer_name(layer.node)):
        grids = filter(None, (each.quantization for each in loop.operand_types + loop.result_types))
        for anchor, grid in zip(anchors, grids, strict=True):
            yield Fixed(anchor, grid, why=f"every step of {layer.title} has it on this grid")


def _lstm(problem: Problem, layer: Layer, node: Node[ops.Lstm]) -> Iterator[Constraint]:
    x, hidden, cell, weights, recurrent, bias = layer.operands
    sequence, last_hidden, last_cell = layer.results
    for anchor in (x, hidden):
        yield _allow(
            anchor, layer.candidate, f"{layer.title} computes in {layer.types.activations}"
        )
    for before, after in ((hidden, sequence), (hidden, last_hidden), (cell, last_cell)):
        yield Couple(before, after, why=f"{layer.title} keeps its state on one grid")
    for value, anchor in zip((node.input, *node.outputs), (x, *layer.results), strict=True):
        yield problem.range_of(value, anchor)

    # The samples show the cell only after a last step.
    seen = problem.observed(node.outputs[2])
    reach = min(node.op.cell_clip.high, max(-2 * seen.low, 2 * seen.high, _USUAL_CELL))
    yield _allow(cell, _CELL, f"this is the cell of {layer.title}")
    yield Range(cell, -reach, reach, why="the cell may reach this between the steps seen")
    yield Cap(cell, -_LARGEST_CELL, _LARGEST_CELL, why="the kernel's tanh takes no coarser cell")
    yield Floor(cell, 2.0**-15, why="the kernel's tanh takes no finer cell")

    storage = problem.description.storage[layer.types.activations]
    by_gate = Candidate(DType.INT8, Scheme.SYMMETRIC, True, problem.options.power_of_two, True)
    for anchor, value in zip((weights, recurrent), node.inputs[3:5], strict=True):
        peaks = _largest_of_gate(value.array)
        yield _allow(anchor, by_gate, f"these are weights of {layer.title}")
        yield Range(anchor, -peaks, peaks, axis=0, why="the values of its gate span this")
    biases = Candidate(storage.bias, Scheme.EXPLICIT, per_channel=True)
    yield _allow(bias, biases, f"this is the bias of {layer.title}")
    yield ScaleProduct(bias, (x, weights), why="a bias is added to products")
    least = _largest_of_gate(node.inputs[5].array) / (DType.INT32.highest / 4)
    yield Floor(weights, least, over=(x,), why=f"the bias of {layer.title} must fit")


def _allow(anchor: Anchor, candidate: Candidate, why: str) -> Allow:
    return Allow(anchor, frozenset([candidate]), why=why)


def _largest_of_gate(values: Array) -> Array:
    """For each row. The kernel takes one scale for all the rows of a gate."""
    peaks = np.abs(values, dtype=np.float64).reshape(ops.Lstm.gates, -1).max(1)
    return np.repeat(peaks, len(values) // ops.Lstm.gates)
