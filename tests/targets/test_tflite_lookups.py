"""Tables and ranks on runtimes that have no kernel for them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant import ops
from requant.ir import DType
from requant.targets.tflite import LITERT, MICRO
from tests.helpers.judging import MICRO_LIBRARY, coded, observe, one_op, plain
from tests.helpers.quantizing import Net, noise, quantize


@pytest.mark.parametrize(
    ("target", "width", "least"),
    [(LITERT, DType.INT8, 30), (LITERT, DType.INT16, 70), (MICRO, DType.INT8, 30)],
)
def test_a_sine_is_wholly_integer(target, width, least):
    b = Net()
    graph = b.finish([b.add(ops.Sin(), b.real("x", 1, 50))])
    batch = noise(graph, low=-4, high=4)
    outcome = quantize(graph, batch, target.description, activations=width)
    assert outcome.is_wholly_integer
    assert outcome.sqnr(graph, batch) > least


@pytest.mark.parametrize("type", [coded(DType.INT8, 0.001, -128), plain(DType.FLOAT32)])
def test_micro_ranks_ties_at_the_lowest_code_once_each(type):
    values = np.array([[-128, 5, -128, 6, -127, 5, -128], [-128] * 7])
    graph, batch = one_op(ops.TopK(6), plain(DType.INT32), (type, values))
    legal = MICRO.description.limits.legalize(graph)
    assert_array_equal(observe(legal, batch, MICRO_LIBRARY)["y"][0], [[3, 1, 5, 4, 0, 2], range(6)])
