"""Indices and bytes get the types that they need, and no scale of requant's choosing."""

import numpy as np
import pytest

import requant
from requant import ops
from requant.ir import DType, Model, TensorType
from requant.passes.plain_values import narrow_indices
from tests.helpers.needs import need_package
from tests.helpers.quantizing import Net, sqnr_db

ON_EACH = pytest.mark.parametrize("target", ["tflite-micro", "ethos-u", "tosa"])
IDS = np.random.default_rng(0).integers(0, 1000, (16, 1, 6))


def quantized(graph, x, target, **options):
    """Its input's type, once the result has proved near to `graph`'s."""
    result = requant.quantize(Model((graph,)), x, target=target, effort="minmax", **options)
    y = result.model.graph().outputs["y"]
    found = y.quantization.dequantize(requant.run(result, x)["y"])
    expected = np.stack([ops.evaluate(graph, {"x": each})["y"] for each in x])
    assert sqnr_db(expected, found.reshape(expected.shape)) > 30
    return result.model.graph().inputs["x"].type


def embedding(dtype):
    """With Keras's mask for the word 0."""
    b = Net()
    x = b.input("x", TensorType(dtype, (1, 6)))
    rows = b.add(ops.Gather(0), b.normal(1000, 4), b.add(ops.Cast(DType.INT64), x))
    column = b.add(ops.Reshape((1, 6, 1)), x)
    is_word = b.add(ops.Compare(ops.Relation.NOT_EQUAL), column, b.constant(0, dtype))
    return b.finish([b.add(ops.Select(), rows, b.constant(0.0), is_word, name="y")])


@ON_EACH
@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.INT64], ids=str)
def test_the_numbers_of_words_come_as_int32(target, dtype):
    type = quantized(embedding(dtype), IDS.astype(dtype.numpy), target)
    assert type == TensorType(DType.INT32, (1, 6))


def test_a_float_port_that_was_asked_for_stays():
    type = quantized(embedding(DType.FLOAT32), np.float32(IDS), "litert", input_type="float32")
    assert type.dtype is DType.FLOAT32


@ON_EACH
@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_bytes_that_are_cast_are_codes(target, activations):
    b = Net()
    x = b.add(ops.Reshape((1, 6)), b.input("x", TensorType(DType.UINT8, (1, 2, 3))))
    graph = b.finish([b.dense(b.add(ops.Cast(DType.FLOAT32), x), 3, "y")])
    type = quantized(graph, np.uint8(IDS).reshape(16, 1, 2, 3), target, activations=activations)
    assert (type.dtype, type.quantization.scale, type.quantization.zero_point) == (
        DType.UINT8,
        1,
        0,
    )


@ON_EACH
def test_convert_narrows_an_arg_max_that_is_compared(tmp_path, target):
    need_package("tosa_tools" if target == "tosa" else "tflite_micro")
    b = Net()
    best = b.add(ops.ArgMax(1, DType.INT64), b.real("x", 1, 200), name="best")
    is_first = b.add(ops.Compare(ops.Relation.EQUAL), best, b.constant(np.int64([0])))
    samples = np.float32(b.rng.standard_normal((4, 200)))
    for_litert = requant.quantize(Model((b.finish([best, is_first]),)), samples, effort="minmax")
    path = tmp_path / ("y.tosa" if target == "tosa" else "y.tflite")
    result = requant.convert(for_litert, path, target=target)
    assert [port.dtype for port in result.summary.graphs[0].outputs] == ["int32", "bool"]
    assert requant.verify(path).passed


@pytest.mark.parametrize(("op", "constant"), [(ops.Mul(), 3), (ops.Minimum(), 2**40)], ids=str)
def test_what_may_need_64_bits_keeps_them(op, constant):
    b = Net()
    y = b.add(op, b.input("x", TensorType(DType.INT64, (2,))), b.constant(constant, DType.INT64))
    graph = b.finish([y])
    assert narrow_indices(graph) is graph
