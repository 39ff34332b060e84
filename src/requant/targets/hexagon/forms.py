"""Facts about a node that decide which of the library's forms it can take."""

import numpy as np

from requant import ops
from requant.ir import Node, Shape, Value
from requant.numerics.windows import Window
from requant.targets.hexagon.graph import Padding


def padding_mode(window: Window, x: Shape) -> Padding | None:
    """The mode under which `window` reads the same pixels, if there is one."""
    size = (x[1], x[2])

    def placing(each: Window) -> object:
        return [before for before, _ in each.padding], each.output_size(size)

    modes = {Padding.VALID: window.valid(), Padding.SAME: window.same(size)}
    return next((mode for mode, each in modes.items() if placing(each) == placing(window)), None)


def is_implied(clamp: ops.Clamp, result: Value) -> bool:
    """Whether the result's codes end where the clamp does, or sooner."""
    dtype = result.dtype
    ends = np.nan_to_num(np.array([clamp.low, clamp.high], np.float32), posinf=1e18, neginf=-1e18)
    return result.quantization.quantize(ends, dtype).tolist() == [dtype.lowest, dtype.highest]


def least_result_scale(node: Node) -> float:
    """The least output scale at which the fixed-point kernel for a sum or a mean holds up."""
    if isinstance(node.op, ops.Sum):
        return 1.001 * node.input.scale
    if isinstance(node.op, ops.Mean):
        count = node.input.type.size // node.output.type.size
        return 1.001 * node.input.scale / min(count, 127)
    return sum(operand.scale for operand in node.inputs) / 63
