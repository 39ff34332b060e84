"""ONNX's own cases: each gives the recorded values in LiteRT, or is listed as declined."""

import re
import tomllib
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import numpy_helper

from requant.formats.onnx.call import READERS
from requant.formats.onnx.operators.control_flow import WITH_BODIES
from requant.support.errors import ModelError
from tests.helpers.onnx_cases import CASES, read_case, recorded, run_as_tflite

pytest.importorskip("onnx", minversion="1.21")  # older ones have other cases

DECLINED = tomllib.loads(Path(__file__).with_name("declined.toml").read_text())
BEYOND_FLOAT32 = "test_operator_addconstant"
ONLY_ON_CONSTANTS = {"Atan", "Ceil", "CumSum", "Floor", "Mod", "NonZero", "ReduceProd"}
ONLY_ON_CONSTANTS |= {"Round", "Tan"}
DECLINED_ON_CONSTANTS = {"Mod": {"test_mod_uint32", "test_mod_uint64"}}


def refusal(case, path, **options):
    """Why a case is declined. If it is not, its values are checked, and this is None."""
    try:
        model, inputs = read_case(case, path, **options)
        outputs = run_as_tflite(model, inputs)
    except ModelError as error:
        return str(error)
    for ours, tensor in zip(outputs, recorded(case, "output"), strict=True):
        theirs = numpy_helper.to_array(tensor)
        assert ours.shape == theirs.shape, case.name
        if theirs.dtype.kind == "f":
            # LiteRT's arithmetic turns an infinity into the largest float.
            ours, theirs = (each.astype(float).clip(-3e38, 3e38) for each in (ours, theirs))
            assert_allclose(ours, theirs, rtol=1e-3, atol=1e-6, err_msg=case.name)
        else:
            assert_array_equal(ours, theirs.astype(np.int64), err_msg=case.name)
    return None


@cache
def operators(case):
    return {node.op_type for node in onnx.load(case / "model.onnx").graph.node}


def named(pattern):
    return {case for case in CASES if fnmatchcase(case.name, f"test_{pattern}")}


pytestmark = pytest.mark.xdist_group("conformance")


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    path = tmp_path_factory.mktemp("conformance") / "m.onnx"
    return {case: refusal(case, path) for case in CASES if case.name != BEYOND_FLOAT32}


def test_every_case_that_is_not_listed_gives_the_recorded_values(refusals):
    listed = {case for row in DECLINED.values() for each in row.split() for case in named(each)}
    assert {case.name: why for case, why in refusals.items() if why and case not in listed} == {}


@pytest.mark.parametrize("reason", DECLINED)
def test_every_listed_case_is_declined_for_its_reason(refusals, reason):
    for pattern in DECLINED[reason].split():
        cases = named(pattern)
        assert cases, f"no case is called {pattern}"
        assert [case.name for case in cases if not re.search(reason, refusals[case] or "")] == []


def test_each_operator_has_a_case_that_passes(refusals):
    proven = set().union(*(operators(case) for case, why in refusals.items() if not why))
    proven.remove("Mod")  # The definitions of other operators use it, on constants.
    assert {*READERS, *WITH_BODIES} - proven == ONLY_ON_CONSTANTS


@pytest.mark.parametrize("kind", sorted(ONLY_ON_CONSTANTS))
def test_operators_on_constants(kind, tmp_path):
    cases = [case for case in CASES if operators(case) == {kind}]
    assert cases
    declined = {case.name for case in cases if refusal(case, tmp_path / "m.onnx", bind_all=True)}
    assert declined == DECLINED_ON_CONSTANTS.get(kind, set())
