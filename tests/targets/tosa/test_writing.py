"""What the user gets from the target: names, declarations, refusals and whole models."""

import re

import numpy as np
import pytest

import requant
from requant import ops, prims
from requant.formats.tflite import write_tflite
from requant.formats.tosa import read_tosa, to_mlir
from requant.ir import Builder, DType, Model, TensorType
from requant.numerics.rounding import Rounding
from requant.numerics.windows import Window
from requant.prims import Fold
from requant.support.diagnostics import collect_remarks
from requant.support.errors import UnsupportedError
from requant.targets.base import WriteOptions
from requant.targets.tflite.runtimes import MICRO_LIBRARY
from requant.targets.tosa import TOSA
from requant.targets.tosa.compiler import compile_graph
from requant.targets.tosa.verify import run_reference
from tests.helpers.cases import BY_NAME, CASES, float_graph, float_samples
from tests.helpers.cases_integer import Scheme, integer_graph
from tests.helpers.needs import corpus, need_package
from tests.helpers.tosa import (
    any_codes,
    assert_exact_in_tosa,
    assert_same,
    assert_valid_mlir,
    compute,
    graph_of,
    rescaled,
    run_tool,
)

need_package("tosa_tools")

INT8, INT16, INT32, INT64 = DType.INT8, DType.INT16, DType.INT32, DType.INT64


def layer(name, **scheme):
    return Model((integer_graph(BY_NAME[name], Scheme(**scheme)),))


def assert_equals_micro(model, batch):
    need_package("tflite_micro")
    graph = model.graph()
    assert_valid_mlir(to_mlir(assert_exact_in_tosa(graph, batch)))
    assert_same(compute(graph, batch), MICRO_LIBRARY.load(write_tflite(model), graph).run(batch))


@pytest.mark.parametrize(
    "name", ["ad01_autoencoder", "kws_dscnn", "resnet8_cifar10", "streaming_wakeword"]
)
def test_published_model_equals_micro(name):
    model = requant.load(corpus(f"models/{name}_ref_int8.tflite"))
    assert_equals_micro(model, any_codes(model.graph(), 1))


def test_16x8_resnet_equals_micro_through_its_softmax():
    pictures = np.load(corpus("samples/cifar10/calib.npz"))["x"][:8].astype(np.float32)
    options = {"target": "tosa", "activations": "int16", "effort": "minmax"}
    model = requant.quantize(corpus("models/resnet8_cifar10.tflite"), pictures, **options).model
    ((port, value),) = model.graph().inputs.items()
    assert_equals_micro(model, {port: value.quantization.quantize(pictures[:3, None], INT16)})


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_every_float_operator_can_be_quantized_for_tosa(activations):
    by_operator = {type(case.op): case for case in CASES if not isinstance(case.op, ops.Conversion)}
    for case in by_operator.values():
        options = {"target": "tosa", "activations": activations, "effort": "minmax"}
        result = requant.quantize(Model((float_graph(case),)), float_samples(case), **options)
        assert requant.verify(result, count=1).passed, case


@pytest.mark.parametrize("dtype", [DType.BOOL, DType.UINT8], ids=str)
def test_a_cast_to_float_leaves_no_float(dtype):
    b = Builder()
    real = b.add(ops.Cast(DType.FLOAT32), b.input("x", TensorType(dtype, (64,))))
    graph = b.finish([b.add(ops.Mul(), real, b.constant(np.linspace(-1, 1, 64)))])
    result = requant.quantize(Model((graph,)), any_codes(graph), target="tosa", effort="minmax")
    assert_exact_in_tosa(result.model.graph())


def test_the_variables_of_an_lstm_become_ports():
    result = requant.convert(corpus("models/dtln_int8_lstm.tflite"), target="tosa")
    assert len(result.summary.graphs[0].state) == 4
    assert requant.verify(result, count=3).passed


def test_float_ports_get_the_options_that_remove_them():
    with pytest.raises(UnsupportedError, match="Add --input-type int8 --output-type int8"):
        requant.convert(layer("conv"), target="tosa", input_type="float32")


def test_uint8_ports_keep_their_type_and_scale():
    result = requant.convert(layer("conv"), target="tosa", input_type="uint8", output_type="uint8")
    graph = result.model.graph()
    read = read_tosa(TOSA.write(result.model, WriteOptions()), "model").graph()
    assert read.input_types == graph.input_types
    assert read.outputs["y0"].type == graph.outputs["y0"].type
    assert_exact_in_tosa(graph)


@pytest.mark.parametrize(
    ("model", "port_type"),
    [(layer("conv"), "int8"), (layer("conv"), "uint8"), (layer("add", activations=INT16), "int16")],
    ids=["int8", "uint8", "int16"],
)
def test_mlir_carries_the_scale_and_zero_point_of_each_port(model, port_type):
    ports = {"input_type": port_type, "output_type": port_type}
    graph = requant.convert(model, target="tosa", **ports).model.graph()
    parsed = run_tool("tosa-opt", "--tosa-validate", text=to_mlir(compile_graph(graph)))
    pattern = r'requant.scale = (\S+) : f32, requant.zero_point = (\S+) : i32, \S+ = "(\w+)"'
    found = {
        port: (np.float32(scale), int(zero_point))
        for scale, zero_point, port in re.findall(pattern, parsed.stdout.decode())
    }
    values = {**graph.inputs, **graph.outputs}
    assert found == {port: (x.scale, x.zero_point) for port, x in values.items()}


def test_a_port_of_plain_integers_has_no_scale_in_mlir():
    assert b"requant." not in to_mlir(compile_graph(awkward_ports()))


HOSTILE = 'a"} loc("\\n\n%0 = évil\t'


def awkward_ports():
    b = Builder()
    b.layer = HOSTILE
    x = b.input("tensor", TensorType(INT8, (4,)), port=HOSTILE)
    y = b.add(prims.Clip(0, 9), x, name="second")
    return b.finish({"first": y, "second": y, "same": x, "fixed": b.constant([1, 2], INT8)})


def test_any_port_keeps_its_name():
    program = assert_exact_in_tosa(awkward_ports())
    assert [tensor.name for tensor in program.inputs] == [HOSTILE]


def test_mlir_and_flatbuffer_are_the_same_graph(tmp_path):
    """Arm's serializer turns our text into a flatbuffer that computes the same."""
    for graph in (
        awkward_ports(),
        layer("softmax").graph(),
        layer("conv", activations=INT16).graph(),
    ):
        path = tmp_path / "model.tosa"
        options = f"tosa-flatbuffer-filename={path} retain-graph-input-output-names=true"
        text = to_mlir(compile_graph(graph))
        assert run_tool("tosa-opt", f"--tosa-serialize={options}", text=text).returncode == 0
        batch = any_codes(graph)
        assert_same(run_reference(path.read_bytes(), graph, batch), compute(graph, batch))


@pytest.mark.parametrize(
    ("model", "extensions"),
    [
        (layer("tanh"), ""),
        (layer("conv"), "doubleround"),
        (layer("conv", weights=DType.INT4, spread=1), "doubleround, int4"),
        (layer("conv", activations=INT16), "int16"),
    ],
)
def test_only_the_extensions_used_are_declared(model, extensions):
    assert f"extensions = [{extensions}]".encode() in TOSA.write(
        model, WriteOptions(suffix=".mlir")
    )


def test_the_same_model_gives_the_same_bytes():
    assert len({TOSA.write(layer("softmax"), WriteOptions()) for _ in range(2)}) == 1


def test_single_rounding_needs_no_extension_and_says_what_moved():
    graph = graph_of(lambda x: rescaled(x, Rounding.DOUBLE, INT8, 2**30, 32), (INT8, (8,)))
    batch = {"x0": np.arange(-4, 4, dtype=np.int8)[None]}
    with collect_remarks() as remarks:
        options = WriteOptions(single_rounding=True, feed=lambda types: batch)
        data = TOSA.write(Model((graph,)), options)
    assert compute(graph, batch)["y"].tolist() == [[-1, -1, -1, 0, 0, 1, 1, 1]]
    assert run_reference(data, graph, batch)["y"].tolist() == [[-1, -1, 0, 0, 0, 0, 1, 1]]
    assert remarks.notes == [
        "Single rounding moves 2 of 8 values of y (1 sample), by at most 1 code.",
        "TOSA 1.0, profile PRO-INT, level 8K. Extensions needed: none.",
    ]


def summed(x, bias=0, **options):
    op = prims.Conv(Window((1, 1)), **options)
    weights = x.constant(np.full((1, 1, 1, x.shape[3]), 127), INT8)
    return x.apply(op, weights, x.constant([bias], op.accumulator))


PIXEL = (1, 1, 1, 2)
BREACHES = {
    "rank of 7 is over level 8K's limit of 6": (lambda x: x + x, (INT32, (1,) * 7)),
    "kernel size of 8,193": (
        lambda x: x.apply(prims.WindowMax(Window((8193, 1)))),
        (INT8, (1, 8193, 1, 1)),
    ),
    "sums can reach 2,147,515,905, which overflows 32 bits": (
        lambda x: summed(x, 2**31 - 1),
        (INT8, PIXEL),
    ),
    "need a shift of 1, outside TOSA's 2..62": (
        lambda x: rescaled(summed(x, accumulator=INT64), Rounding.SINGLE, INT16, 2**14, 1),
        (INT16, PIXEL),
    ),
    "int16 zero point is 5": (lambda x: summed(x, x_zero=5), (INT16, PIXEL)),
    "no CAST from int32 to int48": (lambda x: (x.to(INT64) * 3 >> 2).to(INT32), (INT32, (2,))),
    "TOSA has no empty tensors": (
        lambda x: x.apply(ops.Tile((0,))).apply(ops.Pad(((1, 0),)), x.like(0)),
        (INT32, (2,)),
    ),
}


@pytest.mark.parametrize("complaint", BREACHES)
def test_a_breach_names_its_layer(complaint):
    refusal, *_ = TOSA.refusals(graph_of(*BREACHES[complaint]))
    assert refusal.layer == "layer"
    assert complaint in refusal.reason


def test_an_int64_port_that_is_no_index_is_refused():
    (refusal, _) = TOSA.refusals(graph_of(lambda x: x + x, (INT64, (2,))))
    assert str(refusal) == "x0 (port): an input or output cannot be int64[2]"


def test_a_sum_that_may_overflow_is_warned_of():
    with collect_remarks() as remarks:
        compile_graph(graph_of(lambda x: x.to(INT32).reduce(Fold.SUM), (INT16, (70000,))))
    assert remarks.warnings[0].startswith("layer: its sums can reach 2,293,760,000")


@pytest.mark.parametrize(("shifts", "warnings"), [([40, 14], 0), ([14, 40], 1)])
def test_rescaled_sums_are_bounded_channel_by_channel(shifts, warnings):
    def formula(x):
        op = prims.Conv(Window((1, 1)), accumulator=INT64)
        weights, bias = x.constant(np.ones((2, 1, 1, 2)), INT8), x.constant([2**40, 0], INT64)
        return rescaled(x.apply(op, weights, bias), Rounding.SINGLE, INT16, [2**14] * 2, shifts)

    with collect_remarks() as remarks:
        compile_graph(graph_of(formula, (INT16, PIXEL)))
    assert len(remarks.warnings) == warnings


def test_verify_reports_a_graph_that_the_reference_model_rejects(tmp_path):
    path = tmp_path / "overflowing.tosa"
    graph = graph_of(lambda x: (x + (2**31 - 1)) + 5, (INT32, (2,)))
    path.write_bytes(TOSA.write(Model((graph,)), WriteOptions()))
    (check,) = requant.verify(path).checks
    assert check.status == "failed"
    assert "UNPREDICTABLE" in check.detail
