"""Whole models for qnn: their types, their layout, and `verify`."""

from collections import Counter

import pytest

import requant
from requant import ops
from requant.ir import Builder, DType, Model, Quantization, TensorType
from requant.support.errors import UnsupportedError
from requant.targets.qnn import verify
from tests.helpers import needs
from tests.helpers.quantizing import Net, noise

needs.need_package("onnx")
needs.need_package("onnxruntime")


def segmenter():
    b = Net()
    x = b.add(ops.RELU6, b.conv(b.real("x", 1, 9, 8, 3), b.normal(4, 3, 3, 3), b.normal(4)))
    gate = b.add(ops.Logistic(), b.add(ops.Mean((1, 2), keep_dims=True), x))
    joined = b.add(ops.Concat(3), x, b.add(ops.Mul(), x, gate))
    mask = b.add(ops.Softmax(), b.conv(joined, b.normal(2, 1, 1, 8, gain=0.2), b.normal(2)))
    scores = b.dense(b.add(ops.Reshape((1, -1)), joined), 5)
    return Model((b.finish({"mask": mask, "scores": scores}),))


def written(path, **options):
    import onnx

    model = segmenter()
    requant.quantize(model, noise(model.graph(), 4), path, effort="minmax", **options)
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path).graph


def ports(values):
    from onnx import TensorProto

    tensors = {value.name: value.type.tensor_type for value in values}
    return {
        name: (TensorProto.DataType.Name(t.elem_type), [axis.dim_value for axis in t.shape.dim])
        for name, t in tensors.items()
    }


def statuses(path):
    return [check.status for check in requant.verify(path, count=1).checks]


@pytest.mark.parametrize(("activations", "stored"), [("int8", "UINT8"), ("int16", "UINT16")])
def test_pictures_are_nchw_and_unsigned_and_never_move(tmp_path, activations, stored):
    needs.need_package("onnxruntime_qnn")
    graph = written(tmp_path / "m.onnx", activations=activations)
    assert ports(graph.input) == {"x": (stored, [1, 3, 9, 8])}
    assert ports(graph.output) == {"mask": (stored, [1, 2, 7, 6]), "scores": (stored, [1, 5])}
    assert not Counter(node.op_type for node in graph.node)["Transpose"]
    model = segmenter()
    outputs = requant.compare(model, tmp_path / "m.onnx", noise(model.graph(), 4)).outputs
    assert min(output.sqnr_db for output in outputs) > 25
    assert statuses(tmp_path / "m.onnx") == ["passed", "passed"]


def test_the_layout_and_port_types_can_be_chosen(tmp_path):
    needs.need_package("onnxruntime_qnn")
    options = {"keep_layout": True, "input_type": "int8", "output_type": "float32"}
    graph = written(tmp_path / "m.onnx", weights="int4", **options)
    assert ports(graph.input) == {"x": ("INT8", [1, 9, 8, 3])}
    assert ports(graph.output)["mask"] == ("FLOAT", [1, 7, 6, 2])
    assert statuses(tmp_path / "m.onnx") == ["passed", "passed"]


def test_verify_fails_a_runtime_that_computes_something_else(tmp_path, monkeypatch):
    written(tmp_path / "m.onnx")

    def mirrored(evaluate, model, samples):
        return [[array[..., ::-1] for array in row] for row in evaluate(model, samples)]

    monkeypatch.setattr("requant.runtime.external.call_in_child", mirrored)
    monkeypatch.setattr(verify, "is_installed", lambda package: package == "onnxruntime")
    assert statuses(tmp_path / "m.onnx") == ["failed", "skipped"]


def test_outputs_may_repeat_each_other_an_input_or_a_constant(tmp_path):
    needs.need_package("onnxruntime_qnn")
    b, grid = Builder(), Quantization.per_tensor(0.1, 3)
    x = b.input("x", TensorType(DType.INT8, (1, 4), grid))
    y, fixed = b.add(ops.Add(), x, x), b.constant([1, 2], DType.INT8, grid)
    graph = b.finish({"y": y, "again": y, "x": x, "fixed": fixed})
    requant.convert(Model((graph,)), tmp_path / "m.onnx")
    assert statuses(tmp_path / "m.onnx") == ["passed", "passed"]


def test_a_float_model_cannot_be_converted():
    with pytest.raises(UnsupportedError, match=r"(?s)no float32.*Quantize the float model"):
        requant.convert(segmenter(), target="qnn")


@pytest.mark.parametrize("activations", ["int8", "int16"])
@pytest.mark.parametrize("name", ["resnet8_cifar10", "kws_dscnn", "mobilenet_v1_025_224"])
def test_a_real_model_runs_wholly_on_the_htp(tmp_path, name, activations):
    needs.need_package("onnxruntime_qnn")
    model = requant.load(needs.corpus(f"models/{name}.tflite"))
    options = {"activations": activations, "effort": "minmax"}
    requant.quantize(model, noise(model.graph(), 2), tmp_path / "m.onnx", **options)
    assert statuses(tmp_path / "m.onnx") == ["passed", "passed"]


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_integer_inputs_are_compared_cast_and_gathered(tmp_path, activations):
    needs.need_package("onnxruntime_qnn")
    b = Net()
    tokens = b.input("tokens", TensorType(DType.INT32, (1, 6, 1)))
    is_three = b.add(ops.Compare(ops.Relation.EQUAL), tokens, b.constant([3], DType.INT32))
    flags, numbers = (b.add(ops.Cast(DType.FLOAT32), x) for x in (is_three, tokens))
    rows = b.add(ops.Reshape((1, 6, 4)), b.add(ops.Gather(0), b.normal(8, 4), tokens))
    graph = b.finish([b.add(ops.Add(), b.add(ops.Mul(), rows, flags), numbers)])
    samples = b.rng.integers(0, 8, (4, 6, 1), "int32")
    requant.quantize(Model((graph,)), samples, tmp_path / "m.onnx", activations=activations)
    checks = requant.verify(tmp_path / "m.onnx", samples).checks
    assert [check.status for check in checks] == ["passed", "passed"], checks
