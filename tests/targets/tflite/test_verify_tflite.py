import os
import time
from dataclasses import replace

import numpy as np
import pytest

import requant
from requant import ops
from requant.api.arguments import noise_feed
from requant.formats.tflite import with_target, write_tflite
from requant.formats.tflite.container import pack, unpack
from requant.formats.tflite.schema import tfl
from requant.ir import Builder, DType, Model, Signature
from requant.lowering import LITERT_REFERENCE
from requant.support.diagnostics import collect_remarks
from requant.support.processes import call_in_child, time_limit
from requant.targets.base import Check
from requant.targets.tflite import LITERT, verify
from requant.targets.tflite.runtimes import MICRO_LIBRARY, TFLiteLibrary
from tests.helpers.cases import BY_NAME, float_graph
from tests.helpers.cases_integer import Scheme, integer_graph
from tests.helpers.judging import coded
from tests.helpers.needs import corpus, need_package
from tests.helpers.tflite_files import running_total

need_package("tflite_micro")

FEED = noise_feed(3)


@pytest.fixture
def check(tmp_path):
    def write_and_verify(*graphs, signatures=()):
        path = tmp_path / "model.tflite"
        path.write_bytes(write_tflite(Model(graphs, signatures)))
        with collect_remarks():
            return LITERT.verify(path, FEED)

    return write_and_verify


def test_every_signature_is_checked_on_every_runtime(check):
    graphs = [integer_graph(BY_NAME[name]) for name in ("conv", "add")]
    signatures = (
        Signature("first", 0, ("x0",), ("y0",)),
        Signature("second", 1, ("x1", "x0"), ("y0",)),
    )
    checks = check(*graphs, signatures=signatures)

    assert [each.status for each in checks] == ["passed"] * 6
    assert [each.runtime.split(", ")[1] for each in checks] == ["first"] * 3 + ["second"] * 3
    assert [each.compared for each in checks] == [3 * 7 * 6 * 7] * 3 + [3 * 7 * 6 * 5] * 3


def test_the_first_layer_that_differs_is_named(check, monkeypatch):
    monkeypatch.setattr(
        verify, "MICRO_LIBRARY", replace(MICRO_LIBRARY, arithmetic=LITERT_REFERENCE)
    )
    b = Builder()
    x = b.input("x", replace(coded(DType.INT8, 0.1), shape=(50,)))
    x = b.add(ops.Abs(), x, name="sound")
    x = b.add(ops.RELU6, x, like=coded(DType.INT8, 0.03, -128), name="culprit")
    _, litert, micro = check(b.finish([b.add(ops.Abs(), x, name="victim")]))

    assert (litert.status, micro.status) == ("passed", "failed")
    assert micro.detail == "sample 0 first differs at culprit (Clamp)"
    assert micro.differing > 0


def test_a_runtime_that_cannot_run_the_model_is_skipped_with_its_words(check):
    _, litert, micro = check(integer_graph(BY_NAME["gelu"], Scheme()))
    assert (litert.status, micro.status) == ("passed", "skipped")
    assert "GELU" in micro.detail


def test_an_absent_runtime_is_skipped(check, monkeypatch):
    monkeypatch.setattr(verify, "MICRO_LIBRARY", replace(MICRO_LIBRARY, package="absent_package"))
    *_, micro = check(integer_graph(BY_NAME["add"]))
    assert (micro.status, micro.runtime) == ("skipped", "TFLite Micro")
    assert "not installed" in micro.detail


def test_a_variable_is_carried_from_step_to_step(tmp_path):
    path = tmp_path / "counter.tflite"
    path.write_bytes(running_total("int32"))
    with collect_remarks():
        checks = LITERT.verify(path, noise_feed(8))
    assert [each.status for each in checks] == ["passed"] * 3


def test_each_signature_is_fed_under_its_own_keys(tmp_path):
    def graph(width):
        b = Builder()
        x = b.input("x", replace(coded(DType.INT8, 0.1), shape=(1, width)))
        return b.finish([b.add(ops.Abs(), x, name="y")])

    signatures = tuple(Signature(key, i, ("x",), ("y",)) for i, key in enumerate("ab"))
    path = tmp_path / "two.tflite"
    path.write_bytes(write_tflite(Model((graph(3), graph(5)), signatures)))
    verification = requant.verify(path, {"a/x": np.ones((2, 3)), "b/x": np.ones((4, 5))})
    assert [each.compared for each in verification.checks] == [6, 6, 6, 20, 20, 20]


def test_a_float_model_has_nothing_to_predict(check):
    assert {each.status for each in check(float_graph(BY_NAME["conv"]))} == {"skipped"}


@pytest.mark.parametrize(
    "name",
    ["ad01_autoencoder", "kws_dscnn", "resnet8_cifar10", "streaming_wakeword", "vww_mobilenetv1"],
)
def test_the_publishers_int8_models(name):
    checks = LITERT.verify(corpus(f"models/{name}_ref_int8.tflite"), FEED)
    assert [(each.status, each.differing) for each in checks] == [("passed", 0)] * 3


def test_the_targets_own_runtime_cannot_skip(tmp_path):
    model = Model((integer_graph(BY_NAME["gelu"], Scheme()),))
    plain, recorded = tmp_path / "plain.tflite", tmp_path / "recorded.tflite"
    plain.write_bytes(write_tflite(model))
    recorded.write_bytes(write_tflite(with_target(model, "ethos-u")))
    assert requant.verify(plain).passed
    assert not requant.verify(plain, target="tflite-micro").passed
    assert not requant.verify(recorded).passed
    assert requant.verify(recorded, target="litert").passed
    with pytest.raises(requant.UsageError, match="tosa cannot run it"):
        requant.verify(plain, target="tosa")


@pytest.mark.parametrize(
    ("call", "seconds", "words"),
    [((os.abort,), 60, "Abort"), ((time.sleep, 60), 0.1, "no answer")],
)
def test_a_crash_or_a_hang_fails_and_the_others_are_still_tried(
    check, monkeypatch, call, seconds, words
):
    class Broken(TFLiteLibrary):
        def load(self, *_):
            with time_limit(seconds):
                call_in_child(*call)

    monkeypatch.setattr(verify, "LITERT_LIBRARY", Broken(**vars(verify.LITERT_LIBRARY)))
    checks = check(integer_graph(BY_NAME["add"]))
    assert [each.status for each in checks] == ["passed", "failed", "passed"]
    assert words in checks[1].detail


@pytest.mark.parametrize(("gain", "status"), [(1.001, "passed"), (0.5, "failed")])
def test_what_cannot_be_predicted_exactly_must_still_be_near(gain, status):
    graph = float_graph(BY_NAME["conv"])
    ours = {port: np.ones(type.shape) for port, type in graph.output_types.items()}
    theirs = {port: gain * values for port, values in ours.items()}
    assert verify._by_distance(Check("any", "skipped"), graph, ours, theirs).status == status


def test_a_file_that_vela_compiled_is_not_called_damaged(tmp_path):
    file = unpack(write_tflite(Model((integer_graph(BY_NAME["add"]),))))
    code = file.operatorCodes[0]
    code.builtinCode = code.deprecatedBuiltinCode = tfl.BuiltinOperator.CUSTOM
    code.customCode = "ethos-u"
    (tmp_path / "vela.tflite").write_bytes(pack(file, {}))
    for command in (requant.verify, requant.inspect, requant.Executor):
        with pytest.raises(requant.ModelError, match="Vela has compiled it"):
            command(tmp_path / "vela.tflite")
