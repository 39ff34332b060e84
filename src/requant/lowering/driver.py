"""The pass that replaces each integer operator by its lowering."""

import math
from collections.abc import Sequence

import numpy as np

from requant import ops, prims
from requant.ir import DType, Graph, Node, Op, Rewriter, Value, rebuild

# Importing these enters their lowerings.
from requant.lowering import (  # noqa: F401
    binary,
    integers,
    linear,
    movement,
    pointwise,
    recurrent,
    reduction,
    scaling,
)
from requant.lowering.arithmetic import Arithmetic
from requant.lowering.registry import NoMeaningError, has_codes, on_codes, on_integers, refuse
from requant.lowering.term import Term
from requant.passes.loops import unroll_loops
from requant.support import diagnostics
from requant.support.errors import Refusal, UnsupportedError


def lower(graph: Graph, arithmetic: Arithmetic, *, keep_loops: bool = False) -> Graph:
    """`graph` in primitives. Each operator's results keep their names and types.

    Primitives, float operators and opaque ones stay as they are. Loops are unrolled; with
    `keep_loops`, those of several steps stay too.
    """
    graph = unroll_loops(graph, most_steps=1 if keep_loops else math.inf)
    refusals = []

    def visit(source: Node, b: Rewriter) -> Sequence[Value]:
        stays = _is_only_a_primitive(source.op) or isinstance(source.op, ops.Scan)
        if not stays and not is_left_to_litert(source):
            node = Node(source.op, tuple(map(b.mapped, source.inputs)), source.outputs, b.layer)
            try:
                return _lower_node(node, b, arithmetic, bool(graph.open_batch))
            except NoMeaningError as error:
                refusals.append(Refusal(node.layer, node.op.name, str(error)))
        return b.reconnect(source).outputs

    # Scales of zero give infinities and NaNs, which the lowerings look for where they matter.
    with np.errstate(all="ignore"):
        lowered = rebuild(graph, visit)
    if refusals:
        headline = f"Some layers have no integer meaning in {arithmetic.name}:"
        advice = "Quantize the float model again, or cut these layers off with --outputs."
        raise UnsupportedError(headline, refusals, advice)
    return lowered


def _is_only_a_primitive(op: Op) -> bool:
    return prims.is_primitive(op) and not isinstance(op, prims.SHARED_WITH_OPERATORS)


def is_left_to_litert(node: Node) -> bool:
    """Whether an operator is opaque or computes in float, and so has no lowering."""
    if isinstance(node.op, ops.Opaque):
        return True
    floats = [value.dtype.is_float for value in node.inputs + node.outputs]
    return all(floats) if isinstance(node.op, ops.Quantize | ops.Dequantize) else any(floats)


def _lower_node(node: Node, b: Rewriter, arithmetic: Arithmetic, open_batch: bool) -> list[Value]:
    operands = [_term(value, b) for value in node.inputs]
    chosen = arithmetic.for_node(node, open_batch)
    found = _formula(node, chosen, operands)
    _warn_of_fault(node, chosen)
    terms = [found] if isinstance(found, Term) else found
    return [_result(term, old, b) for term, old in zip(terms, node.outputs, strict=True)]


def _formula(node: Node, arithmetic: Arithmetic, operands: list[Term]) -> Term | Sequence[Term]:
    """The first override that does not pass, or else the common lowering."""
    if has_codes(node.input) or isinstance(node.op, ops.Quantize):
        for registry in arithmetic.overrides:
            override = registry.find(node.op)
            if override and (found := override(node, arithmetic, *operands)) is not None:
                return found
    lowering = (on_codes if has_codes(node.input) else on_integers).find(node.op) or refuse
    return lowering(node, arithmetic, *operands)


def _warn_of_fault(node: Node, arithmetic: Arithmetic) -> None:
    fault = arithmetic.faults.find(node.op)
    if fault and (symptom := fault(node)):
        diagnostics.warn(
            f"{node.layer} ({node.op.name}): {symptom}, so the device will not compute "
            "what requant does. Quantize the float model with requant, which avoids this."
        )


def _term(value: Value, b: Rewriter) -> Term:
    """Primitives know no int4: its codes are stored as int8 anyway."""
    if value.dtype is not DType.INT4:
        return Term(b, value)
    if value.data is None:
        raise NoMeaningError("only constants can be int4")
    return Term(b, value.data)


def _result(term: Term, old: Value, b: Rewriter) -> Value:
    """A new value of the type of `old`, ready to take its name."""
    if (term.dtype, term.shape) != (old.dtype, old.shape):
        raise NoMeaningError(f"no runtime has a kernel that gives {old.dtype} from these operands")
    value = term.value()
    if not b.is_fresh(value):
        value = b.add(ops.Reshape(value.shape), value)
    return b.relabel(value, type=old.type)
