"""The functions that are the same for every model."""

from llvmlite import ir

from requant.backends.llvm.ir_builder import ADDRESS, INTEGER, FunctionBuilder

_KERNEL = ir.FunctionType(INTEGER, [ADDRESS])
_BITS = ir.IntType(32)
_KEPT_BITS = 16


def emit_driver(name: str) -> str:
    """driver(samples, calls, call_count, addresses, advances, address_count) runs a schedule.

    `calls` holds, for each call, its function and the address of its own part of `addresses`.
    After each sample every address moves on by its entry in `advances`. The result is 0, or 1 plus
    the number of calls that came before the one that failed.
    """
    code = FunctionBuilder(name, [INTEGER, ADDRESS, INTEGER, ADDRESS, ADDRESS, INTEGER])
    samples, calls, call_count, addresses, advances, address_count = code.parameters
    b, entry_type = code.builder, ir.ArrayType(ADDRESS, 2)
    with code.repeat(samples) as sample:
        with code.repeat(call_count) as number:
            entry = b.gep(calls, [number], source_etype=entry_type)
            function = b.load(entry, typ=ir.PointerType(_KERNEL))
            status = b.call(function, [code.listed_address(entry, 1)])
            with b.if_then(b.icmp_signed("!=", status, INTEGER(0))):
                b.ret(b.add(b.add(b.mul(sample, call_count), number), INTEGER(1)))
        with code.repeat(address_count) as number:
            address = b.gep(addresses, [number], source_etype=INTEGER)
            advance = b.gep(advances, [number], source_etype=INTEGER)
            b.store(b.add(b.load(address, typ=INTEGER), b.load(advance, typ=INTEGER)), address)
    return code.finish()


def emit_counter(name: str) -> str:
    """counter(values, bounds, runs, counts) makes histograms of the top 16 bits of 32.

    Run i is values[bounds[i]:bounds[i + 1]], is not empty, and is counted into row i of `counts`.
    """
    code = FunctionBuilder(name, [ADDRESS, ADDRESS, INTEGER, ADDRESS])
    (values, bounds, runs, counts), b = code.parameters, code.builder
    with code.repeat(runs) as run:
        start, stop = (
            b.load(b.gep(bounds, [index], source_etype=INTEGER), typ=INTEGER)
            for index in (run, b.add(run, INTEGER(1)))
        )
        first = b.gep(values, [start], source_etype=_BITS)
        row = b.gep(counts, [b.shl(run, INTEGER(_KEPT_BITS))], source_etype=INTEGER)
        with code.repeat(b.sub(stop, start)) as i:
            bits = b.load(b.gep(first, [i], source_etype=_BITS), typ=_BITS, align=1)
            top = b.zext(b.lshr(bits, _BITS(32 - _KEPT_BITS)), INTEGER)
            count = b.gep(row, [top], source_etype=INTEGER)
            b.store(b.add(b.load(count, typ=INTEGER), INTEGER(1)), count)
    return code.finish()
