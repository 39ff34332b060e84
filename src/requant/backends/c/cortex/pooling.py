"""Pools over several channels at once, in the types and functions that each core's header has."""

import math

from requant import prims
from requant.backends.c.cores import CKernel, Timing
from requant.backends.c.elementwise import finish
from requant.backends.c.function import CFunction
from requant.backends.c.portable import MEAN, epilogue_cycles, taps
from requant.ir import DType, is_a
from requant.plan.fusion import Group

_MOST_SUMMED = 256  # codes, in a lane of 16 bits
_CYCLES_TO_DIVIDE = 12


def pooling_kernel(group: Group, timing: Timing, sum_lanes: int, max_lanes: int) -> CKernel | None:
    """The last block of channels may overlap the one before, so no operand may be overwritten."""
    node = group.anchor
    if not is_a(node, prims.WindowReduce) or node.input.dtype is not DType.INT8:
        return None
    window, (*pixels, channels) = node.op.window, node.output.shape
    averages = isinstance(node.op, prims.WindowAverage)
    kind, lanes = ("sum", sum_lanes) if averages else ("max", max_lanes)
    blocks, is_final = math.ceil(channels / lanes), not (averages or group.epilogue)
    if channels < lanes or (averages and math.prod(window.kernel) > _MOST_SUMMED):
        return None
    if node.input.is_constant or not all(x.is_constant for x in group.epilogue_operands):
        return None

    def write(f: CFunction) -> None:
        with f.over((*pixels, blocks)) as (n, y, x, block):
            first = f.index("block", f"least({block * lanes}, {channels - lanes})")
            f.line(f"{kind}_lanes pool = {kind}_start();")
            if averages:
                f.line("int32_t count = 0;")
            with taps(node, window, f, [n, y, x]) as (_, pixel):
                f.line(f"pool = {kind}_with(pool, {f.address(node.input, [n, *pixel, first])});")
                if averages:
                    f.line("count++;")
            if is_final:
                f.line(f"max_store({f.address(node.output, [n, y, x, first])}, pool);")
                return
            f.line(f"int{16 if averages else 8}_t pooled[{lanes}];")
            f.line(f"{kind}_store(pooled, pool);")
            with f.loop("k", lanes) as k:
                if averages:
                    f.line(f"const int32_t sum = pooled[{k}];")
                code = f.let(f.register_of(node.output), MEAN if averages else f"pooled[{k}]")
                finish(f, [n, y, x, first + k], {node.output: code})

    per_tap = timing.load + timing.branch + 4 + 2 * any(map(any, window.padding))
    per_code = timing.load + epilogue_cycles(group, timing) + _CYCLES_TO_DIVIDE * averages
    per_block = math.prod(window.kernel) * per_tap + 8 + (0 if is_final else lanes * per_code)
    return CKernel(write, math.prod(pixels) * blocks * per_block)
