"""Every operator is implemented for every target, or declined with a reason."""

import pytest

from requant import ops
from requant.ir import Op
from requant.lowering.registry import on_codes
from tests.helpers.cases import CASES
from tests.helpers.needs import need_package
from tests.helpers.operator_table import PAGE, WIDTHS, render, targets_offering, verdict_on

need_package("onnx")
need_package("tosa_tools")


def concrete_operators():
    classes = [
        each for each in vars(ops).values() if isinstance(each, type) and issubclass(each, Op)
    ]
    families = {base for each in classes for base in each.__mro__[1:]}
    return set(classes) - families


def test_every_operator_has_a_case():
    placed_by_requant = {ops.Quantize, ops.Dequantize, ops.Opaque}
    over_time = {each for each in concrete_operators() if issubclass(each, ops.Stateful | ops.Scan)}
    assert concrete_operators() - placed_by_requant - over_time == {type(case.op) for case in CASES}


def test_every_case_with_an_integer_meaning_has_a_lowering():
    assert all(on_codes.find(case.op) for case in CASES if case.types)


@pytest.mark.parametrize(
    ("target", "activations"), [(name, each) for each in WIDTHS for name in targets_offering(each)]
)
def test_each_pair_is_implemented_or_declined_with_a_reason(target, activations):
    for case in CASES:
        entry, reasons = verdict_on(case, target, activations)
        assert entry in ("yes", "composed") or (reasons and all(reasons)), case


def test_the_page_is_current():
    assert PAGE.read_text() == render(), "run python -m tests.helpers.operator_table"
