"""Shards on a real local cluster of worker processes."""

import os
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import requant
from requant.support.diagnostics import show_progress
from tests.helpers.example import MODEL, TEST, pictures, quantized
from tests.helpers.needs import need_package
from tests.helpers.streams import leaky_filter, random_steps

need_package("distributed")
pytestmark = pytest.mark.xdist_group("cluster")
MANY = np.concatenate([pictures() * np.float32(gain) for gain in np.linspace(0.5, 1.5, 16)])


@pytest.fixture(scope="module")
def client():
    from distributed import Client, LocalCluster

    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(host="127.0.0.1", **settings) as cluster, Client(cluster) as client:
        yield client


def tasks_done(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def test_calibration_and_comparison_equal_those_of_one_process(client, tmp_path):
    before = tasks_done(client)
    for name, scheduler in (("here", None), ("there", client.scheduler.address)):
        requant.quantize(MODEL, MANY, tmp_path / f"{name}.tflite", scheduler=scheduler)
    assert (tmp_path / "here.tflite").read_bytes() == (tmp_path / "there.tflite").read_bytes()
    assert tasks_done(client) > before + 2
    here, there = (requant.compare(MODEL, quantized(), TEST, scheduler=s) for s in (None, client))
    assert here == there


def test_a_stream_stays_with_one_worker(client, tmp_path):
    for number, steps in enumerate((700, 20, 600, 30)):
        np.savez(tmp_path / f"{number}.npz", x=random_steps(steps, seed=number))
    model = leaky_filter(variables=True)
    here, there = (requant.run(model, tmp_path, scheduler=each) for each in (None, client))
    assert_array_equal(here["y"], there["y"])


def test_a_bad_sample_keeps_its_number(client):
    spoiled = MANY.copy()
    spoiled[5000, 0, 0] = np.nan
    with pytest.raises(requant.SamplesError, match="sample 5000 holds NaN"):
        requant.run(quantized(), spoiled, scheduler=client)


def test_a_worker_killed_midway_changes_nothing(client):
    from psutil import Process

    victims = list(client.run(os.getpid).values())[:1]

    @contextmanager
    def kill_after_first_shard(label, total):
        yield lambda steps: victims and Process(victims.pop()).kill()

    with show_progress(kill_after_first_shard):
        there = requant.run(quantized(), MANY, scheduler=client)
    assert not victims
    assert_array_equal(there["probabilities"], requant.run(quantized(), MANY)["probabilities"])
