from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant import ops
from requant.data import open_samples
from requant.runtime.litert import LiteRTRuntime
from requant.runtime.observers import observe, reducing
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


@dataclass
class Everything:
    values: np.ndarray

    def merge(self, other):
        return Everything(np.concatenate([self.values, other.values]))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("shard_size", [None, 2])
def test_the_wanted_tensors_of_a_deep_graph_are_seen_in_order(deep, threads, shard_size):
    batch = whole_numbers(deep)
    wanted, samples = expected(batch["x"]), open_samples(batch, deep.input_types)
    reducers = dict.fromkeys(wanted, reducing(Everything))
    seen = observe(deep, samples, reducers, threads=threads, shard_size=shard_size)
    assert seen.keys() == wanted.keys()
    for name, values in wanted.items():
        assert_array_equal(seen[name].values, values)


def test_tensors_share_an_observer_within_a_partition_and_a_reducer(deep):
    groups = []

    def recording():
        def reducer(tensors, samples):
            groups.append([each.name for each in tensors])
            return reducing(Everything)(tensors, samples)

        return reducer

    reducers = dict.fromkeys(["x", "y1", "y3", "y200", "last"], recording()) | {"y2": recording()}
    observe(deep, open_samples(whole_numbers(deep), deep.input_types), reducers)
    assert groups == [["x"], ["y1", "y3"], ["y2"], ["y200"], ["last"]]


@pytest.mark.parametrize("names", [["y1"], ["y1", "y0"]])
def test_values_that_outlive_their_turn_stop_nothing(deep, names):
    tensors, batch, kept = [deep.by_name[name] for name in names], whole_numbers(deep), []
    runtime = LiteRTRuntime(deep.with_outputs(dict(zip(names, tensors, strict=True))), threads=1)
    runtime.run_with_hook(batch, 0, lambda sample, read: kept.append(read(tensors)))
    x = batch["x"][4, 0]
    assert_array_equal(kept[4], np.concatenate([3 * x, 2 * x])[: 3 * len(names)])
