"""The kernel tables against the runtimes, and the compositions against what they stand for."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from requant import ops
from requant.formats.tflite import read_tflite, write_tflite
from requant.ir import DType, Model, Quantization, TensorType, apply_rules, verify
from requant.legalize.arithmetic import div_by_rsqrt
from requant.ops import Span
from requant.targets.base import WriteOptions
from requant.targets.tflite import LITERT, MICRO
from requant.targets.tflite.limits import LITERT_LIMITS
from requant.targets.tflite.runtimes import LITERT_LIBRARY, MICRO_LIBRARY
from tests.helpers.cases import (
    BY_NAME,
    CASES,
    PICTURE,
    ROWS,
    case,
    constant,
    data,
    float_graph,
    float_samples,
    indices,
    truths,
)
from tests.helpers.cases_integer import Scheme, code_samples, integer_graph
from tests.helpers.needs import need_package
from tests.helpers.quantizing import Net
from tests.helpers.rewriting import names, rewritten
from tests.helpers.tflite_files import RawFile, run

INT8, INT16, FLOAT = DType.INT8, DType.INT16, DType.FLOAT32
RUNTIMES = pytest.mark.parametrize(
    ("target", "judge"),
    [(LITERT, LITERT_LIBRARY), (MICRO, MICRO_LIBRARY)],
    ids=["litert", "micro"],
)

DEEP = data(2, 3, 2, 2, 3, 2, 2)
AWKWARD = [
    case("deep_transpose", ops.Transpose((6, 4, 2, 0, 5, 3, 1)), DEEP),
    case("deep_slice", ops.Slice((Span(1), Span(), Span(step=-1)) * 2 + (Span(),)), DEEP),
    case("deep_pad", ops.Pad(((1, 0), (0, 0)) * 3 + ((0, 2),)), DEEP, constant()),
    case("deep_concat", ops.Concat(4), DEEP, DEEP),
    case("deep_split", ops.Split(1, (1, 2)), DEEP),
    case("deep_mean", ops.Mean((1, 2, 6)), DEEP),
    case("deep_softmax", ops.Softmax(), DEEP),
    case("deep_dense", ops.FullyConnected(keep_dims=True), DEEP, constant(3, 2)),
    case("deep_matmul", ops.BatchMatMul(), DEEP, data(3, 2, 4)),
    case("deep_prelu", ops.Prelu(), DEEP, constant(2)),
    case("deep_broadcast", ops.Broadcast(DEEP.shape), data(2, 3, 1, 1, 1, 1, 2)),
    case("deep_select", ops.Select(), DEEP, DEEP, truths(2)),
    case(
        "select_indices",
        ops.Select(),
        indices(2, 3, below=9),
        indices(3, below=9),
        truths(2, 3),
        types=(),
    ),
    case("wide_concat", ops.Concat(0), *[ROWS] * 21),
    case("prelu_enlarging", ops.Prelu(), data(5), constant(3, 5)),
    case("softmax_reversed", ops.Softmax(-1.0), ROWS),
    case("dense_computed_weights", ops.FullyConnected(activation=ops.RELU), PICTURE, data(4, 30)),
    case("dense_computed_bias", ops.FullyConnected(), ROWS, constant(9, 11), data(9)),
]

_ARG = ("ArgMin", "ArgMax")
LEFT_TO_OTHER_TYPES = {
    ("litert", INT8): (),
    ("litert", INT16): _ARG,
    ("tflite-micro", INT8): ("Exp", "Log", "Sqrt"),
    ("tflite-micro", INT16): (
        *(*_ARG, "Compare", "Div", "Elu", "Exp", "Gather"),
        *("Cos", "Log", "LogSoftmax", "ResizeBilinear", "Sin", "Sqrt", "TopK"),
    ),
}


@pytest.mark.parametrize("dtype", [INT8, INT16], ids=str)
@pytest.mark.parametrize("target", [LITERT, MICRO], ids=["litert", "micro"])
def test_legalizing_keeps_the_meaning_and_leaves_little_without_a_kernel(target, dtype):
    limits, left = target.description.limits, set()
    for each in CASES + AWKWARD:
        graph = float_graph(each)
        legal = verify(limits.legalize(graph, dtype))
        sample = {port: x[0] for port, x in float_samples(each, 1).items()}
        found, expected = ops.evaluate(legal, sample), ops.evaluate(graph, sample)
        tolerance = 5e-4 if isinstance(each.op, ops.Gelu) else 1e-5
        if each.name == "arg_max_int64" and target is MICRO:
            expected = {port: y.astype("int32") for port, y in expected.items()}
        for port in expected:
            assert_allclose(
                found[port], expected[port], 1e-5, tolerance, err_msg=each.name, strict=True
            )
        left |= {node.op.name for node in legal.nodes if limits.declines(node, dtype)}
    assert left == set(LEFT_TO_OTHER_TYPES[target.name, dtype])


def written(target, graph):
    return target.write(Model((graph,)), WriteOptions())


UNSOUND = {"div", "div_by_negative", "neg", "dense_computed_weights", "dense_computed_bias"}
"""Their integer kernels exist, and requant never chooses them."""

REFUSED = {
    ("litert", FLOAT): "",
    ("litert", INT8): "softmax_reversed",
    ("litert", INT16): "softmax_reversed squared_difference",
    ("tflite-micro", FLOAT): "gelu gelu_approximate",
    ("tflite-micro", INT8): "exp gelu gelu_approximate log softmax_reversed sqrt",
    ("tflite-micro", INT16): """
        bilinear bilinear_corners bilinear_down bilinear_down_corners bilinear_down_half_pixel
        bilinear_half_pixel exp gather gather_batched gather_embedding gelu gelu_approximate log
        cos reduce_min sin softmax_reversed sqrt top_k
    """,
}


@RUNTIMES
@pytest.mark.parametrize("dtype", [FLOAT, INT8, INT16], ids=str)
def test_only_the_listed_are_refused_and_the_rest_run_right(target, judge, dtype):
    need_package(judge.package)
    refused = set()
    for each in CASES + AWKWARD:
        if dtype is FLOAT:
            graph, batch = float_graph(each), float_samples(each, 1)
        elif dtype in each.types and not _is_left_out(each, target, dtype):
            graph = integer_graph(each, Scheme(dtype))
            batch = code_samples(each, graph, 1)
        else:
            continue
        if target.refusals(graph):
            refused.add(each.name)
            continue
        data = written(target, graph)
        runtime = judge.load(data, target.ports(graph, WriteOptions()))
        _check_meaning(graph, batch, runtime.run(batch), each.name)
        if judge is LITERT_LIBRARY:
            results = run(data, *(x[0] for x in batch.values()), delegate=True)
            found = {port: [y] for port, y in zip(graph.outputs, results, strict=True)}
            _check_meaning(graph, batch, found, each.name)
    assert refused == set(REFUSED[target.name, dtype].split())


def _is_left_out(each, target, dtype):
    """Comparisons need scales that only the solver gives."""
    if isinstance(each.op, ops.SquaredDifference):
        return target is MICRO and dtype is INT16
    return each.name in UNSOUND or isinstance(each.op, ops.Compare | ops.Cast)


def _check_meaning(graph, batch, found, name):
    real = {
        port: value.quantization.dequantize(batch[port][0])
        if value.is_quantized
        else batch[port][0]
        for port, value in graph.inputs.items()
    }
    for port, expected in ops.evaluate(graph, real).items():
        value = graph.outputs[port]
        if (
            value.is_quantized
        ):  # exactness is the lowering's to prove; this tells sense from garbage
            codes = value.quantization.quantize(expected, value.dtype)
            assert np.abs(found[port][0].astype(int) - codes).max() <= value.dtype.highest // 50, (
                name
            )
        else:
            assert_allclose(found[port][0], expected, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("name", ["relu6", "space_to_batch", "tile", "mirror_pad", "reduce_max"])
def test_legalizing_for_micro_keeps_the_integers_that_litert_gives(name):
    need_package(MICRO_LIBRARY.package)
    graph = integer_graph(BY_NAME[name], Scheme(INT16))
    batch = code_samples(BY_NAME[name], graph)
    expected = LITERT_LIBRARY.load(write_tflite(Model((graph,))), graph).run(batch)
    found = MICRO_LIBRARY.load(written(MICRO, graph), graph).run(batch)
    assert_array_equal(found["y0"], expected["y0"])


def test_an_unsound_kernel_is_never_chosen_but_stays_in_a_model_that_has_it():
    (node,) = float_graph(BY_NAME["div"]).nodes
    assert "wrong" in LITERT_LIMITS.declines(node, INT8)
    assert not LITERT.refusals(integer_graph(BY_NAME["div"]))


@pytest.mark.parametrize(
    ("last", "expected"),
    [(ops.Sqrt(), ["Rsqrt", "Mul"]), (ops.Logistic(), ["Logistic", "Rsqrt", "Mul", "Mul"])],
)
def test_a_divisor_of_known_sign_takes_few_operators(last, expected):
    b = Net()
    x = b.real("x", 2, 5)
    divisor = b.add(last, b.add(ops.Add(), b.add(ops.Abs(), x), b.constant(0.5)))
    graph = rewritten(b, b.add(ops.Div(), x, divisor), lambda g: apply_rules(g, [div_by_rsqrt]))
    assert names(graph)[2:] == expected


def test_composing_keeps_the_batch_open():
    b = Net()
    x = b.add(ops.DepthToSpace(2), b.real("x", 1, 2, 3, 8))
    graph = rewritten(b, x, lambda g: LITERT_LIMITS.legalize(g, INT16), open_batch=["x"])
    assert names(graph) == ["Reshape", "Transpose", "Reshape"]


def test_micro_gets_stored_shapes_though_the_batch_was_open():
    need_package(MICRO_LIBRARY.package)
    b = Net()
    y = b.add(ops.Tile((1, 2)), b.real("x", 1, 2), name="y")
    graph = b.finish([y], open_batch=["x"])
    found = MICRO_LIBRARY.load(written(MICRO, graph), graph).run({"x": np.float32([[[1, 2]]])})
    assert_array_equal(found["y"], [[[1, 2, 1, 2]]])


def test_micro_refuses_by_layer_the_carried_operators_that_it_lacks():
    f = RawFile()
    x = f.apply("Magic", [f.apply("SIN", [f.input([2])], [2])], [2], name="custom")
    graph = read_tflite(f.finish(f.apply("SIGN", [x], [2], name="sign"))).graph()
    assert [each.layer for each in MICRO.refusals(graph)] == ["custom", "sign"]
    assert not LITERT.refusals(graph)


@pytest.mark.parametrize(("dtype", "zero_point"), [(DType.UINT16, 0), (INT16, 5)], ids=str)
def test_16_bit_codes_that_no_kernel_takes_are_refused(dtype, zero_point):
    b = Net()
    x = b.input("x", TensorType(dtype, (2,), Quantization.per_tensor(0.5, zero_point)))
    (refusal,) = LITERT.refusals(b.finish([b.add(ops.Dequantize(), x, name="real")]))
    assert (refusal.layer, "float32" in refusal.reason) == ("real", True)
