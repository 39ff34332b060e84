import numpy as np
import pytest
from numpy.testing import assert_allclose

from requant import ops
from requant.data import open_samples
from requant.ir import DType, verify
from requant.quantizer.variances import steady_variances
from requant.support.diagnostics import collect_remarks
from requant.targets.tflite import LITERT
from tests.helpers.quantizing import Net, meaning, noise, quantize


def layer_norm(*, by_difference=False):
    n, mean = Net(), ops.Mean((2,), keep_dims=True)
    x = n.real("x", 1, 4, 64)
    centre = n.add(mean, x)
    centred = n.add(ops.Sub(), x, centre)
    operands = (
        (ops.SquaredDifference(), x, centre) if by_difference else (ops.Mul(), *[centred] * 2)
    )
    variance = n.add(ops.Add(), n.add(mean, n.add(*operands)), n.constant(1e-5))
    return n.finish({"y": n.add(ops.Mul(), centred, n.add(ops.Rsqrt(), variance))})


def with_a_loud_token(graph):
    return {"x": noise(graph)["x"] * np.float32([30, 1, 1, 1])[:, None]}


def steadied(graph, batch):
    with collect_remarks():
        return verify(steady_variances(graph, open_samples(batch, graph.input_types)))


@pytest.mark.parametrize("by_difference", [False, True])
def test_two_stages_mean_the_same(by_difference):
    graph = layer_norm(by_difference=by_difference)
    batch = with_a_loud_token(graph)
    staged = steadied(graph, batch)
    assert [node.op.name for node in staged.nodes].count("Rsqrt") == 2
    assert_allclose(meaning(staged, batch)["y"], meaning(graph, batch)["y"], atol=1e-5)


def test_even_variances_keep_one_stage():
    graph = layer_norm()
    assert steadied(graph, noise(graph)) is graph


def test_a_loud_token_does_not_spoil_the_others():
    graph = layer_norm()
    batch = with_a_loud_token(graph)
    outcome = quantize(graph, batch, LITERT.description, activations=DType.INT16)
    assert outcome.sqnr(graph, batch) > 45
