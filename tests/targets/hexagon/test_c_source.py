"""model.c, linked to a recorder of the API, builds exactly the graph in graph.json."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from requant.targets.hexagon.graph import OP_IDS
from tests.helpers import needs

PADDINGS = ["NA", "SAME", "VALID", "MIRROR_REFLECT", "MIRROR_SYMMETRIC"]
STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]


@pytest.fixture(scope="module")
def program(written, tmp_path_factory):
    needs.need_programs("cc")
    path = tmp_path_factory.mktemp("recorder") / "program"
    sources = [written / "model.c", Path(__file__).with_name("recorder.c")]
    subprocess.run(["cc", *STRICT, "-I", written, *sources, "-o", path], check=True)
    return path


def record(program, *arguments):
    run = subprocess.run([program, *arguments], capture_output=True, encoding="utf-8")
    return run, [json.loads(line) for line in run.stdout.splitlines()]


def expected_call(node, blobs):
    call = {"graph": 42, "id": node["id"]}
    if node["op"] == "Const":
        blob = blobs[node["blob"]]
        return call | {"call": "const", "shape": list(blob.shape), "data": blob.tobytes().hex()}
    outputs = [
        [4, *each["shape"], 0, 0, 0, 0, np.dtype(each["dtype"]).itemsize, 0, 0]
        for each in node["outputs"]
    ]
    return call | {
        "call": "node",
        "op": OP_IDS[node["op"]],
        "padding": PADDINGS.index(node["padding"]),
        "inputs": np.ravel(node["inputs"]).tolist(),
        "outputs": np.ravel(outputs).tolist(),
    }


def test_it_builds_runs_and_tears_down_the_graph(written, program):
    document = json.loads((written / "graph.json").read_text())
    blobs = np.load(written / "blobs.npz")
    run, calls = record(program)
    tensors = [[1, 6, 5, 3, 90, 10], [1, 1, 1, 4, 4, 11], [1, 1, 1, 4, 4, 20], [1, 1, 1, 1, 4, 21]]
    assert run.returncode == 0
    assert calls == [
        {"call": "config", "graph": 0},
        {"call": "init", "graph": 42},
        *(expected_call(node, blobs) for node in document["nodes"]),
        {"call": "prepare", "graph": 42},
        *({"call": "tensor", "words": words} for words in tensors),
        {"call": "execute", "graph": 42},
        {"call": "teardown", "graph": 42},
    ]
    assert run.stderr == document["inputs"][0]["name"]


def test_a_graph_that_fails_to_prepare_is_torn_down(program):
    run, calls = record(program, "prepare")
    assert run.returncode == 3
    assert [each["call"] for each in calls[-2:]] == ["prepare", "teardown"]
