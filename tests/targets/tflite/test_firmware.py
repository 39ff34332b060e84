"""A model as a C array: its source is compiled, and its functions are run."""

import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import requant
from requant import ops
from requant.data import open_samples
from requant.formats.tflite import read_tflite
from requant.ir import Builder, DType, Model, Quantization, TensorType
from requant.numerics.windows import Window
from requant.options import SampleOptions
from requant.support.processes import RuntimeFailedError
from requant.targets.tflite.runtimes import MICRO_LIBRARY, TFLiteLibrary
from tests.helpers.needs import need_package, need_programs

AWKWARD_NAME = 'x */ #error "??/\n\\é'
C99, CPP11 = ["gcc", "-std=c99"], ["g++", "-std=c++11"]
GRID = Quantization.per_tensor(0.1, -7)


def small_model(type=None, **fields):
    b = Builder()
    x = b.input(AWKWARD_NAME, type or TensorType(DType.INT8, (1, 4), GRID))
    y = b.add(ops.Add(), x, x, name="inner_tensor")
    return Model((b.finish([b.add(ops.Mul(), y, x, name="result")]),), **fields)


@pytest.fixture
def without_micro(monkeypatch):
    monkeypatch.setattr(TFLiteLibrary, "is_installed", False)


@pytest.fixture
def with_micro():
    need_package("tflite_micro")


def output_of(folder, body, compiler=C99, include="net.h", sources=(), stdin=b""):
    need_programs(compiler[0])
    program = f'#include <stdio.h>\n#include "{include}"\nint main(void) {{ {body} return 0; }}\n'
    (folder / "main.c").write_text(program)
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-trigraphs", "-Wdouble-promotion"]
    subprocess.run([*compiler, *flags, "main.c", *sources, "-o", "main"], cwd=folder, check=True)
    return subprocess.run([folder / "main"], input=stdin, capture_output=True, check=True).stdout


@pytest.mark.usefixtures("without_micro")
@pytest.mark.parametrize(
    ("suffix", "compiler"), [(".h", C99), (".hpp", CPP11), (".c", C99), (".cpp", CPP11)]
)
def test_it_compiles_to_the_aligned_model_and_its_facts(tmp_path, suffix, compiler):
    summary = requant.convert(small_model(), tmp_path / f"My net{suffix}").summary
    is_header = suffix.startswith(".h")
    body = """
    const int shape[MY_NET_INPUT0_RANK] = MY_NET_INPUT0_SHAPE;
    printf("%d %.7g %d %d %d\\n", (int)((uintptr_t)my_net_data % 16), (double)MY_NET_INPUT0_SCALE,
           MY_NET_INPUT0_ZERO_POINT, shape[1], (int)sizeof(MY_NET_OUTPUT0_TYPE));
    fwrite(my_net_data, 1, MY_NET_DATA_SIZE, stdout);"""
    include, sources = (f"My net{suffix}", []) if is_header else ("My net.h", [f"My net{suffix}"])
    facts, _, data = output_of(tmp_path, body, compiler, include, sources).partition(b"\n")
    assert facts == b"0 0.1 -7 4 1"
    assert len(data) == summary.bytes
    assert b"inner_tensor" not in data
    graph = read_tflite(data).graph()
    assert [*graph.inputs, *graph.outputs] == [AWKWARD_NAME, "result"]
    assert summary.arena is None
    assert any("no arena size" in note for note in summary.notes)


@pytest.mark.usefixtures("without_micro")
def test_a_header_of_the_users_own_is_never_lost(tmp_path):
    (tmp_path / "net.h").write_text("/* mine */")
    with pytest.raises(requant.OutputError, match=r"net\.h: it is source code"):
        requant.convert(small_model(), tmp_path / "net.c")
    requant.convert(small_model(), tmp_path / "net.cc")
    assert (tmp_path / "net.h").read_text() == "/* mine */"
    assert not (tmp_path / "net.c").exists()
    body = 'printf("%d %d", net_input0_zero_point, net_operator_count);'
    assert output_of(tmp_path, body, CPP11, "net.cc") == b"-7 2"


@pytest.mark.usefixtures("without_micro")
def test_the_header_registers_each_operator(tmp_path):
    requant.convert(small_model(), tmp_path / "3.h")
    body = """struct { void AddAdd() { puts("add"); } void AddMul() { puts("mul"); } } resolver;
    MODEL_3_ADD_OPERATORS(resolver); printf("%d", MODEL_3_OPERATOR_COUNT);"""
    assert output_of(tmp_path, body, CPP11, "3.h").split() == [b"add", b"mul", b"2"]


@pytest.mark.parametrize("name", ["m.txt", "m.npz", "m.json", "m.ino", "m.py", "m.keras", "m.onnx"])
def test_no_suffix_gets_bytes_of_another_kind(tmp_path, name):
    for target in ("tflite-micro", "c"):
        with pytest.raises(requant.UsageError, match="Rename the output"):
            requant.convert(small_model(), tmp_path / name, target=target)
    requant.convert(small_model(), tmp_path / "m.bin", target="tflite-micro")
    with pytest.raises(requant.UsageError, match="Rename the output"):
        requant.run(small_model(), np.zeros((1, 4), np.int8), tmp_path / "results.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["m.bin"]


COLOURS = {"mean": [120.5, 110, 100], "std": [9, -8.5, 7]}


@pytest.mark.usefixtures("without_micro")
@pytest.mark.parametrize(
    ("type", "options"),
    [
        (TensorType(DType.INT8, (1, 2048), Quantization.per_tensor(2, -7)), {}),
        (TensorType(DType.INT8, (1, 30, 20, 3), GRID), {**COLOURS, "bgr": True}),
        (TensorType(DType.INT8, (1, 3, 30, 20), GRID), {**COLOURS, "bgr": True}),
        (TensorType(DType.INT16, (1, 500, 3), Quantization.per_tensor(1e-3, 0)), COLOURS),
        (TensorType(DType.FLOAT32, (1, 50, 3)), {"mean": [1, 2, 3], "std": 0.3}),
    ],
)
def test_readings_become_what_samples_do(tmp_path, type, options):
    requant.convert(small_model(type), tmp_path / "net.h", **options)
    readings = np.random.default_rng(0).integers(-1200, 1200, type.shape).astype(np.float32) / 4
    readings.flat[:2] = 1e30, -1e30
    body = """static float readings[NET_INPUT0_LENGTH];
    static NET_INPUT0_TYPE input[NET_INPUT0_LENGTH];
    if (!fread(readings, sizeof readings, 1, stdin)) return 1;
    net_input0_encode(input, readings);
    fwrite(input, sizeof input, 1, stdout);"""
    found = np.frombuffer(output_of(tmp_path, body, stdin=readings.tobytes()), type.dtype.numpy)
    wanted = open_samples(readings, {"x": type}, SampleOptions.of(options)).read()["x"]
    assert_array_equal(found, wanted.ravel())


@pytest.mark.usefixtures("without_micro")
def test_a_state_is_no_reading(tmp_path):
    b = Builder()
    x, memory = (b.input(n, TensorType(DType.FLOAT32, (1, w))) for n, w in (("x", 3), ("in", 2)))
    outputs = {"y": b.add(ops.Concat(1), x, memory), "out": b.add(ops.Tanh(), memory)}
    requant.convert(Model((b.finish(outputs),)), tmp_path / "float.tflite")
    requant.convert(tmp_path / "float.tflite", tmp_path / "net.h", state={"in": "out"}, **COLOURS)
    header = (tmp_path / "net.h").read_text()
    assert ("net_input0_encode" in header, "net_input1_encode" in header) == (True, False)


def test_scaling_is_refused_where_no_c_would_hold_it(tmp_path):
    with pytest.raises(requant.UsageError, match="--mean goes into C code"):
        requant.convert(small_model(), tmp_path / "net.tflite", mean=3)


NAMES = 'for (int i = 0; net_class_name(i); i++) printf("%s|", net_class_name(i));'


@pytest.mark.usefixtures("without_micro")
@pytest.mark.parametrize("target", ["tflite-micro", "c"])
def test_folders_name_the_classes_and_a_recipe_scales_the_input(tmp_path, target):
    names = ["#a", "b%s", "c'", "é"]
    for number, name in enumerate(names):
        (tmp_path / "samples" / name).mkdir(parents=True)
        np.save(tmp_path / "samples" / name / "x.npy", np.arange(4.0) * number + 1000)
    (tmp_path / "recipe.toml").write_text("version = 1\nmean = 1000\nstd = 9\n")
    options = {"target": target, "recipe": tmp_path / "recipe.toml", "effort": "minmax"}
    is_folder = target == "c"
    output, named = (tmp_path, {"name": "net"}) if is_folder else (tmp_path / "net.h", {})
    model = small_model(TensorType(DType.FLOAT32, (1, 4)))
    requant.quantize(model, tmp_path / "samples", output, **options, **named)
    code = "net_input_0_code" if is_folder else "net_input0_code"
    body = NAMES + f'printf("%d %d", {code}(1000, 0), {code}(1009, 0));'
    assert output_of(tmp_path, body).decode() == "|".join([*names, "-128 127"])


@pytest.mark.usefixtures("without_micro")
def test_an_attached_file_names_the_classes(tmp_path):
    model = small_model(attachments={"labels.txt": b"\xef\xbb\xbfup\r\ndown\r\n*/\r\n???\r\n"})
    requant.convert(model, tmp_path / "net.h")
    assert output_of(tmp_path, NAMES) == b"up|down|*/|???|"


# Invoke hands the input to the test, and takes the output from it.
SELF_TEST = """
struct Tensor { struct { char *raw; } data; };
alignas(16) static char x[NET_INPUT0_BYTES], y[NET_OUTPUT0_BYTES];
struct {
    Tensor in{{x}}, out{{y}};
    Tensor *input(size_t) { return &in; }
    Tensor *output(size_t) { return &out; }
    int Invoke() { return !fwrite(x, sizeof x, 1, stdout) || !fread(y, sizeof y, 1, stdin); }
} interpreter;
printf("%d", net_self_test(interpreter));"""


@pytest.mark.usefixtures("with_micro")
@pytest.mark.parametrize("is_measured", [True, False])
@pytest.mark.parametrize("type", [None, TensorType(DType.FLOAT32, (1, 100))])
def test_the_self_test_passes_only_what_micro_gives(tmp_path, monkeypatch, type, is_measured):
    monkeypatch.setattr(TFLiteLibrary, "is_installed", is_measured)
    result = requant.convert(small_model(type), tmp_path / "net.h")
    result.save(tmp_path / "net.tflite")
    graph = result.model.graph()
    port = graph.inputs[AWKWARD_NAME].type
    x = np.frombuffer(output_of(tmp_path, SELF_TEST, CPP11)[:-1], port.dtype.numpy)
    micro = MICRO_LIBRARY.load((tmp_path / "net.tflite").read_bytes(), graph)
    y = micro.run({AWKWARD_NAME: x.reshape(1, *port.shape)})["result"]
    wrong = y.copy()
    wrong.flat[0] -= 1
    for answer, status in ((y, b"0"), (wrong, b"1")):
        run = subprocess.run([tmp_path / "main"], input=answer.tobytes(), capture_output=True)
        assert run.stdout[-1:] == status


@pytest.mark.usefixtures("with_micro")
def test_the_arena_is_enough_for_micro_and_not_much_more(tmp_path):
    b = Builder()
    x = b.input("x", TensorType(DType.FLOAT32, (1, 64, 64, 8)))
    weights = b.constant(np.random.default_rng(0).normal(size=(4, 3, 3, 8)), DType.FLOAT32)
    model = Model((b.finish([b.add(ops.Conv2D(window=Window((3, 3))), x, weights)]),))
    samples = np.random.default_rng(0).normal(size=(4, 64, 64, 8))
    result = requant.quantize(model, samples, tmp_path / "net.h", effort="minmax")
    arena, graph = result.summary.arena, result.model.graph()
    assert arena.margin == 4 * 80  # on Helium, four columns of 72 values, padded to whole vectors
    body = 'printf("%d ", NET_ARENA_BYTES); fwrite(net_data, 1, NET_DATA_SIZE, stdout);'
    size, _, data = output_of(tmp_path, body).partition(b" ")
    assert int(size) == arena.measured + arena.margin
    batch = {"x": np.zeros((1, 1, 64, 64, 8), np.int8)}
    MICRO_LIBRARY.load(data, graph, arena=arena.measured).run(batch)
    with pytest.raises(RuntimeFailedError):
        MICRO_LIBRARY.load(data, graph, arena=int(0.95 * arena.measured)).run(batch)


@pytest.mark.usefixtures("with_micro")
def test_a_model_that_micro_refuses_gets_no_arena(tmp_path):
    model = small_model(TensorType(DType.INT64, (1, 4)))
    summary = requant.convert(model, tmp_path / "net.h", target="litert").summary
    assert summary.arena is None
    assert "TFLite Micro cannot run the model" in summary.warnings[0]
    assert "#define NET_ARENA_BYTES" not in (tmp_path / "net.h").read_text()
