"""`litert` equals the interpreter as it comes, and knows which layers that gives to XNNPACK."""

import os
import shlex
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from requant import ops
from requant.formats.tflite import read_tflite, write_tflite
from requant.ir import Builder, DType, Model
from requant.lowering import ARITHMETICS, LITERT, why_not_xnnpack
from requant.numerics.tables import all_codes
from requant.numerics.windows import Window
from requant.options import ReadOptions
from requant.runtime.graph import GraphRuntime
from requant.support.diagnostics import collect_remarks
from requant.targets.tflite.runtimes import LITERT_LIBRARY
from tests.helpers.cases import (
    BY_NAME,
    CASES,
    EIGHT_BITS,
    EVERY_TYPE,
    INT8,
    INT16,
    UINT8,
    case,
    constant,
    data,
    float_graph,
    float_samples,
)
from tests.helpers.cases_integer import Scheme
from tests.helpers.default_litert import run_files
from tests.helpers.engines import assert_same
from tests.helpers.judging import coded, one_op, plain, predict
from tests.lowering.test_every_case import (
    NO_SOUND_KERNEL,
    SCALES,
    SCHEMES,
    STORAGES,
    graph_and_samples,
)

ZERO_POINTS = {INT8: -3, UINT8: 131, INT16: 0}
LARGE = (1, 9, 7, 45)
OTHER_PYTHONS = {"litert-arm64": "REQUANT_ARM64_PYTHON", "litert-windows": "REQUANT_WINDOWS_PYTHON"}

# fmt: off
RARE_DIFFERENCES = [
    case("add_unlike", ops.Add(), data(*LARGE), data(*LARGE, low=-0.3, high=0.3)),
    case("add_far_apart", ops.Add(), data(*LARGE), data(*LARGE, low=-0.002, high=0.002),
         types=(INT8, INT16)),
    case("mul_clamped", ops.Mul(ops.RELU_N1_TO_1), data(*LARGE), data(*LARGE)),
    case("max_pool_clamped", ops.MaxPool(Window((2, 2)), ops.RELU_N1_TO_1), data(*LARGE)),
    case("softmax_long", ops.Softmax(), data(10, 301)),
    case("softmax_short", ops.Softmax(), data(900, 3)),
    case("log_softmax_many", ops.LogSoftmax(), data(200, 37), types=EIGHT_BITS),
    case("mean_many", ops.Mean((1,)), data(1, 6, 3000)),
    case("sum_many", ops.Sum((2,)), data(1, 2000, 7)),
    case("hard_swish_many", ops.HardSwish(), data(*LARGE), types=EIGHT_BITS),
    case("bilinear_odd", ops.ResizeBilinear((23, 31), half_pixel=True), data(1, 9, 7, 9)),
]
OUTSIDE_XNNPACK = [
    case("one_row", ops.FullyConnected(), data(1, 9), constant(400, 9), constant(400)),
    case("one_short_row", ops.FullyConnected(), data(1, 7), constant(400, 7), constant(400)),
    case("depthwise_with_a_tail", ops.DepthwiseConv2D(Window((3, 3))),
         data(1, 9, 7, 19), constant(1, 3, 3, 19), constant(19)),
]
TRANSPOSED = case("transposed_with_a_tail", ops.TransposeConv2D(Window((2, 2), (2, 2)), (14, 10)),
                  data(1, 7, 5, 5), constant(11, 2, 2, 5), constant(11))
# fmt: on


def at_each_scale(case, label, scheme):
    for seed, scales in enumerate(SCALES):
        yield f"{case}-{label}-{seed}", *graph_and_samples(case, replace(scheme, **scales), seed)


def shared_cases():
    for each, label, scheme in SCHEMES:
        if each.name not in NO_SOUND_KERNEL[LITERT_LIBRARY].get(label, "").split():
            yield from at_each_scale(each, label, scheme)


def rare_differences():
    for each in RARE_DIFFERENCES:
        for dtype in each.types:
            yield from at_each_scale(each, dtype, Scheme(dtype))
    for each in OUTSIDE_XNNPACK:
        yield from at_each_scale(each, "int4", STORAGES["int4"])
    for dtype in EIGHT_BITS:
        for name, graph, batch in at_each_scale(TRANSPOSED, dtype, Scheme(dtype)):
            yield name, replace(graph, open_batch=frozenset(graph.inputs)), batch


def conversions():
    rng = np.random.default_rng(0)
    for dtype, scale in product(EVERY_TYPE, (2**-5, 0.013)):
        type = coded(dtype, scale, ZERO_POINTS[dtype])
        for length in (7, 43):
            graph, _ = one_op(ops.Quantize(), type, (plain(DType.FLOAT32), np.zeros(length)))
            ties = rng.integers(-(2**dtype.bits), 2**dtype.bits, (99, length)) // 2 + 0.5
            yield f"{length} floats to {type}", graph, {"x0": np.float32(ties * np.float32(scale))}
        codes = type, rng.integers(dtype.lowest, dtype.highest + 1, 1003)
        yield f"{type} to float", *one_op(ops.Dequantize(), plain(DType.FLOAT32), codes)
        for other, ratio in product(EVERY_TYPE, (0.7, 4, 1 / 300)):
            if (dtype, other) != (INT16, UINT8):
                result = coded(other, scale * ratio, ZERO_POINTS[other])
                yield f"{type} to {result}", *one_op(ops.Quantize(), result, codes)
    # Only a product that is nearly a tie shows a multiplier's last bit.
    for dtype, ratio in product(EIGHT_BITS, [*2 ** rng.uniform(-8, 7, 60), 1 - 2**-17, 5 / 6, 128]):
        codes = coded(dtype, ratio, ZERO_POINTS[dtype]), all_codes(dtype)
        result = coded(dtype, 1, ZERO_POINTS[dtype])
        yield f"{dtype} times {ratio}", *one_op(ops.Quantize(), result, codes)


def special_kernels():
    for op, scale in product((ops.Tanh(), ops.Logistic()), (2**-12, 2**-11)):
        codes = coded(INT16, scale), np.arange(INT16.lowest, INT16.highest)
        yield f"{op.name} at {scale}", *one_op(op, coded(INT16, 2**-15), codes)
    for scale in (2**-5, 0.1):
        b = Builder()
        x = b.input("x", replace(coded(INT8, scale, 2), shape=(256,)))
        graph = b.finish([b.add(ops.Mul(), x, x, like=coded(INT8, 8 * scale**2, -127))])
        yield f"square at {scale}", graph, {"x": np.arange(-128, 128).astype(np.int8)[None]}
    codes = coded(INT8, 0.3), all_codes(INT8)
    yield "a table that overflows", *one_op(ops.Exp(), coded(INT8, 0.01), codes)
    divisors = coded(INT8, 0.03), np.arange(1, 128)[:, None]
    for scale in (1e9, 10, 1e-8):
        yield f"quotients at {scale}", *one_op(ops.Div(), coded(INT8, scale), codes, divisors)


def as_written(trials):
    """The writer rewrites some operators, and it is the file that LiteRT runs."""
    for name, graph, batch in trials:
        flatbuffer = write_tflite(Model((graph,)))
        written = read_tflite(flatbuffer, name, ReadOptions()).graph()
        samples = list(zip(*(batch[port] for port in written.inputs), strict=True))
        yield name, written, batch, (flatbuffer, samples)


def takes_any(graph):
    return not all(why_not_xnnpack(node, bool(graph.open_batch)) for node in graph.nodes)


@pytest.mark.parametrize("like", ["litert", *OTHER_PYTHONS])
@pytest.mark.parametrize("trials", [shared_cases, rare_differences, conversions, special_kernels])
def test_every_value_equals_the_interpreters(trials, like, tmp_path):
    python = [sys.executable]
    if like != "litert" and not (python := shlex.split(os.environ.get(OTHER_PYTHONS[like], ""))):
        pytest.skip(f"{OTHER_PYTHONS[like]} is not set")
    written = list(as_written(trials()))
    answers = run_files(python, [job for *_, job in written], tmp_path)

    wrong = []
    for (name, graph, batch, _), (is_delegated, rows) in zip(written, answers, strict=True):
        with collect_remarks():
            ours = predict(graph, batch, ARITHMETICS[like])
        theirs = zip(*rows, strict=True)
        if not all(map(np.array_equal, ours.values(), theirs)) or takes_any(graph) != is_delegated:
            wrong.append(name)
    assert wrong == []


def test_the_table_knows_the_float_layers_too(tmp_path):
    written = list(as_written((x.name, float_graph(x), float_samples(x, 1)) for x in CASES))
    answers = run_files([sys.executable], [job for *_, job in written], tmp_path)
    expected = {name: taken for (name, *_), (taken, _) in zip(written, answers, strict=True)}
    assert {name: takes_any(graph) for name, graph, *_ in written} == expected


@pytest.mark.parametrize("like", ["litert-x86-64", *OTHER_PYTHONS])
@pytest.mark.parametrize("name", ["conv", "add", "mul", "div", "mean", "softmax", "log_softmax"])
def test_generated_code_equals_the_plain_meaning(name, like):
    graph, batch = graph_and_samples(BY_NAME[name], Scheme(power_of_two=True), seed=0)
    found = GraphRuntime(graph, ARITHMETICS[like], threads=1).run(batch)
    assert_same(found, predict(graph, batch, ARITHMETICS[like]))


@pytest.mark.parametrize("stored", [INT8, UINT8], ids=str)
def test_float_layers_of_a_mixed_model_take_the_interpreters_kernels(stored, tmp_path):
    """XNNPACK takes the convolution only if its weights are stored as int8, and not the second."""
    rng, b = np.random.default_rng(0), Builder()
    x = b.add(ops.Dequantize(), b.input("x", replace(coded(INT8, 0.013), shape=(1, 7, 6, 40))))
    codes = rng.integers(0, 127, (9, 3, 3, 40))
    weights = b.add(ops.Dequantize(), b.constant(codes, stored, coded(stored, 0.07).quantization))
    bias = b.constant(rng.normal(size=9), DType.FLOAT32)
    x = b.add(ops.Conv2D(Window((3, 3))), x, weights, bias)
    filters = b.constant(rng.normal(size=(5, 3, 3, 9)), DType.FLOAT32)
    graph = b.finish([b.add(ops.TransposeConv2D(Window((3, 3)), (7, 6)), x, filters)])
    batch = {"x": rng.integers(-128, 128, (2, 1, 7, 6, 40)).astype(np.int8)}
    trial = "mixed", replace(graph, open_batch=frozenset({"x"})), batch
    ((_, written, _, job),) = as_written([trial])

    ((_, rows),) = run_files([sys.executable], [job], tmp_path)
    (ours,) = GraphRuntime(written, LITERT, threads=1).run(batch).values()
    assert np.array_equal(ours, [y for (y,) in rows])


def test_a_layer_that_is_not_exact_says_how_far():
    def addition(scale, length):
        operands = (coded(INT8, 1), np.zeros(4)), (coded(INT8, scale), np.zeros(length))
        return one_op(ops.Add(), coded(INT8, 1), *operands)[0].nodes[0]

    distance = ARITHMETICS["litert-x86-64"].distance
    assert distance(addition(2**-11, 1)) == "one code, rarely"
    assert distance(addition(2**-11, 4)) is None
    assert distance(addition(2**-10, 1)) is None
    assert ARITHMETICS["litert-windows"].distance(addition(2**-11, 1)) is None
