"""Helpers for the tests of the Hexagon NN target."""

import json

import numpy as np

from requant.lowering import LITERT_REFERENCE
from requant.runtime.graph import GraphRuntime
from requant.targets.hexagon import Simulator
from requant.targets.hexagon.graph import Ref
from requant.targets.hexagon.ranges import unsigned


def largest_gap(one, other):
    return int(np.abs(one.astype(np.int64) - other).max())


def distance_from_litert(graph, lowered, batch):
    """In codes, between the simulated Hexagon graph and the executor on its source."""
    expected = GraphRuntime(graph, LITERT_REFERENCE, engine="numpy").run(batch)
    found = Simulator(lowered).run({port: unsigned(codes) for port, codes in batch.items()})
    return max(largest_gap(found[port], unsigned(expected[port])) for port in expected)


def op_names(lowered):
    return [node.op for node in lowered.operations[1:-1]]


def constant_inputs(lowered, node):
    """A node's inputs, with None for those that are computed."""
    constants = {Ref(each.id): each.data for each in lowered.constants}
    return [constants.get(ref) for ref in node.inputs]


def declared(array):
    return {"shape": array.shape, "dtype": array.dtype.name}


def write_bare_folder(folder, nodes, blobs):
    """A folder as another tool might write it: nodes, and nothing beside them."""
    (folder / "graph.json").write_text(json.dumps({"nodes": nodes}))
    np.savez(folder / "blobs.npz", **blobs)
