"""The tuned kernels equal the primitives' meaning on emulated boards, many graphs to a firmware."""

import re
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

from requant import prims
from requant.backends.c.compiler import compile_graph
from requant.backends.c.cores import PORTABLE
from requant.backends.c.cortex import CORTEX_M4, CORTEX_M55
from requant.backends.c.cortex.assembly import Routine
from requant.ir import DType, TensorType
from requant.numerics.rounding import Rounding, to_short_multiplier
from requant.numerics.windows import Window
from requant.support.errors import ModelError
from requant.targets.c.machines import MPS2_AN386, MPS3_AN547
from tests.helpers.c_programs import (
    STRICT,
    added,
    assert_c_agrees,
    call,
    random_network,
)
from tests.helpers.engines import Layers
from tests.helpers.needs import need_programs
from tests.helpers.primitive_graphs import random_samples

on_both_boards = pytest.mark.parametrize(
    ("core", "board"), [(CORTEX_M4, MPS2_AN386), (CORTEX_M55, MPS3_AN547)], ids=["m4", "m55"]
)


class RandomLayer(Layers):
    """One layer of any geometry and types, with any of the epilogues that lowerings make."""

    def __init__(self, seed):
        super().__init__()
        self.rng = np.random.default_rng(seed)
        self.dtype = self.pick(*[DType.INT8] * 4, DType.INT16)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def channels(self):
        return self.pick(1, 2, 3, 4, 5, 8, 13, 16, 17, 22, 32, 48)

    def zero(self):
        return self.pick(-128, -128, 0, 127, int(self.rng.integers(-128, 128)))

    def graph(self):
        kind = self.pick(self.convolution, self.convolution, self.dense, self.slid, self.pool)
        return self.finish([self.epilogue(kind())])

    def window_and_input(self, *, is_pool=False):
        def pair(*choices):
            return self.pick(*choices), self.pick(*choices)

        kernel, stride = self.pick((1, 1), (3, 3), pair(1, 2, 3, 5)), pair(1, 1, 1, 2, 3)
        dilation = (1, 1) if is_pool else pair(1, 1, 1, 2)
        padding = tuple(pair(*range(side if is_pool else side + 1)) for side in kernel)
        window = Window(kernel, self.pick((1, 1), stride), dilation, padding)
        window = self.pick(window, window.valid())
        size = [reach + self.pick(0, 1, 2, 4, 7, 12, 26) for reach in window.reach]
        shape = self.pick(1, 1, 1, 2), *size, self.channels()
        return window, self.input("x", TensorType(self.dtype, shape))

    def convolution(self):
        window, x = self.window_and_input()
        weights = self.weights(self.channels(), *window.kernel, x.shape[3])
        return self.codes(prims.Conv, window, x, weights)

    def dense(self):
        x = self.picture(
            1, self.pick(1, 1, 2, 3, 67), self.pick(7, 64, 130, 333, 1201), dtype=self.dtype
        )
        weights = self.weights(self.channels(), 1, 1, x.shape[3])
        return self.codes(prims.Conv, Window((1, 1)), x, weights)

    def slid(self):
        window, x = self.window_and_input()
        return self.codes(
            prims.DepthwiseConv, window, x, self.weights(1, *window.kernel, x.shape[3])
        )

    def pool(self):
        window, x = self.window_and_input(is_pool=True)
        return self.pick(
            x, *(self.add(op(window), x) for op in (prims.WindowMax, prims.WindowAverage))
        )

    def codes(self, kind, window, x, weights):
        channels = weights.shape[0 if kind is prims.Conv else 3]
        ratios = self.rng.uniform(0.002, 0.01, channels) / (weights.size / channels) ** 0.5
        bias = self.rng.integers(-3000, 3000, channels)
        match self.pick(
            "usual", "usual", "one ratio", "ties", "lowest", "large ratios", "dead", "int4"
        ):
            case "one ratio":
                ratios = ratios[0]
            case "ties":
                weights, bias, ratios = weights // 12, bias // 50, np.exp2(np.log2(ratios) // 1 + 4)
            case "lowest":
                weights = np.where(weights < -60, -128, weights)
            case "large ratios":
                weights = np.where(self.rng.random(weights.shape) < 0.1, weights // 12, 0)
                bias, ratios = bias // 50, self.rng.choice([0.125, 0.3, 0.5, 0.7, 1.5], channels)
            case "int4":
                weights, ratios = weights >> 4, ratios * 16
            case "dead":
                bias[::2], ratios[::2] = self.pick(-(2**30), 2**30), 3e-8
        if self.dtype is DType.INT16:
            op = kind(window, accumulator=DType.INT64)
            sums = self.add(
                op, x, self.constant(weights, DType.INT8), self.constant(bias, DType.INT64)
            )
            factors = (self.constant(each, DType.INT32) for each in to_short_multiplier(ratios))
            return self.add(prims.Rescale(Rounding.SINGLE, DType.INT16), sums, *factors)
        operands = self.constant(weights, DType.INT8), self.constant(bias, DType.INT32)
        sums = self.add(kind(window, x_zero=self.zero()), x, *operands)
        rounding = self.pick(*[Rounding.DOUBLE] * 9, Rounding.SINGLE)
        return self.rescale(sums, ratios, self.zero(), rounding)

    def epilogue(self, x):
        match self.pick("none", "none", "clip", "table", "add", "add a row"):
            case "clip":
                return self.add(prims.Clip(-100, 90), x)
            case "table" if x.dtype is DType.INT8:
                return self.add(prims.Lookup(), x, self.constant(self.weights(256), DType.INT8))
            case "add":
                return added(self, x, self.input("y", x.type))
            case "add a row":
                return added(self, x, self.input("y", TensorType(DType.INT8, x.shape[3:])))
        return x


def assert_exact(graphs, core, board, folder, compiler):
    need_programs(board.compiler[0], board.emulator[0])
    trials = {
        name: (graph, compile_graph(graph, core), random_samples(graph, count=2))
        for name, graph in graphs.items()
    }
    tuned = [each for _, each, _ in trials.values() if each.constants.routines]
    assert len(tuned) > len(trials) / 2
    assert_c_agrees(trials, folder, (*compiler, *STRICT), board)


@on_both_boards
def test_layers_of_any_shape(core, board, tmp_path):
    graphs = {f"g{seed}": RandomLayer(seed).graph() for seed in range(40)}
    assert_exact(graphs, core, board, tmp_path, (*board.compiler, "-O1"))


def test_gcc_keeps_the_stores_that_a_predicated_one_overlaps(tmp_path):
    """Rows narrower than a vector are padded by such stores, of which gcc 12.2 dropped some."""
    b = Layers()
    window, weights = Window((3, 5), padding=((1, 0), (0, 2))), b.weights(4, 3, 5, 1)
    operands = b.constant(weights, DType.INT8), b.constant(np.zeros(4, int), DType.INT32)
    graph = b.finish([b.add(prims.Conv(window, x_zero=-71), b.picture(2, 12, 1), *operands)])
    assert_exact({"g": graph}, CORTEX_M55, MPS3_AN547, tmp_path, (*MPS3_AN547.compiler, "-O2"))


@on_both_boards
def test_cascades_built_by_clang(core, board, tmp_path):
    library = call(board.compiler[0], "-print-file-name=libc.a", folder=tmp_path).decode().strip()
    headers = Path(library).parents[1] / "include"
    clang = "clang", "--target=arm-none-eabi", *board.compiler[1:], "-O1", f"-isystem{headers}"
    graphs = {f"g{seed}": random_network(seed) for seed in range(4)}
    graphs |= {f"g{seed}": RandomLayer(seed).graph() for seed in range(40, 48)}
    assert_exact(graphs, core, board, tmp_path, clang)


def test_the_least_ram_may_need_a_tuned_kernel():
    """It copies its rows first, and so can overwrite them sooner than a portable one."""
    b = Layers()
    x = b.picture(25, 5, 64)
    graph = b.finish([reduce(lambda x, _: b.depthwise(b.conv(x, 64)), range(3), x)])
    least = compile_graph(graph, CORTEX_M4).footprint.ram
    assert least < compile_graph(graph, PORTABLE).footprint.ram
    with pytest.raises(ModelError) as refusal:
        compile_graph(graph, CORTEX_M4, ram=1000)
    named = int(re.search(r"--ram (\d+)", str(refusal.value))[1])
    assert compile_graph(graph, CORTEX_M4, ram=named).footprint.ram == named <= least


def test_a_routine_counts_what_it_executes():
    routine = Routine("count", "", lambda instruction, previous: instruction.startswith("nop"))
    with routine.loop(3, "r0"):
        routine.repeat(1001, lambda a: a.emit("nop"), "r1")
    assert routine.cycles == 3003
