import json
import os
import signal
import subprocess

import numpy as np
import pytest

from requant import ops
from requant.cli.terminal import say_json
from requant.formats.tflite import write_tflite
from requant.ir import Model
from tests.helpers.example import CALIBRATION, MODEL, TEST, call, command, pictures
from tests.helpers.needs import needs_full_device, posix_only
from tests.helpers.quantizing import Net


def test_quantize_run_and_compare_agree(tmp_path):
    model, results = tmp_path / "int8.tflite", tmp_path / "out.npz"
    done = call("quantize", MODEL, "--samples", CALIBRATION, "-o", model, "--effort", "minmax")
    assert (done.returncode, done.stderr) == (0, "")
    assert "int8[1, 10]" in done.stdout
    assert "scale 0.00390625, zero point -128" in done.stdout

    assert call("run", model, "--samples", TEST, "-o", results).returncode == 0
    right = np.load(results)["probabilities"].argmax(axis=1) == np.load(TEST)["y"]
    figures = json.loads(call("compare", MODEL, model, "--samples", TEST, "--json").stdout)
    assert figures["top1"]["quantized"] == right.mean() > 0.97
    assert figures["top1"]["float"] == 0.9775
    assert [each["name"] for each in figures["outputs"]] == ["probabilities"]
    layers = {each["name"]: each["sqnr_db"] for each in figures["layers"]}
    assert list(layers) == ["image", "conv1", "conv2", "dense", "probabilities"]
    assert min(layers.values()) > 30


def with_nan():
    x = pictures(10).astype(np.float32)
    x[7, 0, 0] = np.nan
    return x


@pytest.mark.parametrize(
    ("model", "samples", "cause"),
    [
        (None, pictures(4), "model.tflite: cannot read it (no such file"),
        (b"", pictures(4), "model.tflite: the file is empty"),
        (MODEL.read_bytes()[:20000], pictures(4), "cut off"),
        (b"just some text", pictures(4), "this is not a TFLite"),
        (MODEL.read_bytes(), pictures(4)[:, 1:], "[4, 7, 8, 1] does not fit the input image"),
        (MODEL.read_bytes(), pictures(0), "no samples"),
        (MODEL.read_bytes(), with_nan(), "sample 7 holds NaN"),
    ],
    ids=["missing", "empty", "cut off", "foreign", "wrong shape", "no samples", "NaN"],
)
def test_bad_input_is_refused_and_the_old_output_stays(tmp_path, model, samples, cause):
    source, x, output = (tmp_path / name for name in ("model.tflite", "x.npy", "out.tflite"))
    if model is not None:
        source.write_bytes(model)
    np.save(x, samples)
    output.write_text("precious")
    done = call("quantize", source, "--samples", x, "-o", output)
    assert (done.returncode, done.stdout, output.read_text()) == (1, "", "precious")
    assert done.stderr.startswith("error: ")
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["-o", "/nowhere/at/all.tflite"], 1, "there is no folder"),
        (["-o", "x.tflite", "--mean", "half"], 2, "--mean cannot be 'half'"),
        (["-o", "x.tflite", "--input-shape", "1,8,8,1"], 2, "NAME=1,3,224,224"),
        (["-o", "x.tflite", "--target", "gpu"], 2, "tflite-micro"),
    ],
)
def test_exit_status_tells_a_wrong_call_from_a_refusal(arguments, status, cause):
    done = call("quantize", MODEL, "--samples", CALIBRATION, *arguments)
    assert done.returncode == status
    assert cause in done.stderr


def test_names_reach_the_terminal_as_text(tmp_path):
    b = Net()
    graph = b.finish([b.add(ops.Neg(), b.real("[red]\x1b[2J\u00e9", 1, 2), name="y")])
    (tmp_path / "m.tflite").write_bytes(write_tflite(Model((graph,))))
    done = call("inspect", tmp_path / "m.tflite", "--target", "litert", PYTHONIOENCODING="ascii")
    assert r"[red]\x1b[2J\xe9" in done.stdout


@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_progress_shows_on_a_terminal_and_an_interrupt_leaves_nothing(tmp_path, number):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (20_000_000, 8, 8, 1))
    screen, terminal = os.openpty()
    arguments = command("run", MODEL, "--samples", tmp_path / "x.npy", "-o", tmp_path / "out.npz")
    process = subprocess.Popen(
        arguments,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal)
    shown = b""
    while b"Running" not in shown:
        shown += os.read(screen, 1024)
    process.send_signal(number)
    assert process.wait() == 128 + number
    os.close(screen)
    assert [each.name for each in tmp_path.iterdir()] == ["x.npy"]


def test_json_has_no_nan_and_no_infinity(capsys):
    say_json({"figures": (np.float32("nan"), -np.inf, np.int64(3), 0.5)})
    assert json.loads(capsys.readouterr().out) == {"figures": [None, None, 3, 0.5]}


def ending_with(stdout, folder):
    arguments = command("convert", MODEL, "-o", folder / "m.tflite")
    environment = os.environ | {"REQUANT_DEBUG": ""}
    done = subprocess.run(arguments, stdout=stdout, stderr=subprocess.PIPE, env=environment)
    os.close(stdout)
    return done.returncode, done.stderr.decode()


def test_a_closed_pipe_is_no_failure(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    assert ending_with(writer, tmp_path) == (0, "")


@needs_full_device
def test_a_full_disk_behind_standard_output_is_a_failure(tmp_path):
    complaint = "error: Cannot write to standard output (No space left on device).\n"
    assert ending_with(os.open("/dev/full", os.O_WRONLY), tmp_path) == (1, complaint)


def test_the_shell_can_complete_options():
    words = {"COMP_WORDS": "requant quantize --target tf", "COMP_CWORD": "3"}
    assert call(_REQUANT_COMPLETE="complete_bash", **words).stdout.split() == ["tflite-micro"]
