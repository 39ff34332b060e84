"""Models with QuantizeLinear and DequantizeLinear keep their scales and their codes."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

import requant
from requant import ops
from requant.ir import DType, Quantization
from requant.support.errors import UnsupportedError
from tests.helpers.needs import need_package
from tests.helpers.onnx_models import (
    check_meaning,
    kinds,
    make_model,
    read_graph,
    run_onnxruntime,
    save_model,
)

PICTURES = np.random.default_rng(0).normal(size=(8, 3, 8, 8)).astype(np.float32)


@pytest.fixture(params=["QInt8", "QUInt8"])
def statically_quantized(request, tmp_path):
    body = """a = Conv<pads=[1,1,1,1]>(x, w1, b1)  r = Relu(a)
        d = Conv<group=4, pads=[1,1,1,1]>(r, w2)  s = Add(d, r)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(s)  f = Flatten(p)
        g = Gemm<transB=1>(f, w3, b3)  y = MatMul(g, w4)"""
    shapes = {"w1": (4, 3, 3, 3), "b1": (4,), "w2": (4, 1, 3, 3), "w3": (6, 64), "b3": (6,)}
    source = save_model(tmp_path, "float[1,3,8,8] x", body, **shapes, w4=(6, 5))

    class Reader:
        remaining = ({"x": picture[None]} for picture in PICTURES)

        def get_next(self):
            return next(self.remaining, None)

    path, codes = tmp_path / "qdq.onnx", quantization.QuantType[request.param]
    quantization.quantize_static(source, path, Reader(), per_channel=True, activation_type=codes)
    return path


def stated_scales(path):
    graph = onnx.load(path).graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    pairs = [node.input for node in graph.node if node.op_type == "DequantizeLinear"]
    return {
        tuple(stored[scale].ravel().tolist())
        for _, scale, zero_point in pairs
        if stored[zero_point].dtype != np.int32
    }


@pytest.mark.parametrize("target", ["litert", "tosa"])
def test_a_statically_quantized_model_becomes_integer_with_its_scales(statically_quantized, target):
    if target == "tosa":
        need_package("tosa_tools")
    output = statically_quantized.with_suffix(".tosa" if target == "tosa" else ".tflite")
    graph = requant.quantize(statically_quantized, None, output).model.graph()
    assert not any(value.dtype.is_float for value in graph.values())
    assert "Transpose" not in kinds(graph)
    narrow = [value for value in graph.values() if value.dtype is DType.INT8]
    assert {value.quantization.scales for value in narrow} == stated_scales(statically_quantized)

    found = requant.run(output, PICTURES, dequantize=True)["y"].reshape(8, 5)
    expected = [run_onnxruntime(statically_quantized, {"x": x[None]})[0][0] for x in PICTURES]
    assert np.abs(found - expected).max() <= 2.01 * graph.outputs["y"].scale


@pytest.mark.parametrize(
    ("codes", "zero_point", "expected"),
    [
        (TensorProto.UINT8, 3, (-125, -128, 127)),
        (TensorProto.INT16, -7, (-7, -32768, 32767)),
        (TensorProto.UINT16, 40000, (7232, -32768, 32767)),
        (TensorProto.INT4, 1, (1, -8, 7)),
        (TensorProto.UINT4, 5, (-3, -8, 7)),
    ],
)
def test_codes_of_each_width_become_a_signed_grid(tmp_path, codes, zero_point, expected):
    body = "q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)"
    model = make_model("float[2,9] x", body, opset=21, s=0.25)
    model.graph.initializer.append(helper.make_tensor("z", codes, [], [zero_point]))
    onnx.save(model, tmp_path / "model.onnx")
    (node,) = check_meaning(tmp_path / "model.onnx").nodes
    assert (node.op.grid.zero_point, node.op.lowest, node.op.highest) == expected


def test_a_clip_of_the_codes_narrows_the_grid(tmp_path):
    body = "q = QuantizeLinear(x, s, z)  c = Clip(q, z, top)  y = DequantizeLinear(c, s, z)"
    path = save_model(tmp_path, "float[2,9] x", body, s=0.25, z=np.uint8(0), top=np.uint8(7))
    (node,) = check_meaning(path).nodes
    assert (node.op.lowest, node.op.highest) == (-128, -121)


def test_codes_may_be_moved_between_the_pair(tmp_path):
    body = """q = QuantizeLinear(x, s, z)  p = MaxPool<kernel_shape=[2,2]>(q)  f = Flatten(p)
        y = DequantizeLinear(f, s, z)"""
    graph = check_meaning(save_model(tmp_path, "float[1,2,4,4] x", body, s=0.25, z=np.int8(2)))
    assert all(value.dtype.is_float for value in graph.values())


def test_arithmetic_on_codes_is_declined(tmp_path):
    body = "q = QuantizeLinear(x, s)  a = Add(q, q)  y = DequantizeLinear(a, s)"
    with pytest.raises(UnsupportedError, match=r"a \(Add\): it works on quantized codes"):
        read_graph(save_model(tmp_path, "float[3] x", body, s=0.25))


def test_integer_ports_take_the_scales_beside_them(tmp_path):
    body = "d = DequantizeLinear(x, s, z)  c = Conv(d, w)  y = QuantizeLinear(c, t, z)"
    constants = {"s": 0.5, "t": 0.25, "z": np.uint8(100), "w": (2, 3, 1, 1)}
    graph = read_graph(save_model(tmp_path, "uint8[1,3,4,5] x", body, "uint8 y", **constants))
    assert graph.inputs["x"].quantization == Quantization.per_tensor(0.5, 100)
    assert graph.outputs["y"].quantization == Quantization.per_tensor(0.25, 100)
    assert (graph.outputs["y"].dtype, graph.outputs["y"].shape) == (DType.UINT8, (1, 4, 5, 2))


def test_float_weights_are_rounded_to_even_as_onnx_does(tmp_path):
    body = "q = QuantizeLinear(w, s, z)  d = DequantizeLinear(q, s, z)  y = MatMul(x, d)"
    weights = np.float32([[0.5, 1.5, 2.5, -0.5]])
    graph = check_meaning(
        save_model(tmp_path, "float[1,1] x", body, w=weights, s=1.0, z=np.int8(0))
    )
    snap = graph.nodes[0]
    assert isinstance(snap.op, ops.FakeQuant)
    assert_array_equal(snap.op.codes(snap.input.array).ravel(), [0, 2, 2, 0])
