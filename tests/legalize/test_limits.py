"""The driver, on tables made for the purpose, and what the quantizer makes of a row."""

from dataclasses import replace

import pytest

from requant import ops
from requant.ir import DType, Model
from requant.legalize import Limit, Limits, Phase, always
from requant.targets.base import WriteOptions
from requant.targets.catalog import find_target
from requant.targets.tflite import LITERT
from tests.helpers.cases import BY_NAME, float_graph
from tests.helpers.cases_integer import integer_graph
from tests.helpers.quantizing import Net, noise, quantize
from tests.helpers.rewriting import names

INT8, INT16 = DType.INT8, DType.INT16
NO_SQUARE = Limit(ops.Square, always, "no square of {dtype}")


def test_a_float_layer_is_asked_about_as_it_would_be_quantized():
    (node,) = float_graph(BY_NAME["square"]).nodes
    limits = Limits([NO_SQUARE.where(lambda node: node.input.dtype is INT16)])
    assert limits.declines(node, INT16) == "no square of int16"
    assert limits.declines(node, INT8) is None


def test_the_first_broken_limit_gives_the_reason_and_the_cure():
    cured = Limit(ops.Square, always, "cured", lambda n, b: b.add(ops.Mul(), n.input, n.input))
    graph = float_graph(BY_NAME["square"])
    assert names(Limits([cured, NO_SQUARE]).legalize(graph)) == ["Mul"]
    limits = Limits([NO_SQUARE, cured])
    (refusal,) = limits.refusals(limits.legalize(graph))
    assert (refusal.layer, refusal.reason) == ("square", "no square of float32")


def test_arithmetic_is_decomposed_only_before_calibration_and_only_into_what_is_legal():
    graph, no_mul = float_graph(BY_NAME["square"]), Limit(ops.Mul, always, "no product")
    assert names(Limits([NO_SQUARE]).legalize(graph, INT8)) == ["Mul"]
    assert names(Limits([NO_SQUARE]).legalize(graph)) == ["Square"]
    assert names(Limits([NO_SQUARE, no_mul]).legalize(graph, INT8)) == ["Square"]


@pytest.mark.parametrize("phase", [Phase.CHOOSING, Phase.FINISHED])
def test_a_limit_counts_only_in_its_phase(phase):
    limits = Limits([Limit(ops.Add, always, "no sum", phase=phase)])
    (node,) = float_graph(BY_NAME["add"]).nodes
    assert bool(limits.declines(node, INT8)) == (phase is Phase.CHOOSING)
    assert bool(limits.refusals(integer_graph(BY_NAME["add"]))) == (phase is Phase.FINISHED)


def test_a_limit_on_channel_scales_makes_the_quantizer_choose_one_scale():
    b = Net()
    graph = b.finish([b.dense(b.real("x", 1, 8), 4)])
    one_scale = Limit(
        ops.FullyConnected, lambda n: n.inputs[1].quantization.axis is not None, "one scale"
    )
    for rows, count in ([], 4), ([one_scale], 1):
        description = replace(LITERT.description, limits=Limits(rows))
        (layer,) = quantize(graph, noise(graph), description).graph.nodes
        assert len(layer.inputs[1].quantization.scales) == count


@pytest.mark.parametrize("name", ["tile", "broadcast"])
def test_a_float_repetition_is_left_to_the_cpu_of_an_ethos_u(name):
    target, graph = find_target("ethos-u"), float_graph(BY_NAME[name])
    with pytest.warns(match="reads or writes floats"):
        target.write(Model((graph,)), WriteOptions())
