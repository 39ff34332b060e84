"""From a graph as it was read to a problem that is ready for calibration."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from requant import ops
from requant.ir import DType, Graph, Node, Op, Rewriter, Value, apply_rules, rewrite
from requant.options import QuantizeOptions
from requant.passes import simplify
from requant.passes.plain_values import take_bytes_as_codes
from requant.quantizer.problem import Description, Problem
from requant.quantizer.rules import LayerTypes
from requant.quantizer.trained import bits, snap_constants
from requant.support.diagnostics import note
from requant.support.errors import ModelError, UsageError
from requant.support.wording import some


def prepare(graph: Graph, description: Description, options: QuantizeOptions) -> Problem:
    _check_options(description, options)
    graph = simplify(_unfused(graph, description, options))
    _check_is_float(graph)
    options = _widen_for_trained_grids(graph, description, options)
    graph = take_bytes_as_codes(graph)
    graph, trained = snap_constants(description.limits.legalize(graph, options.activations))
    return Problem(apply_rules(graph, [_make_constants_finite]), description, options, trained)


def _check_options(description: Description, options: QuantizeOptions) -> None:
    offered = {
        "--activations": (options.activations, tuple(description.storage)),
        "--weights": (options.weights, description.weights),
    }
    for option, (asked, known) in offered.items():
        if asked not in known:
            listed = " or ".join(map(str, known))
            raise UsageError(f"{description.name} cannot take {option} {asked}. Choose {listed}.")


def _unfused(graph: Graph, description: Description, options: QuantizeOptions) -> Graph:
    """A fused LSTM that the target lacks at these types becomes a loop, as any other is."""

    @rewrite(ops.Lstm)
    def unfuse(node: Node[ops.Lstm], b: Rewriter) -> Sequence[Value] | None:
        is_lacking = node.op.in_place and description.declines(
            node, LayerTypes(options.activations)
        )
        if not is_lacking or node.input.is_quantized:
            return None
        return b.add_many(replace(node.op, in_place=False), *node.inputs)

    return apply_rules(graph, [unfuse])


def _check_is_float(graph: Graph) -> None:
    computed = [value for value in graph.values() if not value.is_constant]
    if halves := [value.name for value in computed if value.dtype is DType.FLOAT16]:
        raise ModelError(
            f"The model computes in float16: {some(halves)}. Export it with float32 activations."
        )
    layers = [node for node in graph.nodes if not isinstance(node.op, ops.Conversion)]
    if any(value.is_quantized for value in computed):
        in_float = [node for node in layers if any(v.dtype.is_float for v in node.inputs)]
        if layers and all(isinstance(node.op, ops.Opaque) for node in in_float):
            raise ModelError(
                "The model is quantized already. Quantize the float model that it came from, "
                "or use `requant convert` for another format or other I/O types."
            )


def _widen_for_trained_grids(
    graph: Graph, description: Description, options: QuantizeOptions
) -> QuantizeOptions:
    if options.activations is DType.INT16 or DType.INT16 not in description.storage:
        return options
    for node in graph.nodes:
        if not isinstance(node.op, ops.FakeQuant) or node.input.is_constant:
            continue
        if bits(node.op) > options.activations.bits:
            note(f"Activations are int16, as {node.layer} was trained with {bits(node.op)} bits.")
            return replace(options, activations=DType.INT16)
    return options


@rewrite(Op)
def _make_constants_finite(node: Node, b: Rewriter) -> tuple[Value, ...] | None:
    """An infinite constant is a sentinel, and the largest float serves as well."""

    def finite(value: Value) -> Value:
        if not value.is_constant or not value.dtype.is_float or np.isfinite(value.array).all():
            return value
        is_weighted = isinstance(node.op, ops.Weighted)
        if is_weighted or np.isnan(value.array).any():
            raise ModelError(
                f"{node.layer} ({node.op.name}): its constant {value.name} holds NaN or infinity.\n"
                "Check that training did not diverge, and export the model again."
            )
        return b.constant(np.nan_to_num(value.array))

    operands = tuple(map(finite, node.inputs))
    if operands == node.inputs:
        return None
    return b.add_many(node.op, *operands, like=[value.type for value in node.outputs])
