"""Each operator is quantized for each runtime, and comes close to its float meaning."""

import numpy as np
import pytest

from requant.ir import DType
from requant.targets.tflite import LITERT, MICRO
from tests.helpers.cases import CASES, float_graph, float_samples
from tests.helpers.quantizing import BOTH_WIDTHS, meaning, quantize

LEAST_SQNR = 22

IN_FLOAT = {
    ("litert", DType.INT8): "",
    ("litert", DType.INT16): "",
    ("tflite-micro", DType.INT8): "exp log sqrt",
    ("tflite-micro", DType.INT16): "div div_by_negative exp log sqrt",
}
"""The cases that keep a float tensor."""


@pytest.mark.parametrize("target", [LITERT, MICRO], ids=lambda target: target.name)
@pytest.mark.parametrize("activations", BOTH_WIDTHS, ids=str)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_operator_is_accepted_and_accurate(case, activations, target):
    graph, batch = float_graph(case), float_samples(case)
    outcome = quantize(graph, batch, target.description, activations=activations)

    assert not target.refusals(outcome.graph)
    stays_float = case.name in IN_FLOAT[target.name, activations].split()
    assert outcome.is_wholly_integer != stays_float
    assert outcome.remarks.warnings or not stays_float
    if all(value.dtype is DType.FLOAT32 for value in graph.outputs.values()):
        assert outcome.sqnr(graph, batch) >= LEAST_SQNR
    else:
        found, expected = outcome.run(batch), meaning(graph, batch)
        assert all(np.mean(found[port] == expected[port]) > 0.9 for port in expected)
