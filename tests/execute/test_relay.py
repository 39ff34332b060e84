import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant import ops
from requant.execute.floating import FloatRunner
from requant.execute.relay import Relay
from tests.support.quantizing import Net, noise

DEPTH = 300


@pytest.fixture(scope="module")
def deep():
    """`y<i>` is (i + 2) x, so the input and an early sum cross every cut."""
    b = Net()
    x = y = b.real("x", 1, 3)
    sums = [y := b.add(ops.Add(), y, x, name=f"y{i}") for i in range(DEPTH)]
    return b.finish([b.add(ops.Sub(), sums[-1], sums[0], name="last")])


def whole_numbers(graph):
    return {"x": np.rint(8 * noise(graph, count=5)["x"])}


def expected(x):
    return {"x": x, "y7": 9 * x, "y200": 202 * x, "last": (DEPTH - 1) * x}


@pytest.mark.parametrize("threads", [1, 2])
def test_a_deep_graph_comes_in_legs(deep, threads):
    batch = whole_numbers(deep)
    wanted = expected(batch["x"])
    legs = list(Relay(deep, map(deep.by_name.get, wanted), threads).run(batch))
    assert [list(leg) for leg in legs] == [["x"], ["y7"], ["y200"], ["last"]]
    for leg in legs:
        for name, values in leg.items():
            assert_array_equal(values, wanted[name])


def test_an_onlooker_sees_just_the_wanted_tensors(deep):
    batch = whole_numbers(deep)
    wanted, seen = expected(batch["x"]), {}

    def see(name, sample, values):
        seen.setdefault(name, {})[sample] = values.copy()

    list(Relay(deep, map(deep.by_name.get, wanted), threads=1).show(batch, 0, see))
    assert seen.keys() == wanted.keys()
    for name, values in wanted.items():
        assert_array_equal([seen[name][i] for i in range(5)], values)


def test_a_view_that_outlives_its_turn_stops_nothing(deep):
    kept = []
    FloatRunner(deep, threads=1).show(whole_numbers(deep), 0, lambda *shown: kept.append(shown))
    assert [sample for _, sample, _ in kept] == [0, 1, 2, 3, 4]
