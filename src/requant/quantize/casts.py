"""Casts of truth values and small integers to float, as of a mask or of a picture's bytes.

A plain integer has no scale, so no kernel turns it into codes. It can index a table of them.
"""

import math
from dataclasses import replace

import numpy as np

from requant import ops
from requant.formats.samples import Samples
from requant.ir import Builder, DType, Graph, Node, Rewriter, Value, apply_rules, rewrite
from requant.quantize.layers import LayerTypes
from requant.quantize.problem import Problem
from requant.quantize.tapping import tapped

_LONGEST_TABLE = 256
_TRUTHS = range(2)


def tabulate_casts(problem: Problem, samples: Samples | None) -> Problem:
    """`problem` with a look-up for each such cast, if the target has the kernels for it."""
    graph, types = problem.graph, LayerTypes(problem.options.activations)
    spans = _spans(graph, samples)

    @rewrite(ops.Cast)
    def tabulate(node: Node, b: Rewriter) -> Value | None:
        if node.output.name not in spans:
            return None
        first = len(b.nodes)
        found = _look_up(b, node.input, spans[node.output.name])
        is_declined = any(problem.description.declines(new, types) for new in b.nodes[first:])
        return None if is_declined else found

    return replace(problem, graph=apply_rules(graph, [tabulate])) if spans else problem


def _spans(graph: Graph, samples: Samples | None) -> dict[str, range]:
    """By the name of each cast's result, the values that it takes, where they are few."""
    casts = [
        node
        for node in graph.nodes
        if node.op == ops.Cast(DType.FLOAT32)
        and not (node.input.dtype.is_float or node.input.is_quantized)
    ]
    spans = {node.output.name: _TRUTHS for node in casts if node.input.dtype is DType.BOOL}
    names = [node.output.name for node in casts if node.output.name not in spans]
    if not names or samples is None:
        return spans
    lows, highs = dict.fromkeys(names, 0.0), dict.fromkeys(names, 1.0)
    for tensors in tapped(graph, names, samples):
        for name in names:
            lows[name] = float(tensors[name].min(initial=lows[name]))
            highs[name] = float(tensors[name].max(initial=highs[name]))
    seen = {name: range(math.floor(lows[name]), math.ceil(highs[name]) + 1) for name in names}
    return spans | {name: span for name, span in seen.items() if not span[_LONGEST_TABLE:]}


def _look_up(b: Builder, x: Value, span: range) -> Value:
    """What lies beyond `span` saturates, as it would in any quantized tensor."""
    index = x if x.dtype is DType.INT32 else b.add(ops.Cast(DType.INT32), x)
    if x.dtype is not DType.BOOL:
        index = b.add(ops.Maximum(), index, b.constant(span[0], DType.INT32))
        index = b.add(ops.Minimum(), index, b.constant(span[-1], DType.INT32))
    if span.start:
        index = b.add(ops.Sub(), index, b.constant(span.start, DType.INT32))
    return b.add(ops.Gather(0), b.constant(np.array(span, np.float32)), index)
