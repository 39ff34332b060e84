import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant import ops
from requant.runtime.floating import FloatRunner
from requant.runtime.relay import Relay
from tests.helpers.quantizing import Net, noise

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


def test_onlookers_see_just_the_wanted_tensors(deep):
    batch = whole_numbers(deep)
    wanted, seen = expected(batch["x"]), {}

    def invite(tensors):
        (name,) = (each.name for each in tensors)
        return lambda sample, read: seen.setdefault(name, []).append(read(tensors).copy())

    list(Relay(deep, map(deep.by_name.get, wanted), threads=1).show(batch, 0, invite))
    assert seen.keys() == wanted.keys()
    for name, values in wanted.items():
        assert_array_equal(seen[name], values[:, 0])


@pytest.mark.parametrize("names", [["y1"], ["y1", "y0"]])
def test_values_that_outlive_their_turn_stop_nothing(deep, names):
    tensors, batch, kept = [deep.by_name[name] for name in names], whole_numbers(deep), []
    runner = FloatRunner(deep.with_outputs(dict(zip(names, tensors, strict=True))), threads=1)
    runner.show(batch, 0, lambda sample, read: kept.append(read(tensors)))
    x = batch["x"][4, 0]
    assert_array_equal(kept[4], np.concatenate([3 * x, 2 * x])[: 3 * len(names)])
