"""From an integer graph to a TOSA program: lower, legalize, and check the profile."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import replace

import numpy as np

from requant import ops, prims
from requant.formats.tosa import Program, encode
from requant.formats.tosa.profile import level_breach, profile_breach
from requant.ir import DType, Graph, Node, Rewriter, Value, apply_rules, is_a, rewrite
from requant.lowering import TOSA, lower
from requant.numerics.tables import all_codes
from requant.passes.plain_values import narrow_indices
from requant.prims import Fold
from requant.prims.bounds import Bounds, CodeRange, channel_bounds, unwrapped_bounds, value_bounds
from requant.support import diagnostics
from requant.support.errors import Refusal, UnsupportedError
from requant.targets.tosa.cures import restore_int4, rounding_once
from requant.targets.tosa.limits import GROUPS, NOT_INTEGER, PRIMITIVE_LIMITS
from requant.targets.tosa.passes import guard_ranges, to_signed

_HEADLINE = "TOSA's integer profile cannot express these layers:"
_CONVOLUTIONS: tuple[type[prims.Product], ...] = (
    prims.Conv,
    prims.DepthwiseConv,
    prims.TransposeConv,
)


def legalize_graph(graph: Graph, *, single_rounding: bool = False) -> Graph:
    """It computes exactly what `graph` does in the arithmetic `tosa`, unless told to round once."""
    graph = apply_rules(narrow_indices(graph), [_look_up_cast_codes])
    _require_integer_ports(graph)
    sources = {node.layer: node.op.name for node in graph.nodes}
    lowered = lower(graph, TOSA)
    _refuse(sources, ((node.layer, NOT_INTEGER.why(node)) for node in lowered.nodes))
    int4 = {n.layer for n in graph.nodes if any(v.dtype is DType.INT4 for v in n.inputs)}
    legal = _legalize_primitives(rounding_once(lowered) if single_rounding else lowered, int4)
    _refuse(sources, _port_breaches(legal))
    _refuse(sources, _breaches(legal))
    return legal


def compile_graph(graph: Graph, *, single_rounding: bool = False) -> Program:
    return encode(legalize_graph(graph, single_rounding=single_rounding))


def _legalize_primitives(graph: Graph, int4_layers: Container[str]) -> Graph:
    graph = guard_ranges(PRIMITIVE_LIMITS.legalize(to_signed(graph)))
    graph = replace(PRIMITIVE_LIMITS, rows=(*PRIMITIVE_LIMITS.rows, GROUPS)).legalize(graph)
    return apply_rules(graph, [restore_int4(int4_layers)]) if int4_layers else graph


@rewrite(ops.Quantize)
def _look_up_cast_codes(node: Node, b: Rewriter) -> Value | None:
    """A narrow integer that is cast and then quantized needs one table."""
    cast, grid = node.input.producer, node.output.type.quantization
    if cast is None or cast.op != ops.Cast(DType.FLOAT32) or grid is None or grid.axis is not None:
        return None
    x = cast.input
    if not x.dtype.is_integer or x.dtype.bits not in (8, 16):
        return None
    table = grid.quantize(all_codes(x.dtype).astype(np.float32), node.output.dtype)
    return b.add(prims.Lookup(), x, b.constant(table))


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
    foreign = [node for node in graph.nodes if NOT_INTEGER.why(node)]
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


def _port_breaches(legal: Graph) -> Iterator[tuple[str, str]]:
    for port, value in (*legal.inputs.items(), *legal.outputs.items()):
        is_integer = value.dtype.is_integer and value.dtype.bits in (8, 16, 32)
        if not (is_integer or value.dtype is DType.BOOL) or 0 in value.shape:
            yield port, f"an input or output cannot be {value.type}"


def _breaches(legal: Graph) -> Iterator[tuple[str, str | None]]:
    """The specification states its profile and its level in terms of encoded operators."""
    for operator in encode(legal).operators:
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
    if reach is None or reach.within(CodeRange(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)):
        return None
    complaint = f"its {what} can reach {reach.magnitude:,}, which overflows {bits} bits"
    if isinstance(node.op, _CONVOLUTIONS):
        return complaint
    diagnostics.warn(f"{node.layer}: {complaint}. On such inputs TOSA's result is undefined.")
    return None


def _rescaled_bounds(node: Node, bounds: Bounds) -> CodeRange | None:
    """Channel by channel where it can be, as large sums tend to come with small multipliers."""
    source = node.input.producer
    if not is_a(source, *_CONVOLUTIONS):
        return unwrapped_bounds(node, bounds)
    multipliers, shifts = (value.array.astype(np.int64) for value in node.inputs[1:])
    ends = np.array(channel_bounds(source, bounds[source.input]), np.float64)
    rescaled = np.ldexp(ends * multipliers, -shifts)
    return CodeRange.around(np.floor(rescaled.min()), np.ceil(rescaled.max()))
