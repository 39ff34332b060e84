"""Rewrites of calculations on 8-bit codes, which are proved by trying every code.

A long calculation on one code, such as x * logistic(x), becomes a table.

The three rescales of an addition become one weighted sum, (a x + b y + c) >> shift. The two round
differently, but there are only 65,536 pairs of codes. Some a, b and c near the real-valued ones
usually give the same result for every pair, and that is checked.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from requant import ops, prims
from requant.ir import Array, DType, Graph, Node, Rewriter, Value, rebuild
from requant.numerics.tables import all_codes
from requant.prims import Combine, Function

_COSTS = {prims.Interpolate: 50, prims.Rescale: 9}  # roughly, in additions
_LEAST_SIZE = 1024  # for fewer values, the search is not repaid
_REACH = 2  # how far a and b are sought from their nearest integers


@dataclass(frozen=True)
class _ByteFunction:
    """A value as a function of `source`, and what computing it so would cost."""

    source: Value
    table: Array
    cost: int = 0


def tabulate(graph: Graph, lookup_cost: int) -> Graph:
    tabled = {
        value.producer: function
        for value, function in _byte_functions(graph, lookup_cost).items()
        if _is_byte(value) and function.cost > lookup_cost
    }

    def visit(node: Node, b: Rewriter) -> Sequence[Value]:
        if node not in tabled:
            return b.reconnect(node).outputs
        source, table = b.mapped(tabled[node].source), b.constant(tabled[node].table)
        return [b.add(prims.Lookup(), source, table, like=node.output.type)]

    return rebuild(graph, visit) if tabled else graph


def _byte_functions(graph: Graph, lookup_cost: int = 1) -> dict[Value, _ByteFunction]:
    functions: dict[Value, _ByteFunction] = {}
    for node in graph.nodes:
        if function := _function_of(node, functions, lookup_cost):
            functions[node.output] = function
    return functions


def _function_of(
    node: Node, functions: dict[Value, _ByteFunction], lookup_cost: int
) -> _ByteFunction | None:
    """None unless the node computes each value from the same place of one 8-bit tensor alone."""
    if not isinstance(node.op, prims.Elementwise | ops.Select):
        return None
    has_table = isinstance(node.op, prims.Lookup | prims.Interpolate)
    computed = [each for each in node.inputs if not each.is_constant]
    constants = [each for each in node.inputs if each.is_constant]
    if not computed or computed[0].shape != node.output.shape:
        return None
    if not has_table and any(each.array.size > 1 for each in constants):
        return None
    known = {each: functions.get(each) or _identity(each) for each in computed}
    operands = {value: function for value, function in known.items() if function}
    sources = {function.source for function in operands.values()}
    if len(operands) < len(known) or len(sources) > 1:
        return None
    arrays = (operands[x].table if x in operands else x.array.ravel() for x in node.inputs)
    table = np.asarray(node.op.evaluate(*arrays), node.output.dtype.numpy)
    own = lookup_cost if isinstance(node.op, prims.Lookup) else _COSTS.get(type(node.op), 1)
    cost = own + max(function.cost for function in operands.values())
    return _ByteFunction(sources.pop(), table, cost)


def _identity(value: Value) -> _ByteFunction | None:
    return _ByteFunction(value, all_codes(value.dtype)) if _is_byte(value) else None


def _is_byte(value: Value) -> bool:
    return value.dtype.is_integer and value.dtype.bits == 8


class _WeightedSum(NamedTuple):
    sources: Sequence[Value]
    weights: Sequence[int]
    constant: int
    shift: int


def weigh_sums(graph: Graph) -> Graph:
    additions = list(filter(_ends_an_addition, graph.nodes))
    functions = _byte_functions(graph) if additions else {}
    sums = {node: found for node in additions if (found := _as_sum(node, functions))}

    def visit(node: Node, b: Rewriter) -> Sequence[Value]:
        return [_emit(sums[node], node, b)] if node in sums else b.reconnect(node).outputs

    return rebuild(graph, visit) if sums else graph


def _ends_an_addition(node: Node) -> bool:
    if not isinstance(node.op, prims.Rescale) or not _is_byte(node.output):
        return False
    adder = node.input.producer
    adds = adder is not None and adder.op in (Combine(Function.ADD), Combine(Function.SUBTRACT))
    return adds and node.inputs[1].type.size == 1 and node.output.type.size >= _LEAST_SIZE


def _as_sum(node: Node, functions: Mapping[Value, _ByteFunction]) -> _WeightedSum | None:
    adder = node.input.producer
    assert adder is not None
    if not all(operand in functions for operand in adder.inputs):
        return None
    left, right = (functions[operand] for operand in adder.inputs)
    totals = adder.op.evaluate(left.table[:, None], right.table)
    multiplier, shift = (operand.array.reshape(()) for operand in node.inputs[1:])
    results = node.op.evaluate(totals, multiplier, shift)

    ratio = math.ldexp(multiplier.item(), -shift.item())
    first, ends = int(totals[0, 0]), (int(totals[-1, 0]), int(totals[0, -1]))
    slopes = [(end - first) / 255 * ratio for end in ends]
    sources = left.source, right.source
    return _fit(sources, slopes, results)


def _fit(sources: Sequence[Value], slopes: Sequence[float], results: Array) -> _WeightedSum | None:
    """`results` has a row for each code of the first source, and a column for the second's."""
    x, y = (all_codes(each.dtype).astype(np.int64) for each in sources)
    # The sum passes through the range of the results, and strays no further than the slopes go.
    shift = 30 - math.floor(math.log2(256 * (1 + sum(map(abs, slopes)))))
    if shift < 1:
        return None
    a, b = (round(slope * 2**shift) for slope in slopes)
    least = (results.astype(np.int64) << shift) - (a * x[:, None] + b * y)
    limits = np.iinfo(results.dtype)
    # Each pair bounds c on two sides, unless it saturates. Only the tightest few can ever decide.
    lower = _tightest(least, results > limits.min)
    upper = _tightest(-(least + 2**shift - 1), results < limits.max)
    if not (len(lower[0]) and len(upper[0])):
        return None
    for da, db in sorted(product(range(-_REACH, _REACH + 1), repeat=2), key=np.linalg.norm):
        low, high = (
            int((bounds - sign * (da * x[rows] + db * y[columns])).max()) * sign
            for sign, (bounds, rows, columns) in ((1, lower), (-1, upper))
        )
        if low > high:
            continue
        total = (a + da) * x[:, None] + (b + db) * y + low
        fits = max(abs(low), np.abs(total).max()) < 2**31
        if fits and np.array_equal((total >> shift).clip(limits.min, limits.max), results):
            return _WeightedSum(sources, (a + da, b + db), low, shift)
    return None


def _tightest(bounds: Array, applies: Array) -> tuple[Array, Array, Array]:
    """The bounds that the search could make the highest, with their rows and columns."""
    highest = bounds.max(where=applies, initial=-(2**62))
    rows, columns = np.nonzero(applies & (bounds >= highest - 2 * 255 * _REACH))
    return bounds[rows, columns], rows, columns


def _emit(found: _WeightedSum, node: Node, b: Rewriter) -> Value:
    def combine(function: Function, x: Value, number: int) -> Value:
        return b.add(Combine(function), x, b.constant(number, DType.INT32))

    wide = (b.add(prims.Convert(DType.INT32), b.mapped(each)) for each in found.sources)
    terms = (combine(Function.MULTIPLY, *each) for each in zip(wide, found.weights, strict=True))
    total = combine(Function.ADD, b.add(Combine(Function.ADD), *terms), found.constant)
    to = node.output.dtype
    codes = b.add(
        prims.Clip(to.lowest, to.highest), combine(Function.SHIFT_RIGHT, total, found.shift)
    )
    return b.add(prims.Convert(to), codes, like=node.output.type)
