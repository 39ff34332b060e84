"""Any 8-bit function of one value, as a table."""

from dataclasses import replace

import numpy as np

from requant.ir import Array, Builder, Node
from requant.lowering import LITERT_REFERENCE
from requant.numerics.tables import all_codes
from requant.runtime.runner import Runner
from requant.support.errors import UnsupportedError
from requant.targets.hexagon.ranges import unsigned


def table_of(node: Node) -> Array:
    """The uint8 result for each uint8 code: LiteRT's or, where it has no kernel, the nearest."""
    x, y = node.input, node.output
    codes = all_codes(x.dtype)
    b = Builder()
    b.layer = node.layer
    result = b.add(node.op, b.input("x", replace(x.type, shape=codes.shape)), like=y.type)
    try:
        runner = Runner(b.finish({"y": result}), LITERT_REFERENCE, threads=1, engine="numpy")
    except UnsupportedError:
        with np.errstate(all="ignore"):
            real = np.nan_to_num(node.op.evaluate(x.quantization.dequantize(codes)))
        return unsigned(y.quantization.quantize(real, y.dtype))
    return unsigned(runner.run({"x": codes[None]})["y"][0])
