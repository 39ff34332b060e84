from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant import ops
from requant.formats.tflite import write_tflite
from requant.ir import Builder, DType, Model, Quantization, TensorType, verify
from requant.passes import set_io_types, to_signed
from requant.support.errors import ModelError
from tests.helpers.cases import CASES
from tests.helpers.cases_integer import Scheme, code_samples, integer_graph
from tests.helpers.rewriting import names
from tests.helpers.tflite_files import noise, run

FLOAT, INT8, UINT8, INT16 = DType.FLOAT32, DType.INT8, DType.UINT8, DType.INT16


def codes(scale, zero_point=0, dtype=INT8):
    return TensorType(dtype, (1, 8), Quantization.per_tensor(scale, zero_point))


def network():
    """The input has two readers, one output is also read inside, and the other holds indices."""
    b = Builder()
    x = b.input("x:0", codes(1 / 64, 5), port="x")
    y = b.add(ops.Add(), x, b.add(ops.Abs(), x), like=codes(1 / 32, -100), name="y:0")
    return b.finish({"y": y, "best": b.add(ops.ArgMax(1), y)}, open_batch=["x"])


def real_outputs(graph, x):
    """Through LiteRT, with real values on both sides."""
    (port,) = graph.inputs.values()
    given = port.quantization.quantize(x, port.dtype) if port.is_quantized else x
    results = zip(graph.outputs.values(), run(write_tflite(Model((graph,))), given), strict=True)
    return [value.quantization.dequantize(y) if value.is_quantized else y for value, y in results]


@pytest.mark.parametrize(
    ("first", "second"), list(product([FLOAT, INT8, UINT8], repeat=2)), ids=str
)
def test_any_type_is_reached_from_any_other_and_the_values_stay(first, second):
    graph = verify(set_io_types(set_io_types(network(), first, first), second, second))
    x, y, best = graph.inputs["x"], *graph.outputs.values()
    assert (x.dtype, y.dtype, best.dtype) == (second, second, DType.INT32)
    assert (x.name, y.name, graph.open_batch) == ("x:0", "y:0", {"x"})
    assert len(graph.nodes) == (3 if second is INT8 else 5)
    sample = noise(3, 8)
    for found, expected in zip(*(real_outputs(g, sample) for g in (graph, network())), strict=True):
        assert_array_equal(found, expected)


def test_uint8_moves_the_zero_point_by_128():
    assert set_io_types(network(), UINT8, None).inputs["x"].type == codes(1 / 64, 133, UINT8)


def test_a_requantize_that_clips_is_kept():
    b = Builder()
    graph = b.finish([b.add(ops.Quantize(), b.input("x", codes(1)), like=codes(0.01))])
    assert names(set_io_types(graph, FLOAT, FLOAT)) == ["Quantize", "Quantize", "Dequantize"]


def test_an_input_that_is_quantized_twice_takes_the_wider_grid():
    b = Builder()
    x = b.input("x", TensorType(FLOAT, (1, 8)))
    narrow, wide = (b.add(ops.Quantize(), x, like=codes(scale)) for scale in (0.01, 0.1))
    graph = set_io_types(b.finish([b.add(ops.Add(), narrow, wide)]), UINT8, None)
    assert graph.inputs["x"].type == codes(0.1, 128, UINT8)
    assert not any(value.dtype.is_float for value in graph.values())


def test_a_type_out_of_reach_is_refused_with_the_port_and_both_types():
    with pytest.raises(ModelError, match=r"y cannot be int16.* int8"):
        set_io_types(network(), None, INT16)
    b = Builder()
    graph = b.finish([b.add(ops.Abs(), b.input("x", TensorType(FLOAT, (1,))))])
    with pytest.raises(ModelError, match=r"x cannot be int8.* float32"):
        set_io_types(graph, INT8, None)


# Weights are rounded again, and the int8 resize steps in 1024ths where the uint8 one uses floats.
_ROUND_ALIKE_WITHIN = {ops.Weighted: 3, ops.ResizeBilinear: 3, ops.AveragePool: 1, ops.Softmax: 1}


@pytest.mark.parametrize("case", [c for c in CASES if UINT8 in c.types], ids=str)
def test_a_uint8_layer_computes_the_same_in_int8(case):
    graph = integer_graph(case, Scheme(UINT8))
    signed = verify(to_signed(graph))
    inner = [node for node in signed.nodes if not isinstance(node.op, ops.Quantize)]
    assert all(value.dtype is not UINT8 for node in inner for value in node.inputs + node.outputs)
    assert not any(
        any(n.inputs[1].quantization.zero_points) for n in inner if isinstance(n.op, ops.Weighted)
    )
    sample = [each[0] for each in code_samples(case, graph, 1).values()]
    allowed = next((n for kind, n in _ROUND_ALIKE_WITHIN.items() if isinstance(case.op, kind)), 0)
    before, after = (run(write_tflite(Model((each,))), *sample) for each in (graph, signed))
    for old, new in zip(before, after, strict=True):
        assert np.abs(old.astype(int) - new).max() <= allowed


def test_the_rescaling_of_a_uint8_concatenation_becomes_a_requantize():
    b = Builder()
    parts = [b.input(f"x{i}", codes(scale, 100, UINT8)) for i, scale in enumerate((0.5, 0.25))]
    graph = b.finish([b.add(ops.Concat(1), *parts)])
    sample = np.arange(16, dtype=np.uint8).reshape(2, 1, 8) * 14
    before, after = (run(write_tflite(Model((g,))), *sample) for g in (graph, to_signed(graph)))
    assert_array_equal(after, before)
