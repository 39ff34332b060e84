import pytest

from requant import ops
from requant.analysis.explain import explain_tensor
from requant.support.errors import UsageError
from tests.helpers.quantizing import Net, noise, quantize

AWKWARD = 'sco"res\\\x1b'


@pytest.fixture(scope="module")
def quantized():
    b = Net()
    x = b.real("x", 1, 8)
    dead = b.constant([[1e-9] * 8, [1] * 8], name="weights")
    small = b.add(ops.FullyConnected(), x, dead, b.constant([1.0, 1], name="bias"), name="small")
    scores = b.add(ops.Logistic(), b.dense(x, 4), name=AWKWARD)
    joined = b.add(ops.Concat(1), small, b.dense(x, 4, "boxes", gain=50), scores, name="joined")
    graph = b.finish({"head": joined})
    return quantize(graph, noise(graph)).quantized


@pytest.mark.parametrize(
    ("tensor", "phrases"),
    [
        ("small", ["int8, scale", "Concat joined cannot rescale", "widest range is that of boxes"]),
        ("head", ["joined: int8", "seen in the samples"]),
        (AWKWARD, ["Logistic kernel writes on no other grid", "joined reads it as int8"]),
        ("weights", ["symmetric int8", "raised", "the bias of FullyConnected small must fit"]),
        ("bias", ["int32", "the product of the scales of x and weights"]),
    ],
)
def test_the_deciding_facts_are_told(quantized, tensor, phrases):
    text = str(explain_tensor(quantized, tensor))
    assert [each for each in phrases if each not in text] == []


def test_a_near_miss_gets_suggestions(quantized):
    with pytest.raises(UsageError, match="Did you mean 'boxes'"):
        explain_tensor(quantized, "boxs")


def test_names_stay_text_in_graphviz(quantized):
    dot = explain_tensor(quantized, AWKWARD).graphviz
    assert r'"sco\"res\\?" -> "sco\"res\\? (read by joined), operand 2"' in dot
    assert dot.count("subgraph") == 2
