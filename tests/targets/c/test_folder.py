"""The folder as a firmware engineer meets it."""

import re
from dataclasses import replace

import numpy as np
import pytest

import requant
from requant import ops
from requant.formats.c_source import c_string
from requant.ir import Builder, DType, Model, Quantization, TensorType
from requant.support.errors import ModelError, UnsupportedError, UsageError
from requant.targets.c.machines import MPS2_AN386, execute
from tests.helpers.c_programs import SANITIZED, STRICT, call
from tests.helpers.example import MODEL, TEST, quantized
from tests.helpers.needs import need_programs

HOSTILE = 'a "b" */ ??/ \\\n#error é'


@pytest.fixture
def folder(tmp_path):
    quantized(target="c").save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("c", {"input_type": "float32", "output_type": "float32"}),
        ("cortex-m4", {}),
        ("cortex-m4", {"weights": "int4"}),
        ("cortex-m55", {}),
        ("cortex-m55", {"activations": "int16", "name": "digits"}),
    ],
)
def test_it_is_exact_here_and_on_the_board(target, options):
    need_programs("cc", "arm-none-eabi-gcc", "qemu-system-arm")
    result = quantized(target=target, **options)
    *host, board = requant.verify(result, TEST).checks
    assert [check.status for check in host] == ["passed"] * (target == "c")
    assert (board.status, board.compared) == ("passed", 40)
    assert 0.5 < result.summary.footprint.cycles / board.instructions < 3


def test_the_figures_hold_on_the_board(folder):
    need_programs("arm-none-eabi-gcc", "qemu-system-arm")
    result = quantized(target="c")
    graph, footprint = result.model.graph(), result.summary.footprint
    batch = {port: np.zeros((1, *x.shape), np.int8) for port, x in graph.inputs.items()}
    run = execute(MPS2_AN386, folder, "model", graph, batch, profile=True)
    assert footprint.flash == pytest.approx(run.flash, rel=0.15)
    assert len(run.by_layer) == len(footprint.layers)
    assert sum(run.by_layer) == pytest.approx(run.instructions, rel=0.02)
    assert requant.inspect(result, target="c").targets[0].footprint == footprint


def test_it_quantizes_as_for_tflite_micro():
    ours, micro = (quantized(target=each) for each in ("c", "tflite-micro"))
    np.testing.assert_equal(requant.run(ours, TEST), requant.run(micro, TEST))


def test_verify_catches_an_edit(folder):
    need_programs("cc", "arm-none-eabi-gcc", "qemu-system-arm")
    source = folder / "model.c"
    source.write_text(source.read_text().replace("sum +=", "sum -=", 1))
    assert {check.status for check in requant.verify(folder).checks} == {"failed"}
    source.write_text("no C at all")
    assert "error" in requant.verify(folder).checks[0].detail


def test_verify_says_which_tools_it_lacks(folder, monkeypatch):
    monkeypatch.setenv("PATH", str(folder))
    verification = requant.verify(folder)
    assert not verification.passed
    assert verification.checks[1].detail == "it needs arm-none-eabi-gcc and qemu-system-arm"


def test_two_models_link_into_one_cmake_project(tmp_path):
    quantized(target="c", name="first").save(tmp_path / "a")
    quantized(target="c", name="second", input_type="float32").save(tmp_path / "b")
    (tmp_path / "main.c").write_text(
        '#include "first.h"\n#include "second.h"\n'
        "static uint8_t arena[FIRST_ARENA_BYTES + SECOND_ARENA_BYTES]\n"
        "    __attribute__((aligned(16)));\n"
        "int main(void) { return first_self_test(arena) || second_self_test(arena); }\n"
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(both C)\n"
        "add_subdirectory(a)\nadd_subdirectory(b)\n"
        "add_executable(both main.c)\ntarget_link_libraries(both first second)\n"
    )
    flags = " ".join([*STRICT, "-O2", "-Wstack-usage=512"])
    call(
        "cmake",
        "-B",
        "build",
        "-DCMAKE_C_COMPILER=gcc",
        f"-DCMAKE_C_FLAGS={flags}",
        folder=tmp_path,
    )
    call("cmake", "--build", "build", folder=tmp_path)
    call(tmp_path / "build" / "both", folder=tmp_path)


def test_names_stay_text(tmp_path):
    b = Builder()
    b.layer = HOSTILE
    codes = TensorType(DType.INT8, (1, 4), Quantization.per_tensor(0.5, 3))
    graph = b.finish([b.add(ops.RELU, b.input(HOSTILE, codes), like=codes)])
    graph = replace(graph, name=HOSTILE)
    requant.convert(Model((graph,)), tmp_path, target="c")
    assert c_string(HOSTILE) in (tmp_path / "model.c").read_text()
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "model.h"\n'
        'int main(void) { printf("%s %g %d", MODEL_INPUT_0_NAME, MODEL_INPUT_0_SCALE, '
        "MODEL_INPUT_0_ZERO_POINT); }\n"
    )
    call(*SANITIZED, *sorted(tmp_path.glob("*.c")), "-o", "program", folder=tmp_path)
    assert call(tmp_path / "program", folder=tmp_path).decode() == f"{HOSTILE} 0.5 3"


def test_run_says_what_to_name_instead(folder):
    with pytest.raises(ModelError, match="--like tflite-micro") as refusal:
        requant.run(folder, TEST)
    named = re.search(r"computes what (.*) does", str(refusal.value))[1]
    outputs = requant.run(named, TEST, like="tflite-micro")
    np.testing.assert_equal(outputs, requant.run(quantized(target="c"), TEST))


def test_a_budget_that_cannot_be_met_writes_nothing(tmp_path):
    with pytest.raises(ModelError, match="The least possible is"):
        requant.convert(quantized(), tmp_path / "out", target="c", ram=100)
    assert list(tmp_path.iterdir()) == []
    least, roomy = (quantized(target="c", ram=ram).summary.footprint.ram for ram in (None, "64KiB"))
    assert least < roomy <= 65536


def test_a_flash_budget_moves_as_few_layers_to_int4_as_it_must(tmp_path):
    def int4_layers(result):
        layers = (node for node in result.model.graph().nodes if isinstance(node.op, ops.Weighted))
        return {node.layer for node in layers if node.inputs[1].dtype is DType.INT4}

    whole = quantized(target="cortex-m4").summary.footprint
    assert not int4_layers(quantized(target="cortex-m4", flash=whole.flash))
    recipe = tmp_path / "recipe.toml"
    near = quantized(target="cortex-m4", flash=whole.flash - 1, save_recipe=recipe)
    assert near.summary.footprint.flash < whole.flash
    assert near.summary.footprint.cycles < 1.5 * whole.cycles
    (layer,) = int4_layers(near)
    assert any("--flash" in note and layer in note for note in near.summary.notes)
    assert int4_layers(quantized(recipe=recipe)) == {layer}

    forbidden = quantized(target="cortex-m4", flash=whole.flash - 1, weights="int8")
    assert not int4_layers(forbidden)
    assert forbidden.summary.footprint.flash < whole.flash
    with pytest.raises(ModelError, match="least possible is about") as refusal:
        quantized(target="cortex-m4", flash=1000)
    least = int(re.search(r"--flash (\d+)", str(refusal.value))[1])
    assert int4_layers(quantized(target="cortex-m4", flash=least)) > {layer}


def test_float_layers_are_refused():
    with pytest.raises(UnsupportedError, match="it computes in float"):
        requant.convert(MODEL, target="c")


@pytest.mark.parametrize(
    "options",
    [{"name": "my-model"}, {"name": "string"}, {"ram": "lots"}, {"ram": 9000, "target": "tosa"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError, match=r"--name|--ram"):
        requant.convert(quantized(), **{"target": "c", **options})
