"""WHILE and IF as other tools spell them, each against LiteRT on the file as it came."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import requant
from requant import ops
from requant.formats.tflite import read_tflite, write_tflite
from requant.targets.tflite import LITERT, MICRO
from tests.helpers.tflite_files import RawFile, noise, run, tfl

STEPS, WIDTH = 5, 3
SEQUENCE, ROW = [STEPS, 1, WIDTH], [1, WIDTH]
X = noise(*SEQUENCE)


def _written_by_slices(f, rows, row, step, following):
    def with_two(first, others):
        first = f.apply("RESHAPE", [first, f.constant([1])], [1], dtype="int32")
        parts = first, f.constant([others] * 2)
        return f.apply("CONCATENATION", parts, [3], tfl.ConcatenationOptionsT(), dtype="int32")

    unknown = {"shape": [1, 1, 1], "shapeSignature": [-1, -1, -1]}
    head = f.apply("SLICE", [rows, f.constant([0] * 3), with_two(step, -1)], **unknown)
    tail = f.apply("SLICE", [rows, with_two(following, 0), f.constant([-1] * 3)], **unknown)
    return f.apply("CONCATENATION", [head, row, tail], SEQUENCE, tfl.ConcatenationOptionsT())


def _ports(f):
    return f.input([], "int32", "step"), f.input(ROW), f.input(SEQUENCE), f.input(SEQUENCE)


def keras_loop(*, backwards=False, steps=STEPS, is_counted=True):
    """h = tanh(x[t] + W h), with each h laid over its own row of a list."""
    f, add = RawFile(), tfl.AddOptionsT()
    main, condition = f.graph, f.begin()
    step, *_ = _ports(f)
    f.graph.outputs = [f.apply("LESS", [step, f.constant(steps)], dtype="bool")]
    body = f.begin()
    step, hidden, rows, x = _ports(f)
    following = f.apply("ADD", [step, f.constant(1)], [], add, dtype="int32")
    index = step
    if backwards:
        index = f.apply("SUB", [f.constant(STEPS - 1), step], [], tfl.SubOptionsT(), dtype="int32")
    now = f.apply("GATHER", [x, index], ROW, tfl.GatherOptionsT())
    weights = f.constant(noise(WIDTH, WIDTH), "float32")
    recalled = f.apply("FULLY_CONNECTED", [hidden, weights, -1], ROW, tfl.FullyConnectedOptionsT())
    hidden = f.apply("TANH", [f.apply("ADD", [now, recalled], ROW, add)], ROW)
    row = f.apply("RESHAPE", [hidden, f.constant([1, *ROW])], [1, *ROW])
    f.graph.outputs = [following, hidden, _written_by_slices(f, rows, row, step, following), x]
    f.graph = main
    zeros = (f.constant(np.zeros(shape), "float32") for shape in (ROW, SEQUENCE))
    operands = [
        f.constant(0) if is_counted else f.input([], "int32", "t"),
        *zeros,
        f.input(SEQUENCE),
    ]
    results = [f.tensor([], "int32"), *map(f.tensor, (ROW, SEQUENCE, SEQUENCE))]
    f.operator("WHILE", operands, results, tfl.WhileOptionsT(condition, body))
    return f.finish(*results[1:3])


def scans(graph):
    return [node.op for node in graph.nodes if isinstance(node.op, ops.Scan)]


@pytest.mark.parametrize(
    ("spelling", "loops"), [({}, 1), ({"backwards": True}, 1), ({"steps": 3}, 0)], ids=str
)
def test_a_counted_loop_is_a_scan_or_is_unrolled(spelling, loops):
    data = keras_loop(**spelling)
    model = read_tflite(data)
    assert len(scans(model.graph())) == loops
    assert not any(isinstance(node.op, ops.Opaque) for node in ops.nested_nodes(model.graph()))
    meant = ops.evaluate(model.graph(), {"x": X}).values()
    for found in (meant, run(write_tflite(model), X)):
        for ours, theirs in zip(found, run(data, X), strict=True):
            assert_allclose(ours, theirs, atol=1e-6)


def test_a_loop_that_was_written_reads_back_with_its_sequences():
    (loop,) = scans(read_tflite(write_tflite(read_tflite(keras_loop()))).graph())
    assert (loop.steps, loop.carries, len(loop.body.inputs), len(loop.body.outputs)) == (5, 1, 2, 2)


@pytest.mark.parametrize(("is_counted", "times"), [(True, STEPS), (False, 1)])
def test_the_layers_of_a_loop_are_counted(is_counted, times):
    (graph,) = requant.inspect(read_tflite(keras_loop(is_counted=is_counted))).graphs
    assert (graph.macs, graph.operators["Tanh"]) == (times * WIDTH * WIDTH, 1)


def test_a_loop_that_is_passed_through_is_held_to_the_limits():
    graph = read_tflite(keras_loop(is_counted=False)).graph()
    assert not LITERT.refusals(graph)
    assert [each.operator for each in MICRO.refusals(graph)] == ["SLICE", "SLICE"]


@pytest.mark.parametrize(("limit", "kind"), [(2, "Tanh"), (9, "Logistic")])
def test_a_condition_on_a_shape_is_settled(limit, kind):
    f = RawFile()
    main, branches = f.graph, []
    for name in ("TANH", "LOGISTIC"):
        branches.append(f.begin())
        f.graph.outputs = [f.apply(name, [f.input(SEQUENCE)], SEQUENCE)]
    f.graph = main
    x = f.input(SEQUENCE)
    rank = f.apply("RANK", [x], dtype="int32")
    holds = f.apply("GREATER", [rank, f.constant(limit)], dtype="bool")
    graph = read_tflite(
        f.finish(f.apply("IF", [holds, x], SEQUENCE, tfl.IfOptionsT(*branches)))
    ).graph()
    assert [node.op.name for node in graph.nodes] == [kind]
