"""TFLite's variables as states, held against the real runtimes over a stream."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as tfl
from numpy.testing import assert_allclose

import requant
from requant import ops
from requant.formats.tflite import operator_names, read_tflite, write_tflite
from requant.ir import Builder, Model, Signature, State
from tests.helpers.streams import floats, random_steps, sqnr_db, stream_on_litert
from tests.helpers.tflite_files import RawFile, interpreter, plain_rnn, running_total


def test_a_resource_variable_is_a_state_with_its_initial_value():
    model = read_tflite(running_total("float32"))
    (state,) = model.graph().states
    assert (state.input, state.is_variable, state.initial.tolist()) == ("total", True, [10])
    (found,) = requant.run(model, np.float32([1, 2, 3])).values()
    assert found.tolist() == [-11, -13, -16]


def test_a_variable_tensor_of_an_unknown_operator_is_carried():
    data, x = plain_rnn(), random_steps(20)
    runtime, wanted = interpreter(data), []
    runtime.allocate_tensors()
    for row in x:
        runtime.set_tensor(runtime.get_input_details()[0]["index"], row[None])
        runtime.invoke()
        wanted.append(runtime.get_tensor(runtime.get_output_details()[0]["index"])[0])
    model = read_tflite(data)
    assert_allclose(requant.run(model, x)["y"], wanted, atol=1e-6)
    assert operator_names(write_tflite(model)) == operator_names(data)
    result = requant.quantize(model, random_steps(200), effort="minmax")
    assert sqnr_db(np.array(wanted), requant.run(result, x, dequantize=True)["y"]) > 25


def test_the_header_for_firmware_counts_the_variables(tmp_path):
    requant.convert(read_tflite(running_total("float32")), tmp_path / "total.h")
    assert "#define TOTAL_VARIABLE_COUNT 1" in (tmp_path / "total.h").read_text()


def fused_lstm():
    b, rng = Builder(), np.random.default_rng(0)
    x = b.add(ops.Reshape((1, 1, 8)), b.input("x", floats(1, 8)))
    states = [b.input(name, floats(1, 4)) for name in "hc"]
    weights = [b.constant(rng.normal(size=each) / 3) for each in ((16, 8), (16, 4), 16)]
    y, h, c = b.add_many(ops.Lstm(in_place=True), x, *states, *weights)
    outputs = {"y": b.add(ops.Reshape((1, 4)), y), "h/next": h, "c/next": c}
    graph = b.finish(outputs, states=[State(name, f"{name}/next", True) for name in "hc"])
    return Model((graph,), (Signature("serving_default", 0, ("x",), ("y",)),))


@pytest.mark.parametrize(
    ("activations", "spelling"), [("int8", "UNIDIRECTIONAL_SEQUENCE_LSTM"), ("int16", "VAR_HANDLE")]
)
def test_a_fused_lstm_keeps_its_state_inside_with_or_without_a_kernel(
    activations, spelling, tmp_path
):
    source, written = tmp_path / "float.tflite", tmp_path / "integer.tflite"
    requant.convert(fused_lstm(), source)
    requant.quantize(source, random_steps(200), written, activations=activations, effort="minmax")
    names = operator_names(written.read_bytes())
    assert names & {"UNIDIRECTIONAL_SEQUENCE_LSTM", "VAR_HANDLE"} == {spelling}
    x = random_steps(50, seed=1)
    wanted, found = (stream_on_litert(each, x) for each in (source, written))
    assert sqnr_db(wanted, found) > 25
    (output,) = requant.compare(source, written, x, like="litert-reference").outputs
    assert output.largest_error == pytest.approx(np.abs(found - wanted).max(), abs=1e-5)


def test_a_variable_that_control_flow_uses_is_refused():
    f = RawFile()
    main, body = f.graph, f.begin()
    f.apply("VAR_HANDLE", [], options=tfl.VarHandleOptionsT("", "v"), dtype="resource")
    f.graph = main
    y = f.apply("IF", [f.input([1], "bool")], [1], tfl.IfOptionsT(body, body))
    with pytest.raises(requant.ModelError, match=r"(?s)variable inside IF.*an input and an output"):
        read_tflite(f.finish(y))
