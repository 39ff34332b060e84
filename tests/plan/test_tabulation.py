"""Additions that became one weighted sum, on every pair of codes, against LiteRT itself."""

import numpy as np
import pytest

from requant import ops, prims
from requant.ir import Builder, DType, Quantization, TensorType
from requant.lowering import LITERT_REFERENCE, lower
from requant.numerics.tables import all_codes
from requant.plan.tabulation import weigh_sums
from requant.runtime.graph import GraphRuntime
from requant.targets.tflite.runtimes import LITERT_LIBRARY
from tests.helpers.engines import assert_same
from tests.helpers.judging import observe


def addition(op, dtype, scales, zero_points, shapes=((256, 256), (256, 256))):
    left, right, result = map(Quantization.per_tensor, scales, zero_points)
    b = Builder()
    x = b.input("x", TensorType(dtype, shapes[0], left))
    y = b.input("y", TensorType(dtype, shapes[1], right))
    return b.finish([b.add(op, x, y, like=TensorType(dtype, (), result), name="z")])


def random_addition(seed):
    rng = np.random.default_rng(seed)
    op = (ops.Add, ops.Sub)[seed % 2]((ops.UNCLAMPED, ops.RELU)[seed % 3 == 0])
    dtype = DType.UINT8 if seed % 5 == 0 else DType.INT8
    zero_points = rng.integers(dtype.lowest, dtype.highest, 3, endpoint=True)
    return addition(op, dtype, 0.05 * 2 ** rng.uniform(-3, 3, 3), zero_points)


def is_weighed(graph):
    nodes = weigh_sums(lower(graph, LITERT_REFERENCE)).nodes
    return not any(isinstance(node.op, prims.Rescale) for node in nodes)


def assert_exact_on_every_pair(graph):
    x, y = graph.inputs.values()
    codes = all_codes(x.dtype)
    sides = {"x": np.broadcast_to(codes[:, None], x.shape), "y": np.broadcast_to(codes, y.shape)}
    batch = {port: np.ascontiguousarray(each[None]) for port, each in sides.items()}
    assert_same(
        GraphRuntime(graph, LITERT_REFERENCE).run(batch), observe(graph, batch, LITERT_LIBRARY)
    )


@pytest.mark.parametrize("seed", range(30))
def test_random_scales(seed):
    assert is_weighed(random_addition(seed))
    assert_exact_on_every_pair(random_addition(seed))


def test_operands_that_broadcast():
    graph = addition(ops.Add(), DType.INT8, (0.03, 0.047, 0.061), (3, -9, 0), ((256, 1), (1, 256)))
    assert is_weighed(graph)
    assert_exact_on_every_pair(graph)


@pytest.mark.parametrize(("scales", "found"), [((1, 1, 2), True), ((0.125, 0.75, 1), False)])
def test_scales_that_give_many_ties(scales, found):
    graph = addition(ops.Sub(), DType.INT8, scales, (100, -77, 31))
    assert is_weighed(graph) == found
    assert_exact_on_every_pair(graph)


@pytest.mark.parametrize("scales", [(1e-3, 1e-3, 50.0), (1.0, 1e-7, 0.7), (1.0, 1.1, 1e-4)])
def test_scales_that_lie_far_apart(scales):
    assert_exact_on_every_pair(addition(ops.Add(), DType.INT8, scales, (5, -128, 127)))
