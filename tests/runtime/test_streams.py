"""Carrying state, on a model whose output is the sum of its inputs since the stream began."""

from dataclasses import replace

import numpy as np
import pytest

from requant import ops
from requant.data import open_samples
from requant.ir import Builder, State
from requant.runtime.litert import LiteRTRuntime
from requant.runtime.shards import map_shards
from requant.runtime.streams import StreamRuntime, real_outputs, with_true_states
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
