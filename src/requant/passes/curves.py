"""Recognizing a GELU that an exporter spelled out, by its values.

It has a dozen spellings. So instead of matching each, we take any short stretch of
arithmetic that depends on a single tensor, evaluate it, and compare it with the known curves.
"""

import math
from collections.abc import Iterator

import numpy as np

from requant import ops
from requant.ir import Array, Node, Rewriter, Value, rewrite
from requant.passes.matching import is_float

_CURVES = (ops.Gelu(), ops.Gelu(approximate=True))
_FAR = np.geomspace(8, 1e6, 24)
_PROBES = np.concatenate([-_FAR, np.linspace(-8, 8, 257), _FAR])
_HEIGHTS = {curve: curve.evaluate(_PROBES) for curve in _CURVES}
_TOLERANCE = 2e-5  # passes constants cut to five digits; the two GELUs are 5e-4 apart
_LONGEST_SPELLING = 12


@rewrite(ops.Mul, ops.Div, ops.Add)
def recognize_gelu(node: Node, b: Rewriter) -> Value | None:
    """A GELU, or a multiple of one: the factor may come later, or be folded elsewhere."""
    for x, steps in _stretches(node):
        is_bent = any(isinstance(step.op, ops.Pointwise) for step in steps)
        if x.type != node.output.type or not is_bent:
            continue
        heights = _evaluate(x, steps)
        factor = heights[-1] / _PROBES[-1]
        for curve, expected in _HEIGHTS.items():
            if factor and np.allclose(heights / factor, expected, _TOLERANCE, _TOLERANCE):
                if math.isclose(factor, 1, rel_tol=_TOLERANCE):
                    return b.add(curve, x)
                if len(steps) > 2:
                    return b.add(ops.Mul(), b.add(curve, x), b.constant(factor))
    return None


def _stretches(last: Node) -> Iterator[tuple[Value, list[Node]]]:
    """Each nearby tensor that alone determines `last`, with the nodes between, in order."""
    nearby, seen = [last.output], {last.output}
    for value in nearby:
        if len(nearby) <= _LONGEST_SPELLING and value.producer and _is_step(value.producer):
            fresh = [x for x in dict.fromkeys(value.producer.inputs) if x not in seen]
            seen.update(fresh)
            nearby += [x for x in fresh if not x.is_constant]
    for x in nearby[1:]:
        steps: list[Node] = []
        if _collect(last.output, x, seen, steps):
            yield x, steps


def _collect(value: Value, x: Value, nearby: set[Value], steps: list[Node]) -> bool:
    node = value.producer
    if value is x or value.is_constant or node in steps:
        return True
    if node is None or value not in nearby or not _is_step(node):
        return False
    if not all(_collect(operand, x, nearby, steps) for operand in node.inputs):
        return False
    steps.append(node)
    return True


def _is_step(node: Node) -> bool:
    takes_numbers = all(x.type.size == 1 for x in node.inputs if x.is_constant)
    is_arithmetic = isinstance(node.op, ops.Pointwise | ops.BinaryArithmetic)
    return is_arithmetic and takes_numbers and is_float(node)


def _evaluate(x: Value, steps: list[Node]) -> Array:
    known = {x: _PROBES}
    with np.errstate(all="ignore"):
        for step in steps:
            operands = (v.array.ravel() if v.is_constant else known[v] for v in step.inputs)
            known[step.output] = step.op.evaluate(*operands)
    heights = np.broadcast_to(known[steps[-1].output], _PROBES.shape)
    return np.nan_to_num(heights, posinf=0, neginf=0)
