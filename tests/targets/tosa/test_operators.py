"""Every operator, through TOSA, on the real reference model."""

import numpy as np
import pytest

from requant import ops
from requant.formats.tosa import to_mlir
from requant.ir import Builder, DType, TensorType
from requant.lowering import TFLITE_MICRO
from requant.numerics.tables import all_codes
from requant.support.errors import UnsupportedError
from requant.targets.tosa.compiler import compile_graph
from tests.helpers.cases import BY_NAME
from tests.helpers.cases_integer import TYPED_CASES, Scheme, code_samples, integer_graph
from tests.helpers.needs import need_package
from tests.helpers.tosa import assert_exact_in_tosa, assert_same, assert_valid_mlir, compute

need_package("tosa_tools")


def is_in_float(case, dtype):
    return dtype is DType.UINT8 and isinstance(case.op, ops.ResizeBilinear)


EXPRESSIBLE = [pair for pair in TYPED_CASES if not is_in_float(*pair)]
POINTWISE = [pair for pair in EXPRESSIBLE if isinstance(pair[0].op, ops.Pointwise)]
WEIGHTED = [case for case in BY_NAME.values() if isinstance(case.op, ops.Weighted)]


def assert_computes_as_micro(graph, batch):
    ours, micro = compute(graph, batch), compute(graph, batch, TFLITE_MICRO)
    if isinstance(graph.nodes[0].op, ops.Div):  # Micro's shift overflows for a quotient of zero
        is_zero = ours["y0"] == graph.outputs["y0"].zero_point
        micro["y0"] = np.where(is_zero, ours["y0"], micro["y0"])
    assert_same(ours, micro)


@pytest.mark.parametrize(("case", "dtype"), EXPRESSIBLE, ids=str)
def test_operator_is_exact(case, dtype):
    for power_of_two in (False, True):
        graph = integer_graph(case, Scheme(dtype, power_of_two))
        batch = code_samples(case, graph, 2)
        assert_exact_in_tosa(graph, batch)
        if dtype is not DType.UINT8:  # which Micro does not run
            assert_computes_as_micro(graph, batch)


@pytest.mark.parametrize(("case", "dtype"), POINTWISE, ids=str)
def test_function_is_exact_on_every_code(case, dtype):
    (node,) = integer_graph(case, Scheme(dtype)).nodes
    codes = all_codes(dtype)
    b = Builder()
    x = b.input("x", TensorType(dtype, codes.shape, node.input.quantization))
    graph = b.finish([b.add(node.op, x, like=node.output.type)])
    batch = {"x": codes[np.newaxis]}
    assert_exact_in_tosa(graph, batch)
    assert_computes_as_micro(graph, batch)


@pytest.mark.parametrize("case", WEIGHTED, ids=str)
@pytest.mark.parametrize(
    "scheme",
    [
        Scheme(per_channel=False),
        Scheme(weights=DType.INT4),
        Scheme(weights=DType.INT4, spread=1),
        Scheme(DType.INT16, weights=DType.INT4),
        Scheme(DType.INT16, bias=DType.INT32),
    ],
    ids=["per tensor", "int4 with -8", "int4", "16x4", "int32 bias"],
)
def test_other_weights_are_exact(case, scheme):
    graph = integer_graph(case, scheme)
    assert_exact_in_tosa(graph, code_samples(case, graph, 2))


def test_mlir_of_every_operator_is_valid():
    graphs = (integer_graph(case, Scheme(dtype)) for case, dtype in EXPRESSIBLE)
    assert_valid_mlir(*(to_mlir(compile_graph(graph)) for graph in graphs))


def test_a_kernel_that_computes_in_float_is_refused():
    case, dtype = next(pair for pair in TYPED_CASES if is_in_float(*pair))
    with pytest.raises(UnsupportedError, match=rf"{case} \(ResizeBilinear\): it computes in float"):
        compile_graph(integer_graph(case, Scheme(dtype)))
