"""The functions that are the same for every model."""

import numpy as np
from llvmlite import ir

from requant.backends.llvm.ir_builder import ADDRESS, INTEGER, FunctionBuilder, Ir, Pointer
from requant.prims.bounds import CodeRange

_KERNEL = ir.FunctionType(INTEGER, [ADDRESS])
_BITS = ir.IntType(32)
_KEPT_BITS = 16
_FLOAT = np.dtype(np.float32)
_LANES = (16, 4, 1)


def emit_driver(name: str) -> str:
    """driver(start, stop, tables) runs a schedule on the samples from `start` up to `stop`.

    `tables` holds these addresses and numbers. The arguments of all calls are numbered in a row.

        calls, call_count      for each, its function and the address of its part of `arguments`
        arguments, count       room for the address of each
        places                 for each argument: a base, an offset, and an advance for each sample
        bases                  the addresses that `places` count from, in bytes

    The result is 0, or 1 plus the number of calls, from sample 0 on, before the one that failed.
    """
    code = FunctionBuilder(name, [INTEGER, INTEGER, ADDRESS])
    (start, stop, tables), b = code.parameters, code.builder
    calls, arguments, places, bases = (code.listed_address(tables, i) for i in (0, 2, 4, 5))
    call_count, count = (_entry(b, tables, INTEGER(i)) for i in (1, 3))
    with code.repeat(b.sub(stop, start)) as turn:
        sample = b.add(start, turn)
        with code.repeat(count) as number:
            place = b.gep(places, [number], source_etype=ir.ArrayType(INTEGER, 3))
            base, offset, advance = (_entry(b, place, INTEGER(i)) for i in range(3))
            address = b.add(b.add(_entry(b, bases, base), offset), b.mul(sample, advance))
            b.store(address, b.gep(arguments, [number], source_etype=INTEGER))
        with code.repeat(call_count) as number:
            entry = b.gep(calls, [number], source_etype=ir.ArrayType(ADDRESS, 2))
            function = b.load(entry, typ=ir.PointerType(_KERNEL))
            status = b.call(function, [code.listed_address(entry, 1)])
            with b.if_then(b.icmp_signed("!=", status, INTEGER(0))):
                b.ret(b.add(b.add(b.mul(sample, call_count), number), INTEGER(1)))
    return code.finish()


def emit_counter(name: str) -> str:
    """counter(values, bounds, runs, counts) makes histograms of the top 16 bits of 32.

    Run i is values[bounds[i]:bounds[i + 1]], is not empty, and is counted into row i of `counts`.
    """
    code = FunctionBuilder(name, [ADDRESS, ADDRESS, INTEGER, ADDRESS])
    (values, bounds, runs, counts), b = code.parameters, code.builder
    with code.repeat(runs) as run:
        start, stop = _entry(b, bounds, run), _entry(b, bounds, b.add(run, INTEGER(1)))
        first = b.gep(values, [start], source_etype=_BITS)
        row = b.gep(counts, [b.shl(run, INTEGER(_KEPT_BITS))], source_etype=INTEGER)
        with code.repeat(b.sub(stop, start)) as i:
            bits = b.load(b.gep(first, [i], source_etype=_BITS), typ=_BITS, align=1)
            top = b.zext(b.lshr(bits, _BITS(32 - _KEPT_BITS)), INTEGER)
            count = b.gep(row, [top], source_etype=INTEGER)
            b.store(b.add(b.load(count, typ=INTEGER), INTEGER(1)), count)
    return code.finish()


def emit_reducer(name: str) -> str:
    """reducer(values, shapes, count, figures, width) reduces the columns of float32 tables.

    `count` tables lie end to end, and `shapes` has the rows and columns of each. `figures` has four
    rows of `width`, with a column for each of theirs. It takes in their least and greatest value,
    their sum, and the sum of their squares.
    """
    code = FunctionBuilder(name, [ADDRESS, ADDRESS, INTEGER, ADDRESS, INTEGER])
    (values, shapes, count, figures, width), b = code.parameters, code.builder
    value_at, column_at = b.alloca(INTEGER), b.alloca(INTEGER)
    for each in (value_at, column_at):
        b.store(INTEGER(0), each)

    def floats(address: Ir, index: Ir, lanes: int) -> Pointer:
        start = b.gep(address, [index], source_etype=ir.FloatType())
        return code.pointer(start, _FLOAT, CodeRange(0, lanes - 1))

    def take_in(value: Ir, column: Ir, lanes: int) -> None:
        x = floats(values, value, lanes).load(lanes)
        places = [floats(figures, b.add(column, b.mul(width, INTEGER(i))), lanes) for i in range(4)]
        low, high, total, squares = (place.load(lanes) for place in places)
        ends = x.compare("<", low).select(x, low), x.compare(">", high).select(x, high)
        for place, figure in zip(places, (*ends, total + x, squares + x * x), strict=True):
            place.store(figure)

    with code.repeat(count) as table:
        shape = b.gep(shapes, [table], source_etype=ir.ArrayType(INTEGER, 2))
        rows, columns = (_entry(b, shape, INTEGER(i)) for i in range(2))
        first_value, first_column = b.load(value_at), b.load(column_at)
        with code.repeat(rows) as row:
            start, done = b.add(first_value, b.mul(row, columns)), INTEGER(0)
            for lanes in _LANES:
                turns = b.udiv(b.sub(columns, done), INTEGER(lanes))
                with b.if_then(b.icmp_signed(">", turns, INTEGER(0))), code.repeat(turns) as turn:
                    column = b.add(done, b.mul(turn, INTEGER(lanes)))
                    take_in(b.add(start, column), b.add(first_column, column), lanes)
                done = b.add(done, b.mul(turns, INTEGER(lanes)))
        b.store(b.add(first_value, b.mul(rows, columns)), value_at)
        b.store(b.add(first_column, columns), column_at)
    return code.finish()


def _entry(builder: Ir, integers: Ir, index: Ir) -> Ir:
    return builder.load(builder.gep(integers, [index], source_etype=INTEGER), typ=INTEGER)
