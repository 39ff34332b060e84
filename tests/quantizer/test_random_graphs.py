"""Whatever comes out of the quantizer, both engines compute what the real runtime does.

REQUANT_RANDOM_GRAPHS sets how many graphs are tried.
"""

import os
import random

import pytest
from numpy.testing import assert_array_equal

from requant import ops
from requant.formats.tflite import read_tflite
from requant.options import ReadOptions
from requant.runtime.graph import GraphRuntime
from requant.runtime.litert import LiteRTRuntime
from requant.targets.base import WriteOptions
from requant.targets.tflite import LITERT, MICRO
from requant.targets.tflite.runtimes import LITERT_LIBRARY, MICRO_LIBRARY
from tests.helpers.needs import need_package
from tests.helpers.quantizing import BOTH_WIDTHS, quantize
from tests.helpers.random_graphs import random_graph

FLAGS = ("per_tensor", "symmetric", "power_of_two")

IN_FLOAT = {
    "litert": {"Compare"},
    "tflite-micro": {"Compare", "Div", "Exp", "Gather", "Log", "Sqrt"},
}
"""The operators that may stay in float. A comparison does if its scale would reach 1."""


@pytest.mark.parametrize("seed", range(int(os.environ.get("REQUANT_RANDOM_GRAPHS", "30"))))
def test_a_random_graph_runs_alike_everywhere(seed):
    chance = random.Random(seed)
    target, judge = chance.choice([(LITERT, LITERT_LIBRARY), (MICRO, MICRO_LIBRARY)])
    need_package(judge.package)
    options = {"activations": chance.choice(BOTH_WIDTHS)}
    options |= {flag: chance.random() < 0.2 for flag in FLAGS}
    source, batch = random_graph(seed)

    outcome = quantize(source, batch, target.description, **options)
    layers = (node for node in outcome.graph.nodes if not isinstance(node.op, ops.Conversion))
    assert {node.op.name for node in layers if node.input.dtype.is_float} <= IN_FLOAT[target.name]
    flatbuffer = target.write(outcome.quantized.model, WriteOptions())
    graph = read_tflite(flatbuffer, "random.tflite", ReadOptions()).graph()
    (x,) = graph.inputs.values()
    codes = {"x": x.quantization.quantize(batch["x"], x.dtype)}

    plain = GraphRuntime(graph, judge.arithmetic, engine="numpy").run(codes)
    fast = GraphRuntime(graph, judge.arithmetic, engine="native").run(codes)
    real = judge.load(flatbuffer, graph).run(codes)
    for port in graph.outputs:
        assert_array_equal(fast[port], plain[port])
        if outcome.is_wholly_integer:  # each runtime has a float arithmetic of its own
            assert_array_equal(plain[port], real[port])
    if target is LITERT:
        assert LiteRTRuntime(graph).run(codes).keys() == real.keys()  # its delegate takes it too
