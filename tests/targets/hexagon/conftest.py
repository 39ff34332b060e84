import pytest

import requant
from requant import ops
from requant.ir import Model
from tests.helpers.quantizing import Net, noise

AWKWARD_NAME = 'a */ "b"\\\n??/ /* é #define %s'


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """A folder for a small model with two inputs, two outputs and names that would break C."""
    b = Net()
    b.layer = AWKWARD_NAME
    x, other = b.real(AWKWARD_NAME, 1, 6, 5, 3), b.real("other", 1, 4)
    features = b.add(ops.Tanh(), b.conv(x, b.normal(4, 3, 3, 3), b.normal(4)))
    scores = b.add(ops.Add(), b.add(ops.Mean((1, 2)), features), other)
    graph = b.finish({"scores": scores, "best": b.add(ops.ArgMax(1), scores)})
    folder = tmp_path_factory.mktemp("hexagon") / "model"
    requant.quantize(Model((graph,)), noise(graph, 4), folder, target="hexagon-nn", effort="minmax")
    return folder
