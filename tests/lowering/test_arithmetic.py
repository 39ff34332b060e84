"""What a new runtime, or a new pointwise operator, has to supply."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant import ops
from requant.ir import DType, Registry
from requant.lowering import ARITHMETICS, LITERT_REFERENCE, TFLITE_MICRO, TOSA
from requant.lowering.linear import sum_ratio
from requant.lowering.scaling import to_codes
from requant.numerics.tables import all_codes
from tests.helpers.judging import coded, one_op, predict

INT8, INT16 = DType.INT8, DType.INT16
each_arithmetic = pytest.mark.parametrize("arithmetic", ARITHMETICS.values(), ids=ARITHMETICS)


def ties_to_even(node, sums, reach):
    """In float32, adding this number drops the fraction."""
    magic = 1.5 * 2**23
    steps = sums.to(DType.FLOAT32) * sum_ratio(node) + magic - magic
    return to_codes(steps.to(DType.INT32), node.output)


def halves(arithmetic, rows=4):
    """Of 1, 3, 5 and so on, by a dense layer."""
    x, weights = (coded(INT8, 1), 2 * np.arange(rows)[:, None] + 1), (coded(INT8, 1), [[1]])
    graph, batch = one_op(ops.FullyConnected(), coded(INT8, 2), x, weights)
    return predict(graph, batch, arithmetic)["y"].ravel().tolist()


def test_a_runtime_has_its_own_rescale_and_falls_back_where_it_declines():
    def fallback(node, open_batch):
        return TFLITE_MICRO if node.input.shape[0] > 4 else None

    arithmetic = replace(LITERT_REFERENCE, name="even", rescale=ties_to_even, fallback=fallback)
    assert halves(arithmetic) == [0, 2, 2, 4]
    assert halves(arithmetic, rows=5) == [1, 2, 3, 4, 5]


def test_an_override_wins_unless_it_passes():
    overrides = Registry()

    @overrides.register(ops.BinaryArithmetic)
    def first_operand(node, arithmetic, a, b):
        return a if isinstance(node.op, ops.Add) else None

    arithmetic = replace(LITERT_REFERENCE, name="lazy", overrides=(overrides,))
    operands = (coded(INT8, 1), [5]), (coded(INT8, 1), [3])
    for op, expected in [(ops.Add(), 5), (ops.Mul(), 15)]:
        assert predict(*one_op(op, coded(INT8, 1), *operands), arithmetic)["y"].item() == expected


@each_arithmetic
def test_an_arithmetic_pickles(arithmetic):
    copy = pickle.loads(pickle.dumps(arithmetic))
    assert copy == arithmetic
    assert halves(copy) == [1, 2, 3, 4]


class Cube(ops.Pointwise):
    def evaluate(self, x):
        return x**3


class Arcsine(ops.Pointwise):
    def evaluate(self, x):
        return np.arcsin(x)


@each_arithmetic
def test_a_new_pointwise_operator_is_a_table_of_its_meaning(arithmetic):
    operand = coded(INT8, 0.5, 3), [-128, -2, 3, 6, 9, 127]
    found = predict(*one_op(Cube(), coded(INT8, 0.25, -1), operand), arithmetic)["y"]
    assert found.tolist() == [[-128, -64, -1, 13, 107, 127]]


def test_outside_its_domain_it_gives_zero():
    graph, batch = one_op(Arcsine(), coded(INT8, 0.1, 7), (coded(INT8, 1), [-2, 1, 2]))
    assert predict(graph, batch, LITERT_REFERENCE)["y"].tolist() == [[7, 23, 7]]


def test_on_int16_it_is_interpolated():
    codes = all_codes(INT16)
    graph, batch = one_op(Cube(), coded(INT16, 2**-14), (coded(INT16, 2**-15), codes))
    found = predict(graph, batch, TOSA)["y"][0]
    assert_array_equal(found, predict(graph, batch, LITERT_REFERENCE)["y"][0])
    # The kernels' samples span 65,535 codes and are read as 65,536: a step and a half at the top.
    assert np.abs(found - (codes / 2**15) ** 3 * 2**14).max() < 2.5
