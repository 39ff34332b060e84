"""Any table, from the two that TOSA has: 256 int8 entries, and 513 int16 ones that interpolate."""

from functools import reduce
from operator import add

import numpy as np

from requant import ops, prims
from requant.ir import Array, DType, Node
from requant.lowering.term import Term
from requant.targets.tosa.legalize.rules import formula


def slopes_fit(table: Array) -> bool:
    """Neighbours in an interpolated table may differ only by what int16 holds."""
    slopes = np.diff(table.astype(np.int64))
    return bool(DType.INT16.lowest <= slopes.min() and slopes.max() <= DType.INT16.highest)


@formula
def wide_entries_in_fields(node: Node, x: Term, table: Term) -> Term:
    """Each field of an entry's bits comes from an interpolated table, read exactly at its entries.

    Two fields of 16 bits serve unless one leaps from its lowest value to its highest.
    """
    entries = node.inputs[1].array.astype(np.int64)
    fields = _fields(entries, max(table.dtype.bits, 16), 16)
    if not all(slopes_fit(field) for field, _, _ in fields):
        fields = _fields(entries, table.dtype.bits, 11)
    position = x.to(DType.INT16) << 8
    parts = []
    for field, offset, lowest_bit in fields:
        found = position.apply(prims.Interpolate(), x.constant(field, DType.INT16))
        part = (found >> 7).offset(offset)
        parts.append(part << lowest_bit if lowest_bit else part)
    return reduce(add, parts).to(table.dtype)


def _fields(entries: Array, bits: int, width: int) -> list[tuple[Array, int, int]]:
    """For each field: its table, what was taken off to centre it, and its lowest bit."""
    fields = []
    for lowest_bit in range(0, bits, width):
        values, offset = entries >> lowest_bit, 0
        if lowest_bit + width < bits:  # all but the top field are unsigned
            values, offset = values % 2**width, 2 ** (width - 1)
        # Codes fall on every other entry. Midpoints between them halve the slopes.
        table = np.interp(np.arange(513) / 2, np.arange(256), values - offset)
        fields.append((np.floor(table), offset, lowest_bit))
    return fields


@formula
def gather_from_long_tables(node: Node, x: Term, table: Term) -> Term:
    return table.apply(ops.Gather(0), x.centred(DType.INT16.lowest))


@formula
def tabulate_steep_tables(node: Node[prims.Interpolate], x: Term, table: Term) -> Term:
    return x.tabulate(lambda codes: codes.apply(node.op, table))
