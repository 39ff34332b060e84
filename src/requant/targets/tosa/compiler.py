"""From an integer graph to a TOSA program: lower, legalize, encode, and check the limits."""

from collections.abc import Iterable, Iterator

import numpy as np

from requant import ops, prims
from requant.formats.tosa import Program, encode
from requant.formats.tosa.profile import level_breach, profile_breach
from requant.ir import DType, Graph, Node, Value, apply_rules
from requant.lowering import TOSA, lower
from requant.numerics.rounding import Rounding
from requant.prims import Fold
from requant.prims.bounds import Bounds, Interval, channel_bounds, unwrapped_bounds, value_bounds
from requant.support import diagnostics
from requant.support.errors import Refusal, UnsupportedError
from requant.targets.tosa.casts import look_up_cast_codes
from requant.targets.tosa.legalize import legalize
from requant.targets.tosa.legalize.rescales import rounding_once

_HEADLINE = "TOSA's integer profile cannot express these layers:"
_CONVOLUTIONS = (prims.Conv, prims.DepthwiseConv, prims.TransposeConv)


def compile_graph(graph: Graph, *, single_rounding: bool = False) -> Program:
    """It computes exactly what `graph` does in the arithmetic `tosa`, unless told to round once."""
    graph = apply_rules(graph, [look_up_cast_codes])
    _require_integer_ports(graph)
    sources = {node.layer: node.op.name for node in graph.nodes}
    lowered = lower(graph, TOSA)
    _refuse(sources, ((node.layer, _foreign(node)) for node in lowered.nodes))
    int4 = {n.layer for n in graph.nodes if any(v.dtype is DType.INT4 for v in n.inputs)}
    legal = legalize(rounding_once(lowered) if single_rounding else lowered, int4)
    _refuse(sources, _port_breaches(legal))
    program = encode(legal)
    _refuse(sources, _breaches(legal, program))
    return program


def refusals(graph: Graph) -> tuple[Refusal, ...]:
    try:
        with diagnostics.collect_remarks():
            compile_graph(graph)
    except UnsupportedError as error:
        return error.refusals
    return ()


def _refuse(sources: dict[str, str], reasons: Iterable[tuple[str, str | None]]) -> None:
    """Each layer is named once, as the operator that it is in the user's model."""
    found: dict[str, Refusal] = {}
    for layer, reason in reasons:
        if reason:
            found.setdefault(layer, Refusal(layer, sources.get(layer, "port"), reason))
    if found:
        advice = "Quantize the float model with --target tosa, or cut these off with --outputs."
        raise UnsupportedError(_HEADLINE, found.values(), advice)


def _require_integer_ports(graph: Graph) -> None:
    """TOSA has no float division to quantize with, so float ports could not be bit-exact."""
    ports = {*graph.inputs.values(), *graph.outputs.values()}
    foreign = [node for node in graph.nodes if _foreign(node)]
    if foreign and all(_is_float_port(node, ports) for node in foreign):
        codes = next(v.dtype for v in (foreign[0].input, foreign[0].output) if v.is_quantized)
        raise UnsupportedError(
            "TOSA's integer profile has no float inputs or outputs:",
            [Refusal(node.layer, node.op.name, "it converts a float port") for node in foreign],
            f"Add --input-type {codes} --output-type {codes}.",
        )


def _is_float_port(node: Node, ports: set[Value]) -> bool:
    match node.op:
        case ops.Quantize():
            return node.input in ports and node.output.is_quantized
        case ops.Dequantize():
            return node.output in ports and node.input.is_quantized
    return False


def _foreign(node: Node) -> str | None:
    if isinstance(node.op, ops.Opaque):
        return "requant has no integer meaning for it"
    rounds_in_float = isinstance(node.op, prims.Rescale) and node.op.rounding is Rounding.FLOAT64
    if rounds_in_float or any(value.dtype.is_float for value in (*node.inputs, *node.outputs)):
        return "it computes in float"
    return None


def _port_breaches(legal: Graph) -> Iterator[tuple[str, str]]:
    for port, value in (*legal.inputs.items(), *legal.outputs.items()):
        is_integer = value.dtype.is_integer and value.dtype.bits in (8, 16, 32)
        if not (is_integer or value.dtype is DType.BOOL) or 0 in value.shape:
            yield port, f"an input or output cannot be {value.type}"


def _breaches(legal: Graph, program: Program) -> Iterator[tuple[str, str | None]]:
    for operator in program.operators:
        yield operator.layer, profile_breach(operator) or level_breach(operator)
    bounds = value_bounds(legal)
    for node in legal.nodes:
        yield node.layer, _overflow(node, bounds)


def _overflow(node: Node, bounds: Bounds) -> str | None:
    """TOSA leaves a result undefined where a sum overflows.

    A convolution's bound is met by some input, so that is refused. Others are only warned of.
    """
    match node.op:
        case prims.Product() | prims.Reduce(fold=Fold.SUM):
            what, reach = "sums", unwrapped_bounds(node, bounds)
        case prims.Rescale() if node.input.dtype is DType.INT64:
            what, reach = "rescaled sums", _rescaled_bounds(node, bounds)
        case _:
            return None
    bits = 48 if node.output.dtype is DType.INT64 else 32
    if reach is None or reach.within(Interval(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)):
        return None
    complaint = f"its {what} can reach {reach.magnitude:,}, which overflows {bits} bits"
    if isinstance(node.op, _CONVOLUTIONS):
        return complaint
    diagnostics.warn(f"{node.layer}: {complaint}. On such inputs TOSA's result is undefined.")
    return None


def _rescaled_bounds(node: Node, bounds: Bounds) -> Interval | None:
    """Channel by channel where it can be, as large sums tend to come with small multipliers."""
    source = node.input.producer
    if source is None or not isinstance(source.op, _CONVOLUTIONS):
        return unwrapped_bounds(node, bounds)
    multipliers, shifts = (value.array.astype(np.int64) for value in node.inputs[1:])
    ends = np.array(channel_bounds(source, bounds[source.input]), np.float64)
    rescaled = np.ldexp(ends * multipliers, -shifts)
    return Interval.around(np.floor(rescaled.min()), np.ceil(rescaled.max()))
