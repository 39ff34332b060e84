"""Carrying state, on a model whose output is the sum of its inputs since the stream began."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from requant import ops, prims
from requant.data import open_samples
from requant.ir import Builder, DType, State, TensorType
from requant.lowering import LITERT_REFERENCE
from requant.runtime.graph import GraphRuntime
from requant.runtime.litert import LiteRTRuntime
from requant.runtime.shards import map_shards
from requant.runtime.streams import StreamRuntime, real_outputs, with_true_states
from requant.support.errors import SamplesError
from tests.helpers.engines import Layers, assert_same
from tests.helpers.primitive_graphs import random_samples
from tests.helpers.streams import floats

STARTS = (0, 1, 7, 9, 20)
COUNTS = [1, 1, 2, 3, 4, 5, 6, 1, 2, *range(1, 12), 1, 2, 3]


def counter():
    b = Builder()
    total = b.add(ops.Add(), b.input("x", floats(1, 1)), b.input("before", floats(1, 1)))
    return b.finish({"total": total}, states=[State("before", "total")])


def ones():
    samples = open_samples(np.ones((len(COUNTS), 1), np.float32), counter().signals)
    return replace(samples, file_starts=STARTS).as_streams()


def counting():
    return StreamRuntime(LiteRTRuntime(counter(), threads=2), counter().states, STARTS)


def totals(batches):
    return np.concatenate([each["total"] for each in batches], axis=None).tolist()


@pytest.mark.parametrize("size", [1, 2, 5, 8, 100])
def test_each_stream_starts_afresh_however_the_shards_fall(size):
    assert totals(map_shards(counting().run, ones(), "", size)) == COUNTS


def test_chosen_steps_are_reached_from_the_start_of_their_streams():
    chosen = [3, 6, 8, 15, 19, 22]
    assert totals(real_outputs(counting(), ones().take(chosen), 4)) == [COUNTS[i] for i in chosen]


def test_a_run_up_is_bounded(monkeypatch):
    monkeypatch.setattr("requant.runtime.streams._LONGEST_RUN_UP", 2)
    assert totals(real_outputs(counting(), ones().take([12, 19]))) == [3, 3]


def test_true_states_let_any_step_be_computed_alone():
    samples = with_true_states(ones(), counter(), LiteRTRuntime).take([19, 4, 7])
    assert totals([LiteRTRuntime(counter()).run(samples.read())]) == [11, 4, 1]


def test_changing_an_output_leaves_the_state_alone():
    runtime, step = counting(), {"x": np.ones((1, 1, 1), np.float32)}
    runtime.run(step)["total"][:] = 100
    assert totals([runtime.run(step, first=2)]) == [2]


def tangle(variables):
    """Its states feed each other and themselves, and one is read from inside a halo."""
    b = Layers()
    x = b.picture(3, 3, 5)
    names = "past", "older", "left", "right", "turned", "fixed", "unread"
    held = {name: b.input(name, x.type) for name in names}
    best = b.input("best", TensorType(DType.INT32, (1, 3, 3, 1)))
    mixed = b.conv(b.add(ops.Concat(3), x, *list(held.values())[:-1]), 5)
    following = {
        "past": mixed,
        "older": held["past"],
        "left": held["right"],
        "right": held["left"],
        "turned": b.add(ops.Transpose((0, 2, 1, 3)), held["turned"]),
        "fixed": b.constant(np.full(x.shape, 7), x.dtype),
        "unread": mixed,
        "best": b.add(prims.Reduce(prims.Fold.ARGMAX, 3), mixed),
    }
    outputs = {f"{name}/next": value for name, value in following.items()}
    y = b.conv(mixed, 4, side=3)
    graph = b.finish({"y": y, "best before": best} | outputs)
    rng = np.random.default_rng(0)
    states = [
        State(name, f"{name}/next", variables, rng.integers(-99, 99, value.shape))
        for name, value in following.items()
    ]
    return graph, states


@pytest.mark.parametrize("variables", [False, True])
@pytest.mark.parametrize("size", [1, 5, 23])
def test_native_code_carries_states_as_python_does(variables, size):
    graph, states = tangle(variables)
    native, plain = (
        StreamRuntime(GraphRuntime(graph, LITERT_REFERENCE, threads=2, engine=each), states, STARTS)
        for each in ("native", "numpy")
    )
    assert native.step.stepper(states)
    assert not plain.step.stepper(states)
    x = random_samples(graph, 23)["x"]
    wanted = plain.run({"x": x})
    for first in range(0, 23, size):
        found = native.run({"x": x[first : first + size]}, first)
        assert_same(found, {port: y[first : first + size] for port, y in wanted.items()})
        native = pickle.loads(pickle.dumps(native)) if first == 10 else native


def test_a_step_that_fails_is_named_and_leaves_the_state_as_it_was():
    b, index = Builder(), TensorType(DType.INT32, (1,))
    table = b.constant([10, 20, 30], DType.INT32)
    picked, last = b.add(ops.Gather(axis=0), table, b.input("i", index)), b.input("last", index)
    step = GraphRuntime(b.finish({"y": last, "picked": picked}), LITERT_REFERENCE)
    runtime = StreamRuntime(step, [State("last", "picked")])

    def run(*indices):
        return runtime.run({"i": np.array(indices, np.int32)[:, None]}, 40)["y"].ravel().tolist()

    assert step.stepper(runtime.states)
    assert run(2, 1) == [0, 30]
    with pytest.raises(SamplesError, match="Sample 42 "):
        run(0, 0, 3)
    assert run(0) == [20]
    runtime.reset()
    assert run(0) == [0]
