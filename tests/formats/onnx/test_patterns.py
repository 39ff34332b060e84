import math

import pytest

from requant.passes import simplify
from tests.helpers.onnx_models import check_meaning, kinds, save_model

NUMBERS = {
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "root": math.sqrt(2),
    "k": 0.044715,
    "c": 0.79788,
    "eps": 1e-5,
    "count": 8.0,
}
ERF = "d = Div(x, root)  e = Erf(d)  g = Add(e, one) "
TANH = "s = Mul(cube, k)  t = Add(x, s)  u = Mul(c, t)  e = Tanh(u)  g = Add(one, e) "
HALVES = [
    "p = Mul(x, g)  y = Mul(p, half)",
    "p = Mul(x, half)  y = Mul(p, g)",
    "p = Mul(half, g)  y = Mul(x, p)",
]


def read(folder, body):
    return check_meaning(save_model(folder, "float[2,8,5] x", body, **NUMBERS, axis=[1]))


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize(
    ("gate", "approximate"),
    [
        (ERF, False),
        ("cube = Pow(x, three) " + TANH, True),
        ("q = Mul(x, x)  cube = Mul(q, x) " + TANH, True),
    ],
)
def test_each_spelling_of_gelu_is_recognized(tmp_path, gate, approximate, half):
    (node,) = read(tmp_path, gate + half).nodes
    assert (node.op.name, node.op.approximate) == ("Gelu", approximate)


def test_a_curve_that_only_resembles_gelu_is_left(tmp_path):
    assert "Gelu" not in kinds(read(tmp_path, "e = Erf(x)  g = Add(e, one) " + HALVES[0]))


def test_hard_swish_by_hard_sigmoid(tmp_path):
    graph = read(tmp_path, "g = HardSigmoid<alpha=0.16666667>(x)  y = Mul(x, g)")
    assert kinds(simplify(graph)) == ["HardSwish"]


def test_a_spelled_out_layer_norm_needs_no_division(tmp_path):
    body = """m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  q = Pow(d, two)
        v = ReduceMean<axes=[-1]>(q)  w = Add(v, eps)  s = Sqrt(w)  y = Div(d, s)"""
    assert kinds(read(tmp_path, body)) == ["Mean", "Sub", "Mul", "Mean", "Add", "Rsqrt", "Mul"]


def test_a_variance_is_centred_before_it_is_squared(tmp_path):
    body = """t = ReduceSum(x, axis)  m = Div(t, count)  mm = Mul(m, m)
        q = Mul(x, x)  mq = ReduceMean<axes=[1]>(q)  y = Sub(mq, mm)"""
    assert kinds(read(tmp_path, body)) == ["Mean", "Sub", "Mul", "Mean"]


def test_a_spelled_out_softmax_is_recognized(tmp_path):
    body = """m = ReduceMax<axes=[1]>(x)  d = Sub(x, m)  e = Exp(d)
        t = ReduceSum(e, axis)  y = Div(e, t)"""
    assert kinds(read(tmp_path, body)) == ["Transpose", "Softmax", "Transpose"]
