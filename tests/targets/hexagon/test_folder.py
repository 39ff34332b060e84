"""Writing a folder, reading it back, and refusing one that is damaged."""

import json
import shutil

import numpy as np
import pytest

import requant
from requant.support.errors import ModelError
from requant.targets.hexagon import Simulator
from requant.targets.hexagon.folder import folder_files, read_folder


def run_once(folder):
    simulator = Simulator.open(folder)
    types = simulator.inputs
    return simulator.run(
        {port: np.ones((1, *type.shape), np.uint8) for port, type in types.items()}
    )


def test_what_is_read_is_written_again_byte_for_byte(written):
    for name, data in folder_files(read_folder(written)).items():
        assert data == (written / name).read_bytes()


def test_the_executor_takes_real_values_and_gives_the_models_shapes(written):
    types = Simulator.open(written).inputs
    rng = np.random.default_rng(0)
    samples = {port: rng.uniform(-1, 1, (5, *type.shape[1:])) for port, type in types.items()}
    outputs = requant.Executor(written).run(samples)
    assert (outputs["scores"].dtype, outputs["scores"].shape) == (np.uint8, (5, 4))
    assert outputs["best"].ravel().tolist() == outputs["scores"].argmax(1).tolist()


def node_of(document, op):
    return next(node for node in document["nodes"] if node["op"] == op)


def supernode(document):
    return node_of(document, "Supernode_8x8p32to8")


DAMAGE = {
    "version 2": lambda d: d.update(version=2),
    "'nodes' is missing": lambda d: d.pop("nodes"),
    "no earlier node": lambda d: d["nodes"].reverse(),
    "reserved or taken": lambda d: d["nodes"].insert(0, d["nodes"][0]),
    "one OUTPUT node": lambda d: d["nodes"].pop(),
    "'lost' is missing": lambda d: node_of(d, "Const").update(blob="lost"),
    "where an integer must": lambda d: supernode(d).update(id="7"),
    "'FULL' is missing or unknown": lambda d: supernode(d).update(padding="FULL"),
    "no kernel": lambda d: supernode(d).update(op="L2Normalize_8"),
    "too few inputs": lambda d: supernode(d).update(inputs=supernode(d)["inputs"][:5]),
    "too many inputs": lambda d: supernode(d)["inputs"].append([1, 0]),
    "must be uint8": lambda d: supernode(d)["inputs"].reverse(),
    "and declares": lambda d: supernode(d).update(padding="SAME"),
    "over the limit": lambda d: supernode(d)["outputs"][0].update(shape=[10**5] * 4),
    "do not fit its INPUT": lambda d: d["inputs"].pop(),
    "must be positive": lambda d: d["inputs"][0].update(scale=0),
}


@pytest.mark.parametrize("complaint", DAMAGE)
def test_a_damaged_graph_is_refused(written, tmp_path, complaint):
    document = json.loads((written / "graph.json").read_text())
    DAMAGE[complaint](document)
    (tmp_path / "graph.json").write_text(json.dumps(document))
    shutil.copy(written / "blobs.npz", tmp_path)
    with pytest.raises(ModelError, match=f"(?s)graph.json.*{complaint}"):
        run_once(tmp_path)


@pytest.mark.parametrize("name", ["graph.json", "blobs.npz"])
@pytest.mark.parametrize("keep", [0, 0.5])
def test_a_cut_file_is_refused(written, tmp_path, name, keep):
    shutil.copytree(written, tmp_path, dirs_exist_ok=True)
    data = (written / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(keep * len(data))])
    with pytest.raises(ModelError, match=name):
        run_once(tmp_path)


def test_a_pickle_is_never_loaded(written, tmp_path):
    shutil.copy(written / "graph.json", tmp_path)
    np.savez(tmp_path / "blobs.npz", c2=np.array([{}], object))
    with pytest.raises(ModelError, match=r"blobs\.npz: Object arrays cannot be loaded"):
        run_once(tmp_path)
