"""Small graphs of primitives, and holding generated code equal to their plain meaning."""

import numpy as np
from numpy.testing import assert_array_equal

from requant import prims
from requant.backends.llvm.isa import INSTRUCTION_SETS
from requant.backends.llvm.jit import is_supported
from requant.backends.llvm.pipeline import make_schedule
from requant.ir import Builder, DType, TensorType
from requant.numerics.rounding import Rounding, to_multiplier
from requant.numerics.windows import Window
from requant.runtime.native import NativeRuntime
from requant.runtime.oracle import NumPyRuntime
from tests.helpers.primitive_graphs import random_samples


def runnable(name):
    """The instruction set itself where this CPU has it, or else its plans on portable code."""
    isa = INSTRUCTION_SETS[name]
    return isa if is_supported(isa) else isa.emulated()


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for port, values in expected.items():
        assert_array_equal(found[port], values, strict=True, err_msg=port)


def checked_plan(graph, batch=None, isa="avx2"):
    """The plan of `graph`, once its results have proved equal to NumPy's."""
    batch = random_samples(graph) if batch is None else batch
    runtime = NativeRuntime(graph, threads=1, isa=runnable(isa))
    assert_same(runtime.run(batch), NumPyRuntime(graph, threads=1).run(batch))
    return make_schedule(graph, runnable(isa))


class Layers(Builder):
    """A builder of int8 layers with seeded weights, whose results use their whole range."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def picture(self, *shape, dtype=DType.INT8):
        return self.input("x", TensorType(dtype, (1, *shape)))

    def weights(self, *shape):
        return self.rng.integers(-127, 128, shape)

    def sums(self, x, weights, bias=0, *, kind=prims.Conv, stride=1, **attributes):
        window = Window(weights.shape[1:3], (stride, stride)).same(x.shape[1:3])
        op = kind(window, **attributes)
        channels = weights.shape[0 if kind is prims.Conv else 3]
        bias = self.constant(np.broadcast_to(bias, channels), op.accumulator)
        return self.add(op, x, self.constant(weights, DType.INT8), bias)

    def rescale(self, x, ratio, zero=0, rounding=Rounding.DOUBLE, to=DType.INT8):
        constants = (self.constant(each, DType.INT32) for each in to_multiplier(ratio))
        return self.add(prims.Rescale(rounding, to, zero=zero), x, *constants)

    def conv(self, x, channels, side=1, *, zero=-128, stride=1):
        weights = self.weights(channels, side, side, x.shape[3])
        sums = self.sums(x, weights, stride=stride, x_zero=-128)
        return self.rescale(
            sums, self.rng.uniform(0.003, 0.01, channels) / weights[0].size ** 0.5, zero
        )

    def depthwise(self, x, side=3, *, stride=1):
        weights = self.weights(1, side, side, x.shape[3])
        sums = self.sums(x, weights, kind=prims.DepthwiseConv, stride=stride, x_zero=-128)
        return self.rescale(sums, 0.01 / side, zero=-128)


def small_network():
    """One of each kind of kernel that a mobile classifier has."""
    b = Layers()
    x = b.conv(b.conv(b.picture(18, 17, 3), 8, 3), 40)
    x = b.conv(b.depthwise(b.conv(x, 33, 3), stride=2), 16, zero=5)
    return b.finish([b.conv(b.add(prims.WindowAverage(Window((9, 9))), x), 10, zero=-3)])
