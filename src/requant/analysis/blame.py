"""What each layer's own error costs at the outputs, as the only error in the float model.

A layer can be exact to 35 dB and still ruin a model, if a few wide channels hide the loss of the
rest; and one that looks poor may not matter.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from requant import ops
from requant.data import Samples
from requant.ir import Array, Graph, Node, Rewriter, Value, rebuild
from requant.quantizer.domains import LEAST_STEPS
from requant.quantizer.measurement import Gauge, sqnr_at
from requant.runtime.litert import LiteRTRuntime
from requant.runtime.streams import streamed
from requant.support.diagnostics import progress


def sqnrs_at_outputs(
    reference: Graph,
    errors: Sequence[tuple[Value, Array]],
    scales: Mapping[Value, float],
    some: Samples,
    gauge: Gauge,
    threads: int | None,
) -> list[float]:
    """That of the worst part, for each error: a tensor, and what is added to it on `some`.

    `scales` are those of the tensors' integer forms.
    """
    batch = some.read()
    ports = {value: f"{value.name}/error" for value, _ in errors}
    step = LiteRTRuntime(gauge.cut(_disturbed(reference, ports, scales)), threads)
    runtime = streamed(step, reference.states, some.stream_starts)
    batch |= {ports[value]: np.zeros_like(error) for value, error in errors}
    expected, figures = runtime.run(batch), []
    with progress("Following errors to the outputs", len(errors)) as advance:
        for value, error in errors:
            noise = gauge.noise_between(expected, runtime.run(batch | {ports[value]: error}))
            figures.append(sqnr_at(noise.max(initial=0)))
            advance(1)
    return figures


def _disturbed(graph: Graph, ports: Mapping[Value, str], scales: Mapping[Value, float]) -> Graph:
    """With a further input for each of some tensors, which is added to it."""
    inputs: dict[Value, Value] = {}

    def disturb(value: Value, new: Value, b: Rewriter) -> Value:
        if value not in ports:
            return new
        return b.add(ops.Add(), new, b.input(ports[value], value.type, ports[value]))

    def visit(node: Node, b: Rewriter) -> list[Value]:
        for value in graph.inputs.values():
            if value not in inputs:
                inputs[value] = disturb(value, value, b)
        operands = [inputs.get(value) or b.mapped(value) for value in node.inputs]
        if isinstance(node.op, ops.Sqrt | ops.Rsqrt | ops.Log):
            # An error must not give NaN where the integer model keeps the operand in the domain.
            least = LEAST_STEPS[type(node.op), 0] * scales.get(node.input, 0.0)
            is_within = b.add(ops.Compare(ops.Relation.GREATER), operands[0], b.constant(0.0))
            operands = [b.add(ops.Select(), operands[0], b.constant(least), is_within)]
        results = b.add_many(node.op, *operands, like=[value.type for value in node.outputs])
        return [disturb(old, new, b) for old, new in zip(node.outputs, results, strict=True)]

    return rebuild(graph, visit)
