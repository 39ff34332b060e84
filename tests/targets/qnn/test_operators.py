"""Every operator, written as Q/DQ ONNX, on ONNX Runtime's CPU and on the HTP emulator.

The layers stand side by side in one model for each type, as the emulator is slow to start.
"""

from functools import cache

import numpy as np
import pytest

from requant import ops
from requant.ir import Builder, DType, Model
from requant.numerics.windows import Window
from requant.support.processes import call_in_child
from requant.targets.base import WriteOptions
from requant.targets.qnn import QNN
from requant.targets.qnn.verify import evaluate_on_cpu, evaluate_on_htp
from tests.helpers import needs
from tests.helpers.cases import CASES, case, constant, data
from tests.helpers.cases_integer import Scheme, code_samples, integer_graph

needs.need_package("onnx")
needs.need_package("onnxruntime")

NONE = (0, 0)
HTP_FAULTS = [
    case("pad_end_and_depth", ops.Pad((NONE, NONE, (0, 1), (0, 1))), data(1, 6, 5, 3)),
    case("pool_one_row", ops.AveragePool(Window((3, 3)).same((1, 4))), data(1, 1, 4, 32)),
    case(
        "transposed_far",
        ops.TransposeConv2D(Window((1, 2), (2, 2)), (9, 11)),
        *(data(1, 3, 4, 4), constant(3, 1, 2, 4), constant(3)),
    ),
    case("five_axes", ops.Add(), data(2, 2, 3, 4, 5), data(4, 5)),
]
REFUSED = {"gather_batched", "top_k"}
WRITTEN = [
    each
    for each in CASES + HTP_FAULTS
    if each.name not in REFUSED and not isinstance(each.op, ops.Conversion)
]
ROUNDED_TWICE = (ops.SquaredDifference, ops.Rsqrt, ops.Log)


def unsigned(codes, value):
    if not value.is_quantized:
        return codes
    return (codes.astype(int) - value.dtype.lowest).astype(f"uint{value.dtype.bits}")


def nearest_results(graph, batch):
    """The operator's real meaning, rounded once."""
    reals = {
        port: x.quantization.dequantize(batch[port][0]) if x.is_quantized else batch[port][0]
        for port, x in graph.inputs.items()
    }
    for port, real in ops.evaluate(graph, reals).items():
        y = graph.outputs[port]
        yield unsigned(y.quantization.quantize(real, y.dtype) if y.is_quantized else real, y)


@cache
def side_by_side(dtype):
    """The model, a sample for it, and by case what each output should be.

    A maximum of each input with itself comes first: some faults show only after another layer.
    """
    b, outputs, batch, expected = Builder(), {}, {}, {}
    for each in WRITTEN:
        graph = integer_graph(each, Scheme(dtype))
        (node,), sample = graph.nodes, code_samples(each, graph, 1)
        b.layer, operands = each.name, []
        for x in node.inputs:
            if x.is_constant:
                operands.append(b.constant(x.array, x.dtype, x.type.quantization))
                continue
            port = b.input(f"{each.name}/{x.name}", x.type)
            batch[port.name] = unsigned(sample[x.name], x)
            operands.append(b.add(ops.Maximum(), port, port) if x.is_quantized else port)
        results = b.add_many(node.op, *operands, like=[y.type for y in node.outputs])
        ports = [f"{each.name}/y{index}" for index in range(len(results))]
        outputs.update(zip(ports, results, strict=True))
        expected[each.name] = dict(zip(ports, nearest_results(graph, sample), strict=True))
    return QNN.write(Model((b.finish(outputs),)), WriteOptions(keep_layout=True)), batch, expected


@pytest.fixture(scope="module", params=[DType.INT8, DType.INT16], ids=str)
def dtype(request):
    return request.param


def results_of(evaluate, dtype):
    model, batch, expected = side_by_side(dtype)
    (row,) = call_in_child(evaluate, model, [[x[0] for x in batch.values()]])
    ports = [port for case in expected.values() for port in case]
    return {port: y[None] for port, y in zip(ports, row, strict=True)}


@pytest.fixture(scope="module")
def on_cpu(dtype):
    return results_of(evaluate_on_cpu, dtype)


@pytest.fixture(scope="module")
def on_htp(dtype):
    needs.need_package("onnxruntime_qnn")
    return results_of(evaluate_on_htp, dtype)


def distance(each, found, dtype):
    expected = side_by_side(dtype)[2][each.name]
    assert all(found[port][0].dtype == expected[port].dtype for port in expected)
    return max(np.abs(found[port][0].astype(int) - expected[port]).max() for port in expected)


def allowed(each, dtype, usual):
    """In codes. A 16-bit product has one factor narrowed to 8 bits."""
    if dtype is DType.INT16 and isinstance(each.op, (ops.BatchMatMul, *ROUNDED_TWICE)):
        return 256
    return usual + isinstance(each.op, ROUNDED_TWICE)


def test_the_model_passes_the_checker(dtype):
    import onnx

    onnx.checker.check_model(side_by_side(dtype)[0], full_check=True)
    assert onnx.load_from_string(side_by_side(dtype)[0]).graph.node


@pytest.mark.parametrize("each", WRITTEN, ids=str)
def test_onnx_runtime_gives_the_nearest_codes(each, dtype, on_cpu):
    usual = 2 if dtype is DType.INT16 else 1
    assert distance(each, on_cpu, dtype) <= allowed(each, dtype, usual)


@pytest.mark.parametrize("each", WRITTEN, ids=str)
def test_the_htp_stays_near_them(each, dtype, on_htp):
    usual = 64 if dtype is DType.INT16 else 1
    assert distance(each, on_htp, dtype) <= allowed(each, dtype, usual)


@pytest.mark.parametrize("each", [each for each in CASES if each.name in REFUSED], ids=str)
def test_the_others_are_refused(each):
    assert [refusal.layer for refusal in QNN.refusals(integer_graph(each))] == [each.name]


def test_a_port_with_six_axes_is_refused():
    graph = integer_graph(case("relu", ops.RELU, data(2, 2, 2, 2, 2, 2)))
    assert [refusal.layer for refusal in QNN.refusals(graph)] == [*graph.inputs, *graph.outputs]
