"""What only Keras 2 writes. It needs TensorFlow, so the files are made by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from requant import ops
from requant.support.errors import UnsupportedError
from tests.helpers.keras_files import functional, input_layer, layer, reading, save_archive, save_h5
from tests.helpers.keras_models import read_graph

X = np.float32([[-2, 1]])
DOUBLE, SWAP = [[2, 0], [0, 2]], [[0, 1], [1, 0]]


def result(path):
    (y,) = ops.evaluate(read_graph(path), {"x": X}).values()
    return y


def test_tensorflows_functions_take_tensors_and_constants_in_any_place(tmp_path):
    def function(name, call, kind="TFOpLambda"):
        return layer(kind, name, call, function=name)

    backwards = {"class_name": "__tuple__", "items": [{"class_name": "__ellipsis__"}]}
    backwards["items"].append({"start": None, "stop": None, "step": -1})
    layers = [
        input_layer("x", 2),
        function("math.subtract", ["_CONSTANT_VALUE", -1, 1.0, {"y": ["x", 0, 0]}]),
        function(
            "__operators__.getitem", ["x", 0, 0, {"slice_spec": backwards}], "SlicingOpLambda"
        ),
        function("concat", reading("math.subtract", "__operators__.getitem", axis=1)),
    ]
    assert result(save_h5(tmp_path / "m.h5", functional("m", layers))).tolist() == [[3, 0, 1, -2]]


def test_the_hard_sigmoid_is_steeper(tmp_path):
    first = layer("Activation", "a", activation="hard_sigmoid", batch_input_shape=[None, 2])
    graph = read_graph(save_h5(tmp_path / "m.h5", {"class_name": "Sequential", "config": [first]}))
    assert_allclose(ops.evaluate(graph, {"a_input": X})["a"], [[0.1, 0.7]], atol=1e-6)


def test_an_inner_models_calls_count_from_1_and_its_frozen_weights_come_last(tmp_path):
    frozen = layer("Dense", "a", reading("in"), units=2, use_bias=False, trainable=False)
    trained = layer("Dense", "a/b", reading("a"), units=2, use_bias=False)
    calls = reading("x"), reading("inner", call=1)
    inner = functional("inner", [input_layer("in", 2), frozen, trained], *calls)
    model = functional("m", [input_layer("x", 2), inner], last_call=2)
    weights = {"a/b/kernel:0": SWAP, "a/kernel:0": [[1, 0], [0, 3]]}
    assert result(save_h5(tmp_path / "m.h5", model, inner=weights)).tolist() == [[-6, 3]]


@pytest.mark.parametrize("folder", ["layers/", "layers\\", "_layer_checkpoint_dependencies/"])
def test_each_versions_paths_in_an_archive(tmp_path, folder):
    dense = [layer("Dense", name, units=2, use_bias=False) for name in "ab"]
    model = layer("Sequential", "m", layers=[input_layer("x", 2), *dense])
    arrays = {f"{folder}dense/vars/0": DOUBLE, f"{folder}dense_1/vars/0": SWAP}
    assert result(save_archive(tmp_path / "m.keras", model, arrays)).tolist() == [[2, -4]]


def trained_with(path, scheme):
    quantizer = {"class_name": "AllValuesQuantizer", "config": {"num_bits": 8}}
    activation = {"class_name": "QuantizeAwareActivation", "config": {"activation": "relu"}}
    attributes = {"weight_attrs": ["kernel"], "activation_attrs": ["activation"]}
    wrapper = layer(
        "QuantizeWrapperV2",
        "q",
        layer=layer("Dense", "d", units=2, activation=activation),
        quantize_config={"class_name": scheme, "config": attributes},
    )
    layers = [input_layer("x", 2), layer("QuantizeLayer", "first", quantizer=quantizer), wrapper]
    first = {"first/min:0": -2, "first/max:0": 3.1, "first/optimizer_step:0": np.int32(-1)}
    q = {"d/kernel:0": DOUBLE, "d/bias:0": [0, 1], "q/optimizer_step:0": np.int32(-1)}
    q |= {"q/kernel_min:0": -2.54, "q/kernel_max:0": 2.54, "q/post_min:0": 0, "q/post_max:0": 2.55}
    return save_h5(path, layer("Sequential", "m", layers=layers), first=first, q=q)


def test_quantize_wrappers_become_trained_ranges(tmp_path):
    path = trained_with(tmp_path / "m.h5", "Default8BitQuantizeConfig")
    grids = [node.op for node in read_graph(path).nodes if isinstance(node.op, ops.FakeQuant)]
    found = sorted((round(op.grid.scales[0], 6), op.grid.zero_points[0], op.lowest) for op in grids)
    assert found == [(0.01, -128, -128), (0.02, -28, -128), (0.02, 0, -127)]
    assert_allclose(result(path), [[0, 2.55]], atol=1e-6)


def test_a_custom_scheme_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="what its MyConfig does is not in the file"):
        read_graph(trained_with(tmp_path / "m.h5", "MyConfig"))
