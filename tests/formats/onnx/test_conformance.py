"""ONNX's own cases: each gives the recorded values in LiteRT, or is declined with a reason."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import numpy_helper

from requant.formats.onnx.call import READERS
from requant.formats.onnx.operators import WITH_BODIES
from requant.support.errors import ModelError, UnsupportedError
from tests.helpers.onnx_cases import CASES, read_case, recorded, run_as_tflite

BEYOND_FLOAT32 = "test_operator_addconstant"
ONLY_ON_CONSTANTS = {"Atan", "Ceil", "Cos", "CumSum", "Floor", "Mod", "NonZero", "ReduceProd"}
ONLY_ON_CONSTANTS |= {"Round", "ScatterND", "Sin", "Tan"}


def passes(case, path, **options):
    try:
        model, inputs = read_case(case, path, **options)
        outputs = run_as_tflite(model, inputs)
    except UnsupportedError as error:
        assert all(refusal.reason for refusal in error.refusals)  # noqa: PT017
        return False
    except ModelError as error:
        assert "Start after it with --inputs" in str(error), case.name  # noqa: PT017
        return False
    for ours, tensor in zip(outputs, recorded(case, "output"), strict=True):
        theirs = numpy_helper.to_array(tensor)
        assert ours.shape == theirs.shape, case.name
        if theirs.dtype.kind == "f":
            # LiteRT's arithmetic turns an infinity into the largest float.
            ours, theirs = (each.astype(float).clip(-3e38, 3e38) for each in (ours, theirs))
            assert_allclose(ours, theirs, rtol=1e-3, atol=1e-6, err_msg=case.name)
        else:
            assert_array_equal(ours, theirs.astype(np.int64), err_msg=case.name)
    return True


def operators(case):
    return {node.op_type for node in onnx.load(case / "model.onnx").graph.node}


def test_no_case_is_wrong_and_each_operator_passes_some(tmp_path):
    passed = [
        case for case in CASES if case.name != BEYOND_FLOAT32 and passes(case, tmp_path / "m.onnx")
    ]
    proven = set().union(*map(operators, passed))
    assert {*READERS, *WITH_BODIES} - proven <= ONLY_ON_CONSTANTS
    assert len(passed) > len(CASES) / 2


@pytest.mark.parametrize("kind", sorted(ONLY_ON_CONSTANTS))
def test_operators_on_constants(kind, tmp_path):
    cases = [case for case in CASES if case.name.replace("_", "").startswith(f"test{kind.lower()}")]
    verdicts = [passes(case, tmp_path / "m.onnx", bind_all=True) for case in cases]
    assert any(verdicts)
