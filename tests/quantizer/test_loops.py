"""Recurrent layers come out wholly integer, and the real runtimes compute what they mean."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant import ops
from requant.formats.tflite import read_tflite, write_tflite
from requant.ir import DType, Model, Quantization, TensorType
from requant.options import Effort
from requant.passes.loops import unroll_loops
from requant.runtime.graph import GraphRuntime
from requant.targets.base import WriteOptions
from requant.targets.tflite import LITERT, MICRO
from tests.helpers.judging import JUDGES, MICRO_LIBRARY, assert_agrees, each_judge, observe
from tests.helpers.quantizing import Net, noise, quantize
from tests.helpers.tflite_files import operators, run

UNITS = 6


def recurrent(op, steps=7, batch=1, gain=0.5):
    b = Net()
    x, rows = b.real("x", batch, steps, 4), op.gates * UNITS
    states = [b.constant(np.zeros((batch, UNITS))) for _ in range(op.states)]
    shapes = (rows, 4), (rows, UNITS), *[(rows,)] * op.biases
    parameters = (b.normal(*shape, gain=gain) for shape in shapes)
    return b.finish({"y": b.add_many(op, x, *states, *parameters)[0]})


def codes(graph, batch):
    return {port: x.quantization.quantize(batch[port], x.dtype) for port, x in graph.inputs.items()}


def written(outcome, target):
    return target.write(outcome.quantized.model, WriteOptions())


@pytest.mark.parametrize("target", [LITERT, MICRO], ids=lambda target: target.name)
@pytest.mark.parametrize(
    ("op", "steps", "rows"),
    [(ops.Lstm(), 7, 1), (ops.Gru(reverse=True), 7, 2), (ops.Gru(reset_after=False), 1, 1)],
    ids=str,
)
def test_a_layer_is_integer_and_starts_afresh_at_each_call(target, op, steps, rows):
    graph = recurrent(op, steps, rows)
    batch = noise(graph)
    outcome = quantize(graph, batch, target.description)
    data = written(outcome, target)
    assert ("WHILE" in dict(operators(data))) == (steps > 1)
    inner = ops.nested_graphs(read_tflite(data).graph())
    assert not any(value.dtype.is_float for each in inner for value in each.values())
    assert outcome.sqnr(graph, batch) > 30


def test_the_file_does_not_grow_with_the_sequence():
    short, long = (recurrent(ops.Lstm(), steps) for steps in (10, 500))
    sizes = [len(written(quantize(each, noise(each, 4)), MICRO)) for each in (short, long)]
    assert sizes[1] < sizes[0] + 100


def test_the_executor_and_the_unrolled_steps_equal_the_loop():
    graph = recurrent(ops.Lstm(), steps=3)
    batch = noise(graph, 8)
    integer = quantize(graph, batch, MICRO.description, effort=Effort.DEFAULT).graph
    batch = codes(integer, batch)
    expected = observe(integer, batch, MICRO_LIBRARY)["y"]
    assert_array_equal(observe(unroll_loops(integer), batch, MICRO_LIBRARY)["y"], expected)
    assert_array_equal(GraphRuntime(integer, MICRO_LIBRARY.arithmetic).run(batch)["y"], expected)


def test_a_sequence_of_truth_values_can_be_scanned():
    inner, b = Net(), Net()
    total, mask = inner.real("total", 2), inner.input("mask", TensorType(DType.BOOL, (2,)))
    grown = inner.add(ops.Select(), inner.add(ops.Add(), total, total), total, mask)
    loop = ops.Scan(ops.finish_body(inner, [grown]), steps=3, carries=1)
    masks = b.constant([[True, False], [True, True], [True, False]])
    graph = b.finish(loop.apply(b, b.real("x", 2), masks))
    (y,) = run(write_tflite(Model((graph,))), np.float32([1, 1]))
    assert y.tolist() == [8, 2]


@pytest.mark.parametrize(("clip", "gain"), [(ops.Clamp(-0.7, 0.7), 0.5), (ops.UNCLAMPED, 4)])
@pytest.mark.parametrize(
    ("judge", "width"), [*((each, DType.INT8) for each in JUDGES), (MICRO_LIBRARY, DType.INT16)]
)
def test_the_fused_lstm_equals_each_runtime(judge, width, clip, gain):
    graph = recurrent(ops.Lstm(clip, in_place=True), steps=12, batch=2, gain=gain)
    batch = noise(graph, 8)
    outcome = quantize(graph, batch, MICRO.description, activations=width)
    data = written(outcome, MICRO)
    # Its states start afresh at each call, so they are copied into its variable tensors.
    assert list(dict(operators(data))) == ["SLICE", "UNIDIRECTIONAL_SEQUENCE_LSTM"]
    assert_agrees(read_tflite(data).graph(), codes(outcome.graph, batch), judge)
    assert gain > 1 or outcome.sqnr(graph, batch) > 30


@each_judge
def test_svdf_equals_each_runtime(judge):
    b, rng = Net(), np.random.default_rng(0)

    def constant(shape, dtype, scale, reach):
        return b.constant(
            rng.integers(-reach, reach + 1, shape), dtype, Quantization.per_tensor(scale)
        )

    x = b.input("x", TensorType(DType.INT8, (2, 9), Quantization.per_tensor(0.05, -7)))
    memory = constant((2, 24), DType.INT16, 0.002, 0)
    weights = constant((6, 9), DType.INT8, 0.01, 127), constant((6, 4), DType.INT16, 0.003, 500)
    operands = x, memory, *weights, constant(3, DType.INT32, 6e-6, 10**5)
    like = [TensorType(DType.INT8, (), Quantization.per_tensor(0.1, -128)), memory.type]
    y, _ = b.add_many(ops.Svdf(2, ops.RELU, in_place=True), *operands, like=like)
    graph = read_tflite(write_tflite(Model((b.finish({"y": y}),)))).graph()
    assert_agrees(graph, {"x": rng.integers(-128, 128, (6, 2, 9), np.int8)}, judge)
