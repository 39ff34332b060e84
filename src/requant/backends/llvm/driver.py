"""The function that runs a whole plan on many samples. One piece of code serves every plan.

    driver(samples, calls, call_count, addresses, advances, address_count)

`calls` holds, for each call, its function and the address of its own part of `addresses`. After
each sample every address moves on by its entry in `advances`. The result is 0, or 1 plus the
number of calls that came before the one that failed.
"""

from llvmlite import ir

from requant.backends.llvm.code import ADDRESS, INTEGER, FunctionBuilder

_KERNEL = ir.FunctionType(INTEGER, [ADDRESS])


def emit_driver(name: str) -> str:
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
