"""The function behind histograms: counter(values, length, counts), for a length of 1 or more."""

from llvmlite import ir

from requant.execute.codegen.code import ADDRESS, INTEGER, Code

_BITS = ir.IntType(32)


def emit_counter(name: str) -> str:
    code = Code(name, [ADDRESS, INTEGER, ADDRESS])
    (values, length, counts), b = code.parameters, code.builder
    with code.repeat(length) as i:
        bits = b.load(b.gep(values, [i], source_etype=_BITS), typ=_BITS, align=1)
        count = b.gep(counts, [b.zext(b.lshr(bits, _BITS(16)), INTEGER)], source_etype=INTEGER)
        b.store(b.add(b.load(count, typ=INTEGER), INTEGER(1)), count)
    return code.finish()
