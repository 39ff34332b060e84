"""External data, functions, and files that are damaged or ask for too much."""

import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from requant.formats.loading import stored_bytes
from requant.support.errors import ModelError
from tests.helpers.needs import make_link
from tests.helpers.onnx_models import check_meaning, kinds, make_model, read_graph, save_model


def with_external_data(folder, **fields):
    model = make_model("float[1,4] x", "y = MatMul(x, w)", w=(4, 3))
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    for entry in model.graph.initializer[0].external_data:
        entry.value = fields.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def test_a_models_size_includes_its_external_data(tmp_path):
    path = with_external_data(tmp_path)
    assert stored_bytes(path) == path.stat().st_size + (tmp_path / "weights").stat().st_size


def test_external_data_beside_the_model_are_read(tmp_path):
    assert kinds(check_meaning(with_external_data(tmp_path))) == ["FullyConnected"]


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_are_refused(tmp_path, way):
    outside = tmp_path / "outside"
    outside.write_bytes(bytes(48))
    location = {"relative": "../outside", "absolute": str(outside), "link": "link"}[way]
    path = with_external_data(tmp_path / "model", location=location)
    if way == "link":
        make_link(path.parent / "link", outside)
    with pytest.raises(ModelError, match="outside the model's folder"):
        read_graph(path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"location": "lost"}, "Put that file beside the model"),
        ({"location": "a\0b"}, "Put that file beside the model"),
        ({"offset": "4"}, "beyond the end"),
        ({"offset": "-4"}, "beyond the end"),
        ({"length": "8"}, "does not fit its shape"),
    ],
)
def test_damaged_external_data_are_explained(tmp_path, fields, message):
    with pytest.raises(ModelError, match=message):
        read_graph(with_external_data(tmp_path, **fields))


def with_functions(folder, *bodies):
    model = make_model("float[3] x", "y = other.F0(x)")
    for index, body in enumerate(bodies):
        header = '<domain: "other", opset_import: ["": 17, "other": 1]>'
        model.functions.append(
            onnx.parser.parse_function(f"{header} F{index} (a) => (b) {{{body}}}")
        )
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def test_a_models_own_functions_are_inlined(tmp_path):
    path = with_functions(tmp_path, "t = other.F1(a)  b = other.F1(t)", "b = Tanh(a)")
    assert kinds(check_meaning(path)) == ["Tanh", "Tanh"]


def test_a_function_takes_its_callers_attributes(tmp_path):
    leaky = "b = LeakyRelu<alpha: float = @slope>(a)"
    graph = read_graph(
        with_functions(tmp_path, "t = other.F1<slope=0.5>(a)  b = other.F1(t)", leaky)
    )
    assert [node.op.slope for node in graph.nodes] == [0.5, 0.01]


def test_functions_that_never_end_are_refused(tmp_path):
    with pytest.raises(ModelError, match="without end"):
        read_graph(with_functions(tmp_path, "b = other.F0(a)"))
    doubling = [f"t = other.F{i}(a)  b = other.F{i}(t)" for i in range(1, 40)]
    with pytest.raises(ModelError, match="limit of 100,000 operators"):
        read_graph(with_functions(tmp_path, *doubling))


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("c = ConstantOfShape(s)  y = Add(x, c)", {"s": [2**20, 2**20, 3]}),
        ("c = Range(a, b, c1)  y = Gather(x, c)", {"a": 0, "b": 2**40, "c1": 1}),
        ("c = Tile(w, r)  y = Add(x, c)", {"w": (1, 3), "r": [2**40, 1]}),
        ('y = Pad<mode="wrap">(x, p)', {"p": [0, 0, 0, 2**40]}),
        ("y = Resize(x, , s)", {"s": np.float32([1, 1e12])}),
    ],
)
def test_huge_tensors_are_refused_before_they_are_made(tmp_path, body, constants):
    with pytest.raises(ModelError, match="over the limit"):
        read_graph(save_model(tmp_path, "float[1,3] x", body, **constants))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Relu(y)  y = Relu(a)", "nothing computes"),
        ("y = Relu(lost)", "nothing computes 'lost'"),
        ("y = Softmax<axis=5>(x)", "the axis 5 does not fit rank 2"),
        ("y = Softmax<axis=1.5>(x)", "its attribute axis has the wrong type"),
        ("y = Softmax<beta=2.0>(x)", "its attribute beta is not known"),
        ("y = Concat(x, x)", "its attribute axis is missing"),
        ("y = Add(x)", "it has the wrong inputs"),
        ("y = MatMul(x, x)", "do not fit each other"),
    ],
)
def test_malformed_graphs_are_explained(tmp_path, body, message):
    with pytest.raises(ModelError, match=f"(?s)model.onnx.*{message}"):
        read_graph(save_model(tmp_path, "float[1,3] x", body))


@pytest.mark.skipif(os.name == "nt", reason="there ONNX's parser of text reads only 32 bits")
def test_a_stride_that_no_format_holds_is_refused(tmp_path):
    body = f"y = MaxPool<kernel_shape=[1], strides=[{2**62}]>(x)"
    with pytest.raises(ModelError, match="is impossible"):
        read_graph(save_model(tmp_path, "float[1,1,3] x", body))


def test_a_node_that_onnxs_own_inference_aborts_on_is_only_refused(tmp_path):
    body = "t = ConvTranspose(x, w)  y = Relu(t)"
    path = save_model(tmp_path, "float[1,1,3,3,3,3] x", body, w=(1,))
    with pytest.raises(ModelError, match="Give --input-shape t="):
        read_graph(path, inputs=("t",))


def test_a_tensor_with_too_little_data_is_refused(tmp_path):
    model = make_model("float[3] x", "y = Add(x, w)")
    weights = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[3], raw_data=bytes(8))
    model.graph.initializer.append(weights)
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ModelError, match="w: its data do not fit its shape"):
        read_graph(tmp_path / "model.onnx")


@pytest.mark.parametrize("damage", [lambda d: d[:-9], lambda d: d.replace(b"Relu", b"Re\xff\xff")])
def test_a_damaged_file_is_refused(tmp_path, damage):
    path = save_model(tmp_path, "float[3] x", "y = Relu(x)")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match="no ONNX model, or is damaged"):
        read_graph(path)
