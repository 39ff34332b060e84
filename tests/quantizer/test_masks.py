import numpy as np
import pytest

from requant import ops
from requant.ir import DType
from requant.targets.tflite import LITERT
from tests.helpers.quantizing import Net, noise, quantize

LOWEST = float(np.finfo(np.float32).min)


def added(n, scores, kept, sentinel):
    hidden = n.add(ops.Sub(), n.constant(1.0), kept)
    return n.add(ops.Add(), scores, n.add(ops.Mul(), hidden, n.constant(sentinel)))


def selected(n, scores, kept, sentinel):
    is_kept = n.add(ops.Compare(ops.Relation.GREATER), kept, n.constant(0.5))
    return n.add(ops.Select(), scores, n.constant(sentinel), is_kept)


def causal(n, scores, kept, sentinel):
    return n.add(ops.Add(), scores, n.constant(np.triu(np.full((8, 8), sentinel), 1)))


def attention(masking, sentinel):
    n = Net()
    x, kept = n.real("x", 1, 8, 4), n.real("kept", 1, 1, 8)
    scores = n.add(ops.BatchMatMul(transpose_b=True), x, x)
    graph = n.finish({"y": n.add(ops.Softmax(), masking(n, scores, kept, sentinel))})
    batch = noise(graph)
    batch["kept"] = np.float32(np.arange(8) <= np.arange(32)[:, None] % 8).reshape(32, 1, 1, 8)
    return graph, batch


@pytest.mark.parametrize(
    ("masking", "sentinel"),
    [(added, LOWEST), (added, -1e4), (selected, -np.inf), (causal, -np.inf)],
)
def test_a_mask_costs_the_scores_no_resolution(masking, sentinel):
    graph, batch = attention(masking, sentinel)
    outcome = quantize(graph, batch, LITERT.description, activations=DType.INT16)
    assert outcome.sqnr(graph, batch) > 50
    assert any("attention mask" in note for note in outcome.remarks.notes)


def test_a_huge_constant_that_is_no_mask_stays():
    n = Net()
    sharpened = n.add(ops.Mul(), n.real("x", 1, 8), n.constant(2000.0))
    graph = n.finish({"y": n.add(ops.Softmax(), sharpened)})
    batch = noise(graph, low=-1e-3, high=1e-3)
    outcome = quantize(graph, batch, LITERT.description, activations=DType.INT16)
    assert outcome.sqnr(graph, batch) > 50
    assert not any("attention mask" in note for note in outcome.remarks.notes)
