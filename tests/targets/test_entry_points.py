"""Which signatures of a model are written."""

import pytest

import requant
from requant.ir import Model, Signature
from tests.helpers.quantizing import Net, noise


def with_signatures(*keys):
    """The graph at place i has i + 2 results."""
    graphs = []
    for place in range(len(keys)):
        b = Net()
        graphs.append(b.finish([b.dense(b.real("x", 1, 4), place + 2, "y")]))
    signatures = (Signature(key, place, ("x",), ("y",)) for place, key in enumerate(keys))
    return Model(tuple(graphs), tuple(signatures))


def widths(path):
    return [graph.outputs["y"].shape[1] for graph in requant.load(path).graphs]


@pytest.mark.parametrize(
    ("name", "signature", "expected"),
    [
        ("q.tosa", None, [3]),
        ("q.tosa", "a", [2]),
        ("q.tflite", None, [2, 3]),
        ("q.tflite", "a", [2]),
    ],
)
def test_quantize_and_convert_write_the_same_ones(tmp_path, name, signature, expected):
    model, path = with_signatures("a", "serving_default"), tmp_path / name
    samples = noise(model.graph())
    requant.quantize(model, samples, path, signature=signature, effort="minmax")
    assert widths(path) == expected
    assert requant.compare(model, path, samples, signature=signature).outputs[0].sqnr_db > 30
    requant.convert(requant.quantize(model, samples, effort="minmax"), path, signature=signature)
    assert widths(path) == expected


def test_without_a_plain_choice_the_user_is_asked():
    model = with_signatures("a", "b")
    with pytest.raises(requant.RequantError, match=r"a, b\. Choose one with --signature"):
        requant.quantize(model, noise(model.graph()), target="tosa")
