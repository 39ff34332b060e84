"""Where we say that layers go, against where Vela puts them."""

import pytest

import requant
from requant import ops
from requant.formats.tflite import read_tflite, write_tflite
from requant.formats.tflite.limits import FORMAT_LIMITS
from requant.ir import Builder, DType, Model
from requant.numerics.windows import Window
from requant.targets.base import WriteOptions
from requant.targets.ethos_u import ETHOS_U
from requant.targets.ethos_u.limits import U55, U85
from tests.helpers.cases import BY_NAME, CASES, float_graph
from tests.helpers.cases_ethos_u import EDGES
from tests.helpers.cases_integer import Scheme, integer_graph
from tests.helpers.needs import corpus, need_package
from tests.helpers.quantizing import Net, noise
from tests.helpers.tosa import any_codes, assert_same, compute
from tests.helpers.vela import Npu, left_to_cpu, run_vela

need_package("ethosu")

NAMED = BY_NAME | {case.name: case for case in EDGES}


def side_by_side(graphs):
    """One-node graphs as one, as Vela is slow to start. Results are named layer/y0 and so on."""
    b, results = Builder(), []
    for graph in graphs:
        (node,) = graph.nodes
        b.layer = node.layer
        operands = [
            b.constant(value.array, value.dtype, value.type.quantization)
            if value.is_constant
            else b.input(f"{node.layer}/{value.name}", value.type)
            for value in node.inputs
        ]
        names = [f"{node.layer}/{value.name}" for value in node.outputs]
        like = [value.type for value in node.outputs]
        results += b.add_many(node.op, *operands, like=like, names=names)
    return b.finish(results)


def stops_vela(case, dtype, npu):
    """It fails on a bool port without an Ethos-U85, and on int8 slopes for int16."""
    has_bool_port = isinstance(case.op, ops.Compare | ops.Select)
    has_mixed_slopes = isinstance(case.op, ops.Prelu) and dtype is DType.INT16
    return has_mixed_slopes or (has_bool_port and npu is Npu.U55)


def assert_predicted(graph, npu):
    limits = U55 if npu is Npu.U55 else U85
    ours = {each.layer for each in limits.refusals(FORMAT_LIMITS.legalize(graph))}
    theirs = {name.split("/")[0] for name in left_to_cpu(write_tflite(Model((graph,))), npu)}
    assert ours == theirs
    return ours


@pytest.mark.parametrize("npu", Npu, ids=lambda npu: npu.name)
@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT16], ids=str)
def test_every_operator_and_limit_is_placed_as_predicted(dtype, npu):
    cases = [c for c in CASES + EDGES if dtype in c.types and not stops_vela(c, dtype, npu)]
    graph = side_by_side(integer_graph(case, Scheme(dtype)) for case in cases)
    assert 0 < len(assert_predicted(graph, npu)) < len(cases)


def test_a_float_layer_is_placed_as_predicted():
    graph = side_by_side([float_graph(BY_NAME["add"]), integer_graph(BY_NAME["mul"])])
    assert assert_predicted(graph, Npu.U55) == {"add"}


def test_int4_weights_are_widened_for_vela():
    model = Model((integer_graph(BY_NAME["conv"], Scheme(weights=DType.INT4)),))
    assert left_to_cpu(ETHOS_U.write(model, WriteOptions()), Npu.U55) == set()


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_layers_are_decomposed_to_stay_on_the_npu(activations):
    names = "mean_of_channels mean_batched broadcast depth_to_space space_to_batch prelu exp gelu"
    names += " l2_normalize log_softmax neg square hard_swish"
    graph = side_by_side(float_graph(NAMED[name]) for name in names.split())
    options = {"target": "ethos-u", "activations": activations, "effort": "minmax"}
    result = requant.quantize(Model((graph,)), noise(graph, 8), **options)
    assert left_to_cpu(ETHOS_U.write(result.model, WriteOptions()), Npu.U55) == set()
    assert min(error.sqnr_db for error in result.summary.errors[0].outputs) > 20


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_padded_windows_with_long_strides_go_to_the_npu(activations):
    b = Net()
    x, odd = b.real("x", 1, 13, 13, 4), Window((5, 5), (4, 4), padding=((1, 1), (3, 1)))
    results = [
        b.add(ops.Conv2D(odd), x, b.normal(3, 5, 5, 4)),
        b.add(ops.Conv2D(odd.same((13, 13))), x, b.normal(3, 5, 5, 4)),
        b.add(ops.MaxPool(odd), x),
        b.add(ops.AveragePool(odd), x),
    ]
    graph = b.finish(results)
    options = {"target": "ethos-u", "activations": activations, "effort": "minmax"}
    model = requant.quantize(Model((graph,)), noise(graph, 8), **options).model
    written = ETHOS_U.write(model, WriteOptions())
    assert left_to_cpu(written, Npu.U55) == set()
    codes = any_codes(model.graph())
    assert_same(compute(read_tflite(written).graph(), codes), compute(model.graph(), codes))


def test_inspect_and_convert_say_what_stays_on_the_cpu_and_why():
    model = Model((integer_graph(NAMED["depthwise_stride4_valid"]),))
    (fit,) = requant.inspect(model, target="ethos-u").targets
    line = (
        "depthwise_stride4_valid (DepthwiseConv2D): "
        "its strides must be at most 3 (an Ethos-U85 takes it)"
    )
    assert list(map(str, fit.refusals)) == [line]
    assert line in requant.convert(model, target="ethos-u").summary.warnings[0]


@pytest.mark.parametrize("name", ["resnet8_cifar10", "kws_dscnn", "vww_mobilenetv1"])
def test_a_whole_model_goes_to_a_u55(name):
    model = requant.load(corpus(f"models/{name}.tflite"))
    result = requant.quantize(model, noise(model.graph(), 4), target="ethos-u", effort="minmax")
    assert left_to_cpu(ETHOS_U.write(result.model, WriteOptions()), Npu.U55) == set()


def test_resnet_goes_to_a_u85_from_tosa(tmp_path):
    need_package("tosa_tools")
    requant.convert(corpus("models/resnet8_cifar10_ref_int8.tflite"), tmp_path / "model.tosa")
    report, _ = run_vela((tmp_path / "model.tosa").read_bytes(), ".tosa", Npu.U85)
    assert "CPU operators = 0 " in report
