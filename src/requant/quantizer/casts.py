"""Casts between floats and plain values: of words' numbers to indices, and of masks to float.

A plain integer has no scale, so no kernel turns it into codes. It can index a table of them.
"""

from dataclasses import replace

import numpy as np

from requant import ops
from requant.data import Samples
from requant.ir import Builder, DType, Graph, Node, Rewriter, Value, apply_rules, is_a, rewrite
from requant.options import QuantizeOptions
from requant.passes.plain_values import take_indices_as_integers
from requant.quantizer.calibration import calibrate
from requant.quantizer.problem import Problem
from requant.quantizer.rules import LayerTypes

_LONGEST_TABLE = 256
_WHOLE_SPANS = {DType.BOOL: range(2), DType.UINT8: range(256), DType.INT8: range(-128, 128)}


def with_index_inputs(graph: Graph, options: QuantizeOptions, samples: Samples | None) -> Graph:
    """`graph` with int32 for the float inputs that hold indices, unless float was asked for."""
    casts = (node for node in graph.nodes if is_a(node, ops.Cast) and node.input.dtype.is_float)
    if options.input_type is DType.FLOAT32 or not any(casts):
        return graph
    batches = samples.batches() if samples else ()
    quantities = {port for batch in batches for port, x in batch.items() if np.any(x % 1)}
    return take_indices_as_integers(graph, quantities)


def tabulate_casts(problem: Problem, samples: Samples | None) -> Problem:
    """`problem` with a look-up for each such cast, if the target has the kernels for it."""
    graph, declines = problem.graph, problem.description.declines
    spans = {} if problem.description.fuses_casts else _spans(graph, samples)

    def lacks_kernel(node: Node) -> bool:
        return all(declines(node, LayerTypes(dtype)) for dtype in problem.candidates)

    @rewrite(ops.Cast)
    def tabulate(node: Node, b: Rewriter) -> Value | None:
        if node.output.name not in spans:
            return None
        first = len(b.nodes)
        found = _look_up(b, node.input, spans[node.output.name])
        return None if any(map(lacks_kernel, b.nodes[first:])) else found

    return replace(problem, graph=apply_rules(graph, [tabulate])) if spans else problem


def _spans(graph: Graph, samples: Samples | None) -> dict[str, range]:
    """By the name of each cast's result, the values that it takes, where they are few."""
    spans, wide = {}, {}
    for node in graph.nodes:
        if node.op != ops.Cast(DType.FLOAT32) or node.input.is_quantized:
            continue
        if node.input.dtype in _WHOLE_SPANS:
            spans[node.output.name] = _WHOLE_SPANS[node.input.dtype]
        elif node.input.dtype.is_integer:
            wide[node.output.name] = node.output
    if wide and samples is not None:
        statistics = calibrate(graph.with_outputs(wide), samples.retyped(graph.input_types))
        for name in wide:
            low, high = statistics[name].range
            span = range(min(int(low), 0), max(int(high), 1) + 1)
            if span.stop - span.start <= _LONGEST_TABLE:
                spans[name] = span
    return spans


def _look_up(b: Builder, x: Value, span: range) -> Value:
    """What lies beyond `span` saturates, as it would in any quantized tensor."""
    index = x if x.dtype is DType.INT32 else b.add(ops.Cast(DType.INT32), x)
    if x.dtype not in _WHOLE_SPANS:
        index = b.add(ops.Maximum(), index, b.constant(span[0], DType.INT32))
        index = b.add(ops.Minimum(), index, b.constant(span[-1], DType.INT32))
    if span.start:
        index = b.add(ops.Sub(), index, b.constant(span.start, DType.INT32))
    return b.add(ops.Gather(0), b.constant(np.array(span, np.float32)), index)
