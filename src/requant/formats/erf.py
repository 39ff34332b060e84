"""Erf, which no target has. It lasts until it is found to be part of a GELU, or is composed."""

import math

import numpy as np

from requant import ops
from requant.ir import Array, Graph, Node, Rewriter, Value, apply_rules, rewrite
from requant.passes.patterns import PATTERN_RULES

# erf(x) = tanh(x * p(x^2)) within 3e-6 up to the limit, beyond which both are 1 in float32.
_ERF_LIMIT = 4.0
_ERF_POLYNOMIAL = (3.224579e-05, -0.00041515159, -0.00049679268, 0.10293291, 1.1283582)


class Erf(ops.Pointwise):
    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.vectorize(math.erf, otypes=[x.dtype])(x))


def recover_operators(graph: Graph) -> Graph:
    """Find the operators that an exporter spelled out, and compose each Erf that is left."""
    return apply_rules(apply_rules(graph, PATTERN_RULES), [_compose_erf])


@rewrite(Erf)
def _compose_erf(node: Node, b: Rewriter) -> Value:
    x = b.add(ops.Clamp(-_ERF_LIMIT, _ERF_LIMIT), node.input)
    square = b.add(ops.Mul(), x, x)
    highest, *others = _ERF_POLYNOMIAL
    total = b.constant(highest)
    for coefficient in others:
        total = b.add(ops.Add(), b.add(ops.Mul(), square, total), b.constant(coefficient))
    return b.add(ops.Tanh(), b.add(ops.Mul(), x, total))
