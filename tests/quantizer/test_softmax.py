"""A softmax over hundreds of values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from requant import ops
from requant.ir import DType, Quantization
from requant.targets.tflite import LITERT, MICRO
from requant.targets.tosa import TOSA
from tests.helpers.quantizing import Net, noise, quantize

ON_BOTH = pytest.mark.parametrize("target", [LITERT, MICRO], ids=lambda target: target.name)


def classifier(classes, gain):
    b = Net()
    scores = b.dense(b.real("x", 1, 8), classes, gain=gain)
    return b.finish([b.add(ops.Softmax(), scores, name="y")])


@pytest.mark.parametrize("target", [LITERT, MICRO, TOSA], ids=lambda target: target.name)
def test_flat_probabilities_are_resolved(target):
    graph = classifier(1000, gain=0.3)
    assert quantize(graph, noise(graph), target.description).sqnr(graph, noise(graph, 4)) > 30


@ON_BOTH
@pytest.mark.parametrize("classes", [511, 512])
def test_a_classifier_keeps_its_port_and_survives_an_input_unlike_its_samples(target, classes):
    b = Net()
    graph = b.finish([b.add(ops.Softmax(), b.real("x", 1, classes), name="y")])
    peaked = 9 * np.eye(classes, dtype=np.float32)[:8, None]
    outcome = quantize(graph, {"x": peaked}, target.description)
    y = outcome.graph.outputs["y"]
    assert (y.dtype, y.quantization) == (DType.INT8, Quantization.per_tensor(1 / 256, -128))
    assert ("Quantize" in outcome.operators) == (classes == 512)
    assert_allclose(outcome.run({"x": 0 * peaked})["y"], 1 / classes, atol=1 / 256)


@ON_BOTH
def test_attention_reads_its_weights_on_a_scale_that_fits_them(target):
    b = Net()
    weights = b.add(ops.Softmax(), b.real("scores", 1, 4, 600))
    graph = b.finish([b.add(ops.BatchMatMul(), weights, b.real("values", 1, 600, 3), name="y")])
    assert quantize(graph, noise(graph), target.description).sqnr(graph, noise(graph, 4)) > 30
