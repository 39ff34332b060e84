"""Operators that we do not understand come back with all that they need."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from numpy.testing import assert_array_equal

from requant.formats.tflite import read_tflite, write_tflite
from requant.options import ReadOptions
from requant.passes import simplify
from requant.support.diagnostics import collect_remarks
from requant.support.errors import ModelError, UnsupportedError
from tests.helpers.tflite_files import (
    RawFile,
    interpreter,
    noise,
    run,
    running_total,
    tfl,
    unpacked,
)


def rewritten(data, **options):
    return write_tflite(read_tflite(data, options=ReadOptions(**options)).map(simplify))


def doubling_loop():
    """Its two bodies come after a subgraph that nothing runs, so their indices must change."""
    f = RawFile()
    main = f.graph
    f.begin()
    condition = f.begin()
    limit = f.constant([100], "float32")
    f.finish(f.apply("LESS", [f.input([1]), limit], [1], dtype="bool"))
    body = f.begin()
    f.finish(f.apply("MUL", [f.input([1]), f.constant([2], "float32")], [1]))
    f.graph = main
    start = f.apply("ABS", [f.input([1])], [1])
    return f.finish(f.apply("WHILE", [start], [1], tfl.WhileOptionsT(condition, body)))


def test_control_flow_brings_its_subgraphs():
    data = rewritten(doubling_loop())
    assert len(unpacked(data).subgraphs) == 3
    assert run(data, np.float32([-3])) == [192]


def test_variables_keep_their_handles_and_their_order():
    data = running_total("float32")
    for options, sign in (({}, -1), ({"outputs": ("sum",)}, 1)):
        runtime = interpreter(rewritten(data, **options))
        runtime.allocate_tensors()
        for expected in (11, 12):
            runtime.set_tensor(runtime.get_input_details()[0]["index"], np.float32([1]))
            runtime.invoke()
            assert runtime.get_tensor(runtime.get_output_details()[0]["index"]) == sign * expected


def test_complex_tensors_pass_through_operators_that_we_know():
    f = RawFile()
    spectrum = f.apply("RFFT2D", [f.input([1, 8]), f.constant([1, 8])], [1, 5], dtype="complex64")
    flat = f.apply("RESHAPE", [spectrum, f.constant([5])], [5], dtype="complex64")
    data = f.finish(f.apply("SQUARE", [f.apply("COMPLEX_ABS", [flat], [5])], [5]))
    assert_array_equal(run(rewritten(data), noise(1, 8)), run(data, noise(1, 8)))


def test_a_shape_known_only_at_run_time_is_not_folded():
    f = RawFile()
    x = f.input([6])
    found = f.apply("WHERE", [x], [1, 1], dtype="int64", shapeSignature=[-1, 1])
    shape = f.apply("SHAPE", [found], [2], tfl.ShapeOptionsT(tfl.TensorType.INT32), dtype="int32")
    data = rewritten(f.finish(shape))
    assert_array_equal(*run(data, np.float32([1, 0, 1, 1, 0, 1])), [4, 1])


def test_detection_post_processing_gets_the_shapes_that_its_file_lacks():
    f = RawFile()
    inputs = [f.input([1, 6, 4]), f.input([1, 6, 3], name="scores")]
    anchors, results = f.constant(abs(noise(6, 4)), "float32"), [f.tensor(()) for _ in range(4)]
    options = {"max_detections": 5, "max_classes_per_detection": 1, "num_classes": 2}
    options |= dict.fromkeys(["y_scale", "x_scale", "h_scale", "w_scale"], 5.0)
    options |= {"nms_score_threshold": 0.0, "nms_iou_threshold": 0.5}
    stored = list(flexbuffers.Dumps(options))
    f.operator("TFLite_Detection_PostProcess", [*inputs, anchors], results, customOptions=stored)
    data = f.finish(*results)
    found = run(rewritten(data), noise(1, 6, 4), noise(1, 6, 3))
    expected = [value.shape for value in read_tflite(data).graph().outputs.values()]
    assert [each.shape for each in found] == expected == [(1, 5, 4), (1, 5), (1, 5), (1,)]


def custom_operator():
    f = RawFile()
    x = f.apply("TANH", [f.input([1, 4])], [1, 4], name="features")
    state, scratch, y = f.tensor([3], isVariable=True), f.tensor([0], name="scratch"), f.tensor([2])
    operands = [x, -1, f.constant([7, 8]), state]
    f.operator("Magic", operands, [y], customOptions=[1, 2, 3], intermediates=[scratch])
    return f.finish(y)


def test_a_custom_operator_keeps_its_options_constants_and_state():
    file = unpacked(rewritten(custom_operator()))
    operator, tensors = file.subgraphs[0].operators[1], file.subgraphs[0].tensors
    assert file.operatorCodes[operator.opcodeIndex].customCode == b"Magic"
    assert list(operator.customOptions) == [1, 2, 3]
    _, absent, table, state = operator.inputs
    assert absent == -1
    assert list(file.buffers[tensors[table].buffer].data.view(np.int32)) == [7, 8]
    assert tensors[state].isVariable
    assert [tensors[index].name for index in operator.intermediates] == [b"scratch"]


def test_it_cannot_be_resized():
    with collect_remarks(), pytest.raises(ModelError, match=r"no shape rule for Magic.*\[1, 4\]"):
        rewritten(custom_operator(), input_shape={"x": (1, 5)})


def test_unknown_builtins_are_all_listed_unless_they_are_cut_off():
    f = RawFile()
    known = f.apply("ABS", [f.input([2])], [2], name="known")
    data = f.finish(f.apply(901, [f.apply(900, [known], [2], name="first")], [2], name="second"))
    with pytest.raises(UnsupportedError) as caught:
        read_tflite(data)
    listed = [(each.layer, each.operator) for each in caught.value.refusals]
    assert listed == [("first", "builtin 900"), ("second", "builtin 901")]
    assert_array_equal(*run(rewritten(data, outputs=("known",)), np.float32([-1, 2])), [1, 2])
