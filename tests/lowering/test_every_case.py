"""Each shared case equals each real runtime that has a kernel for it, in every value."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from requant import ops, prims
from requant.ir import DType
from requant.lowering import TFLITE_MICRO, TOSA, lower
from requant.numerics.rounding import Rounding
from requant.support.diagnostics import collect_remarks
from requant.targets.tflite.runtimes import LITERT_LIBRARY, MICRO_LIBRARY
from tests.helpers.cases import BY_NAME, WEIGHTED
from tests.helpers.cases_integer import (
    TYPED_CASES,
    Scheme,
    code_samples,
    codes_in_domain,
    integer_graph,
)
from tests.helpers.judging import assert_agrees, predict

SCALES = ({}, {"power_of_two": True}, {"decimal": True})
STORAGES = {
    "per-tensor": Scheme(per_channel=False),
    "per-tensor-16x8": Scheme(DType.INT16, per_channel=False),
    "int32-bias": Scheme(DType.INT16, bias=DType.INT32),
    "int4": Scheme(weights=DType.INT4),
    "int4-per-tensor": Scheme(weights=DType.INT4, per_channel=False),
    "int4-16x4": Scheme(DType.INT16, weights=DType.INT4),
}

DEPTHWISE = "depthwise depthwise_multiplied depthwise_dilated"
TRANSPOSED = "transposed transposed_relu"
BEYOND_MICRO = "relu_n1_to_1 gelu gelu_approximate exp log sqrt neg tile space_to_batch top_k"

NO_SOUND_KERNEL = {
    LITERT_LIBRARY: {
        "int16": "squared_difference relu_n1_to_1 space_to_depth depth_to_space",
        "int32-bias": DEPTHWISE,
        "int4": TRANSPOSED,
        "int4-per-tensor": TRANSPOSED,
        "int4-16x4": f"{DEPTHWISE} {TRANSPOSED}",
    },
    MICRO_LIBRARY: {
        "int8": f"{BEYOND_MICRO} arg_max_int64",
        "uint8": " ".join(BY_NAME.keys() - {"reshape"}),
        "int16": f"""{BEYOND_MICRO} div div_by_negative reduce_min reduce_max sin cos
            equal not_equal less less_equal greater greater_equal
            bilinear bilinear_corners bilinear_half_pixel
            bilinear_down bilinear_down_corners bilinear_down_half_pixel
            mirror_pad mirror_pad_symmetric gather gather_embedding gather_batched
            space_to_depth depth_to_space batch_to_space""",
        "int32-bias": f"{DEPTHWISE} {TRANSPOSED}",
        "int4": f"{TRANSPOSED} dense dense_flattening dense_keeping_axes",
        "int4-per-tensor": TRANSPOSED,
        "int4-16x4": " ".join(case.name for case in WEIGHTED),
    },
}
"""By runtime and storage, the cases that it refuses or gets wrong. It must agree on all others."""


def trials(schemes):
    return [
        pytest.param(case, scheme, judge, id=f"{case}-{label}-{judge.arithmetic.name}")
        for case, label, scheme in schemes
        for judge, lacking in NO_SOUND_KERNEL.items()
        if case.name not in lacking.get(label, "").split()
    ]


def graph_and_samples(case, scheme, seed):
    """A function of one value gets every code of its domain."""
    if not isinstance(case.op, ops.Pointwise):
        graph = integer_graph(case, scheme, seed)
        return graph, code_samples(case, graph, count=4)
    operand = replace(case.operands[0], shape=(2**scheme.activations.bits,))
    graph = integer_graph(replace(case, operands=(operand,)), scheme, seed)
    return graph, {
        "x0": np.resize(codes_in_domain(operand, graph.inputs["x0"]), (1, *operand.shape))
    }


SCHEMES = [
    *((case, str(dtype), Scheme(dtype)) for case, dtype in TYPED_CASES),
    *((case, *storage) for case in WEIGHTED for storage in STORAGES.items()),
]


@pytest.mark.parametrize(("case", "scheme", "judge"), trials(SCHEMES))
def test_a_case_equals_the_runtime(case, scheme, judge):
    for seed, scales in enumerate(SCALES):
        with collect_remarks():
            assert_agrees(*graph_and_samples(case, replace(scheme, **scales), seed), judge)


@pytest.mark.parametrize(
    ("case", "dtype"), [each for each in TYPED_CASES if each[1] is not DType.UINT8], ids=str
)
def test_tosa_equals_micro_without_float(case, dtype):
    graph, batch = graph_and_samples(case, Scheme(dtype), seed=0)
    with collect_remarks():
        lowered = lower(graph, TOSA)
        ours, micro = (predict(graph, batch, each) for each in (TOSA, TFLITE_MICRO))

    assert all(prims.is_primitive(node.op) for node in lowered.nodes)
    assert not any(value.dtype.is_float for value in lowered.values())
    assert Rounding.FLOAT64 not in [getattr(node.op, "rounding", None) for node in lowered.nodes]
    if not isinstance(case.op, ops.Div):  # where Micro's shift overflows, TOSA's does not
        for port in ours:
            assert_array_equal(ours[port], micro[port])


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        *((name, Scheme(DType.UINT8)) for name in ("dense", "relu6", "tanh", "hard_swish")),
        ("dense", STORAGES["int4"]),
        ("dense", STORAGES["int4-16x4"]),
    ],
)
def test_where_micro_has_no_kernel_litert_stands_in(name, scheme):
    stand_in = replace(LITERT_LIBRARY, arithmetic=TFLITE_MICRO)
    for seed, scales in enumerate(SCALES):
        assert_agrees(*graph_and_samples(BY_NAME[name], replace(scheme, **scales), seed), stand_in)
