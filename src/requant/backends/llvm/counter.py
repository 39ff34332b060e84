"""The function behind histograms.

    counter(values, bounds, runs, counts)

Run i is values[bounds[i]:bounds[i + 1]], is not empty, and is counted into row i of `counts`.
"""

from llvmlite import ir

from requant.backends.llvm.code import ADDRESS, INTEGER, FunctionBuilder

_BITS = ir.IntType(32)
_KEPT_BITS = 16


def emit_counter(name: str) -> str:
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
