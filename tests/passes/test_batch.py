"""An open batch stays open just where its samples stay apart."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import requant
from requant import ops
from requant.ops import Span
from requant.passes import simplify
from requant.passes.batch import close_batch
from requant.support.diagnostics import collect_remarks
from tests.helpers.onnx_models import check_meaning, run_onnxruntime, save_model
from tests.helpers.quantizing import Net, sqnr_db
from tests.helpers.rewriting import names
from tests.helpers.tflite_files import noise, run

ALONG_THE_LAST_AXIS = [
    ops.Slice((Span(), Span(0, 100))),
    ops.Slice((Span(), Span(-100))),
    ops.Slice((Span(), Span(step=-1))),
    ops.Pad(((0, 0), (1, 0))),
    ops.Sum((1,)),
    ops.Mean((1,)),
    ops.ArgMax(1),
    ops.Softmax(),
    ops.Gather(1),
    ops.BatchMatMul(transpose_b=True),
]


@pytest.mark.parametrize("op", ALONG_THE_LAST_AXIS, ids=str)
@pytest.mark.parametrize("is_along_batch", [False, True])
def test_only_work_along_the_batch_fixes_it(op, is_along_batch):
    b = Net()
    x = b.real("x", 1, 4)
    x = b.add(ops.Transpose((1, 0)), x) if is_along_batch else x
    others = {
        "Gather": [b.constant(np.int32([0]))],
        "BatchMatMul": [x if is_along_batch else b.normal(3, 4)],
    }
    graph = b.finish([b.add(op, x, *others.get(op.name, []), name="y")], open_batch=["x"])
    with collect_remarks() as remarks:
        assert bool(simplify(graph).open_batch) != is_along_batch
    assert any("y works along it" in each for each in remarks.warnings) == is_along_batch


@pytest.mark.parametrize("stop", [1, 2, 3, 4, 1000])
def test_a_slice_of_the_batch_is_seen_as_the_model_is_read(tmp_path, stop):
    body = "z = Slice(x, start, stop) y = Tanh(z)"
    path = save_model(tmp_path, "float[N,4] x", body, start=[0], stop=[stop])
    with collect_remarks():
        assert not requant.load(path).graph().open_batch


def test_a_class_token_leaves_the_batch_open(tmp_path):
    body = """
        n = Shape<end=1>(x) to = Concat<axis=0>(n, rest) tokens = Expand(token, to)
        joined = Concat<axis=1>(tokens, x) y = Tanh(joined)
    """
    path = save_model(tmp_path, "float[N,3,4] x", body, token=(1, 1, 4), rest=[1, 4])
    assert names(close_batch(check_meaning(path, batch=5))) == ["Concat", "Tanh"]
    x, written = noise(7, 3, 4), tmp_path / "out.tflite"
    (expected,) = run_onnxruntime(path, {"x": x})
    requant.convert(path, written)
    assert_allclose(run(written.read_bytes(), x)[0], expected, atol=1e-5)
    requant.quantize(path, x, written, input_type="float32", output_type="float32", effort="minmax")
    assert sqnr_db(expected, run(written.read_bytes(), x)[0]) > 30
