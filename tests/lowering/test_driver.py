"""What lowering keeps, leaves alone, refuses and warns of."""

from contextlib import suppress

import numpy as np
import pytest

from requant import ops, prims
from requant.ir import Builder, DType, Quantization, TensorType, format_graph, verify
from requant.lowering import ARITHMETICS, LITERT_REFERENCE, TFLITE_MICRO, TOSA, lower
from requant.support.diagnostics import collect_remarks
from requant.support.errors import UnsupportedError
from tests.helpers.cases import BY_NAME, CASES, CONVERSIONS, float_graph
from tests.helpers.cases_integer import TYPED_CASES, Scheme, integer_graph
from tests.helpers.judging import coded, one_op, plain, predict

INT8, INT16 = DType.INT8, DType.INT16
CODES = coded(INT8, 0.1), [[1, 2]]
REPEATS = 3


def primitives(name, arithmetic=TFLITE_MICRO):
    return [node.op.name for node in lower(integer_graph(BY_NAME[name]), arithmetic).nodes]


def test_a_convolution_is_a_sum_a_rescale_and_a_clip():
    assert primitives("conv_pointwise_relu") == ["Conv", "Rescale", "Clip"]


@pytest.mark.parametrize("name", ["hard_swish", "logistic", "tanh", "leaky_relu", "rsqrt", "gelu"])
def test_an_8_bit_function_is_one_lookup(name):
    assert primitives(name) == ["Lookup"]


def test_results_keep_their_names_and_types_and_lowering_again_changes_nothing():
    for case, dtype in TYPED_CASES:
        graph = integer_graph(case, Scheme(dtype))
        with collect_remarks():
            lowered = lower(graph, LITERT_REFERENCE)
        assert all(
            prims.is_primitive(node.op) and node.layer == case.name for node in lowered.nodes
        )
        assert all(lowered.by_name[name].type == y.type for name, y in graph.outputs.items())
        assert format_graph(lower(lowered, LITERT_REFERENCE)) == format_graph(lowered)


def test_a_layer_that_changes_nothing_can_still_be_tapped():
    graph, batch = one_op(ops.ReduceMax((0,), keep_dims=True), None, CODES)
    assert lower(graph, TOSA).outputs["y"].name == "y"
    assert predict(graph, batch, TOSA)["y"].tolist() == [[[1, 2]]]


def test_float_layers_stay():
    for graph in map(float_graph, CASES):
        assert lower(graph, LITERT_REFERENCE).nodes == graph.nodes


NO_MEANING = {
    INT8: {"square"},
    DType.UINT8: {
        *("square", "squared_difference"),
        *("matmul", "matmul_transposed", "matmul_by_constant"),
    },
    INT16: {"square", "hard_swish", "elu", "log_softmax", "l2_normalize"},
}


@pytest.mark.parametrize("dtype", NO_MEANING, ids=str)
@pytest.mark.parametrize("arithmetic", ARITHMETICS.values(), ids=ARITHMETICS)
def test_only_the_listed_cases_are_refused(arithmetic, dtype):
    refused = set()
    for case in CASES:
        if case not in CONVERSIONS:
            try:
                with collect_remarks():
                    lower(integer_graph(case, Scheme(dtype)), arithmetic)
            except UnsupportedError:
                refused.add(case.name)
    assert refused == NO_MEANING[dtype]


def test_every_refused_layer_is_named():
    b = Builder()
    x = b.input("x", TensorType(INT16, (2,), Quantization.per_tensor(0.1)))
    layers = [b.add(ops.Square(), x, name="first"), b.add(ops.HardSwish(), x, name="second")]
    with pytest.raises(UnsupportedError, match=r"(?s)first \(Square\).*second \(HardSwish\)"):
        lower(b.finish(layers), TFLITE_MICRO)


@pytest.mark.parametrize(
    ("op", "result", "operands", "reason"),
    [
        (ops.Mul(), coded(INT8, 0), [CODES] * 2, "scale that is zero"),
        (ops.Mul(), coded(INT8, 1e-20), [CODES] * 2, "1e\\+18 times apart"),
        (ops.Sub(), coded(INT8, 1e-8), [CODES] * 2, "must be over 2\\*\\*-19"),
        (ops.Add(), coded(INT16, 0.1), [CODES] * 2, "int8 with int16"),
        (ops.Add(), None, [(plain(INT8), [1])] * 2, "plain int8"),
        (ops.RELU, None, [(coded(INT16, 0.1, 5), [1])], "zero point must be 0"),
        (ops.Concat(0), coded(INT8, 0.2), [CODES] * 2, "the output's scale"),
        (ops.Tanh(), coded(INT16, 0.1), [(coded(INT16, 0.1), [1])], "1/32768"),
        (ops.Softmax(), coded(INT8, 1 / 128), [CODES], "scale 1/256 and zero point -128"),
        (ops.Softmax(0.0), coded(INT8, 1 / 256, -128), [CODES], "times beta"),
        (ops.Compare(ops.Relation.LESS), None, [(coded(INT8, 2), [1])] * 2, "scales under 1"),
        (ops.Reshape((2,)), coded(INT16, 0.1), [CODES], "gives int16"),
    ],
)
def test_a_layer_with_no_meaning_is_refused_with_its_reason(op, result, operands, reason):
    with pytest.raises(UnsupportedError, match=f"layer \\({op.name}\\): .*{reason}"):
        lower(one_op(op, result, *operands)[0], LITERT_REFERENCE)


def with_hostile_types(graph, rng):
    """The same node, with some of its tensors given scales or types that a broken file might."""
    (node,) = graph.nodes

    def hostile(value):
        dtype, quantization = value.dtype, value.type.quantization
        if not quantization or rng.random() < 0.4:
            return value.type
        scale = rng.choice([0, 1e-45, 1e-30, 1e-12, 1e-6, 1, 1e6, 1e12, 3e38])
        choices = [(dtype, Quantization.per_tensor(scale, quantization.zero_points[0]))] * 9
        choices += [(dtype, None), (DType.INT32, quantization), (DType.INT64, None)]
        if value.shape:
            choices.append((dtype, Quantization.per_channel([scale] * value.shape[0], 0)))
        dtype, quantization = choices[rng.integers(len(choices))]
        return TensorType(dtype, value.shape, quantization)

    b = Builder()
    operands = [
        b.constant(value.data, type.dtype, type.quantization)
        if value.is_constant
        else b.input("x", type)
        for value, type in zip(node.inputs, map(hostile, node.inputs), strict=True)
    ]
    return b.finish(b.add_many(node.op, *operands, like=list(map(hostile, node.outputs))))


@pytest.mark.parametrize("arithmetic", ARITHMETICS.values(), ids=ARITHMETICS)
def test_hostile_types_are_refused_or_give_shifts_in_range(arithmetic):
    rng = np.random.default_rng(list(arithmetic.name.encode()))
    rescales = []
    for case, dtype in TYPED_CASES:
        graph = integer_graph(case, Scheme(dtype))
        for _ in range(REPEATS):
            with suppress(UnsupportedError), collect_remarks():
                lowered = verify(lower(with_hostile_types(graph, rng), arithmetic))
                rescales += [node for node in lowered.nodes if isinstance(node.op, prims.Rescale)]
    integer = [node for node in rescales if not node.op.rounding.is_float]
    shifts = np.concatenate([node.inputs[2].array.ravel() for node in integer])
    assert 1 <= shifts.min() <= shifts.max() <= 62


@pytest.mark.parametrize(
    ("name", "scheme", "arithmetic", "symptom"),
    [
        ("relu6", Scheme(), TFLITE_MICRO, "ignores that its output has another scale"),
        ("depthwise", Scheme(INT16, weights=DType.INT4), LITERT_REFERENCE, "int4 weights"),
        ("transposed", Scheme(INT16, bias=DType.INT32), TFLITE_MICRO, "int32 bias"),
        ("greater", Scheme(INT16), TFLITE_MICRO, "multipliers"),
        ("space_to_batch", Scheme(), TFLITE_MICRO, "pads with"),
    ],
)
def test_a_faulty_kernel_is_warned_of(name, scheme, arithmetic, symptom):
    with collect_remarks() as remarks:
        lower(integer_graph(BY_NAME[name], scheme), arithmetic)
    (warning,) = remarks.warnings
    assert warning.startswith(name)
    assert symptom in warning


def test_a_resize_that_the_kernel_reads_past_repeats_the_edge():
    graph, batch = one_op(ops.ResizeBilinear((1, 700)), None, (coded(INT8, 1), [[[[1], [10]]]]))
    with collect_remarks() as remarks:
        resized = predict(graph, batch, LITERT_REFERENCE)["y"].ravel()
    assert "reads past the edge" in remarks.warnings[0]
    assert set(resized[350:]) == {10}


def test_values_at_which_the_kernels_stop_still_give_the_nearest_code():
    flat = one_op(ops.Softmax(), coded(INT8, 1 / 256, -128), (coded(INT8, 0.1), np.zeros((1, 600))))
    assert set(predict(*flat, TFLITE_MICRO)["y"].flat) == {-128}
    huge = one_op(ops.Quantize(), coded(INT8, 0.1, 5), (plain(DType.FLOAT32), [np.inf, -1e30]))
    assert predict(*huge, TFLITE_MICRO)["y"].tolist() == [[127, -128]]


def test_uint16_ports_convert():
    port, reals = coded(DType.UINT16, 0.5, 30000), [-1e6, 0, 1.5, 1e6]
    codes = predict(*one_op(ops.Quantize(), port, (plain(DType.FLOAT32), reals)), TOSA)["y"][0]
    assert codes.tolist() == [0, 30000, 30003, 65535]
    back = predict(*one_op(ops.Dequantize(), None, (port, codes)), TOSA)["y"][0]
    assert back.tolist() == [-15000, 0, 1.5, 17767.5]
