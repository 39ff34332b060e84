import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from numpy.testing import assert_array_equal

import requant
from requant import ops
from requant.formats.tflite import read_tflite
from requant.ir import Model, Signature
from tests.helpers.example import CALIBRATION, MODEL, TEST, pictures, quantized
from tests.helpers.needs import corpus
from tests.helpers.quantizing import Net
from tests.helpers.tflite_files import RawFile, plain_rnn


def litert_reference(path, samples):
    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    run = interpreter.get_signature_runner()
    return np.concatenate([run(image=each[None])["probabilities"] for each in samples])


def test_the_executor_gives_what_litert_does_for_the_saved_model(tmp_path):
    path = tmp_path / "int8.tflite"
    requant.quantize(requant.load(MODEL), np.load(CALIBRATION)["x"], target="litert").save(path)
    executor = requant.Executor(path, like="litert-reference", threads=1)
    (image,) = executor.inputs
    codes = (np.rint(pictures(50) / image.scale) + image.zero_point).clip(-128, 127).astype(np.int8)
    wanted = litert_reference(path, codes)
    assert_array_equal(executor.run(codes)["probabilities"], wanted, strict=True)
    real = executor.run(codes, dequantize=True)["probabilities"]
    assert_array_equal(real, (wanted.astype(np.float32) + 128) / 256, strict=True)


def test_the_same_input_gives_the_same_bytes(tmp_path):
    for name in "ab":
        requant.quantize(MODEL, CALIBRATION, tmp_path / f"{name}.tflite")
        requant.run(tmp_path / f"{name}.tflite", TEST, tmp_path / f"{name}.npz")
    for suffix in (".tflite", ".npz"):
        assert (tmp_path / f"a{suffix}").read_bytes() == (tmp_path / f"b{suffix}").read_bytes()


def test_run_streams_to_a_file_what_the_executor_returns(tmp_path):
    many = np.tile(pictures(), (3, 1, 1, 1))
    wanted = requant.Executor(quantized()).run(many)["probabilities"]
    returned = requant.run(quantized(), many, tmp_path / "out.npz")
    assert_array_equal(np.load(tmp_path / "out.npz")["probabilities"], wanted, strict=True)
    assert_array_equal(returned["probabilities"], wanted, strict=True)


def test_a_fixed_batch_gives_a_row_for_each_sample():
    b = Net()
    model = Model((b.finish([b.add(ops.Neg(), b.real("x", 4, 3), name="y")]),))
    x = np.arange(18, dtype=np.float32).reshape(6, 3)
    assert_array_equal(requant.Executor(model).run(x)["y"], -x)


@pytest.mark.parametrize("type", ["float32", "uint8"])
def test_io_types_change_only_the_ports(type):
    converted = requant.convert(quantized(), input_type=type, output_type=type)
    (graph,) = converted.summary.graphs
    assert [port.dtype for port in graph.inputs + graph.outputs] == [type, type]
    x = pictures(20).astype(np.float32)
    results = [requant.run(each, x, dequantize=True) for each in (converted, quantized())]
    assert_array_equal(*(each["probabilities"] for each in results))


def test_signatures_can_have_samples_of_their_own():
    graphs = []
    for _ in range(2):
        b = Net()
        graphs.append(b.finish([b.dense(b.real("x", 1, 4), 2, "y")]))
    signatures = tuple(Signature(key, i, ("x",), ("y",)) for i, key in enumerate(["quiet", "loud"]))
    x = np.linspace(0, 255, 64, dtype=np.float32).reshape(16, 4)
    for samples in ({"quiet": x, "loud": 4 * x}, {"x": x, "loud/x": 4 * x}):
        result = requant.quantize(Model(tuple(graphs), signatures), samples, effort="minmax")
        assert [graph.inputs[0].scale for graph in result.summary.graphs] == [1, 4]
    assert requant.Executor(result, signature="loud").inputs[0].scale == 4
    source = Model(tuple(graphs), signatures)
    assert requant.compare(source, result, samples, signature="loud").layers[0].observed[1] == 1020
    found = requant.run(result, samples, signature="loud")["y"]
    assert_array_equal(found, requant.run(result, 4 * x, signature="loud")["y"])

    loud_first = Model(result.model.graphs[1:], (Signature("loud", 0, ("x",), ("y",)),))
    comparison = requant.compare(source, loud_first, samples)
    assert comparison.outputs[0].sqnr_db > 30
    assert "for the signature loud" in comparison.notes[0]


def test_a_saved_recipe_gives_the_same_model_and_yields_to_options(tmp_path):
    first, second, recipe = (tmp_path / name for name in ("a.tflite", "b.tflite", "r.toml"))
    options = {"effort": "minmax", "std": 16, "per_tensor": True, "input_type": "uint8"}
    requant.quantize(MODEL, CALIBRATION, first, save_recipe=recipe, **options)
    requant.quantize(MODEL, CALIBRATION, second, recipe=recipe)
    assert first.read_bytes() == second.read_bytes()
    overridden = requant.quantize(MODEL, CALIBRATION, recipe=recipe, input_type="float32")
    assert overridden.summary.graphs[0].inputs[0].dtype == "float32"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_tenser": True}, "Did you mean 'per_tensor'"),
        ({"target": "tflite_micro"}, "Did you mean 'tflite-micro'"),
        ({"activations": "int4"}, "--activations cannot be 'int4'"),
        ({"effort": "best"}, "--effort cannot be 'best'"),
        ({"threads": 0}, "--threads"),
        ({"threads": "2"}, "--threads"),
        ({"mean": "half"}, "--mean"),
        ({"input_shape": (1, 8, 8, 1)}, "input-shape cannot be"),
        ({"std": 0}, "--std"),
        ({"single_rounding": True}, "applies to the target tosa"),
        ({"target": "qnn", "output": "model.tflite"}, r"writes \.onnx"),
        ({"output": "model.bin"}, "does not tell the target"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(requant.UsageError, match=message):
        requant.quantize(MODEL, CALIBRATION, **options)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("model.pt", b"PK\x03\x04", r"torch\.export\.save"),
        ("model.tflite", b"version https://git-lfs", "git lfs pull"),
    ],
)
def test_a_frameworks_own_file_gets_the_way_to_export_it(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(requant.ModelError, match=message):
        requant.load(tmp_path / name)


def test_an_output_whose_shape_depends_on_the_data_is_left_out_of_the_measurement(tmp_path):
    f = RawFile()
    y = f.apply("TANH", [f.input([1, 6])], [1, 6], name="y")
    found = f.apply("WHERE", [y], [1, 2], dtype="int64", shapeSignature=[-1, 2])
    (tmp_path / "m.tflite").write_bytes(f.finish(found, y))
    x = np.linspace(-1, 1, 48).reshape(8, 6)
    (measurement,) = requant.quantize(tmp_path / "m.tflite", x, effort="minmax").summary.errors
    assert [(each.name, each.sqnr_db > 35) for each in measurement.outputs] == [("y", True)]


def test_inspect_counts_operators_and_macs():
    inspection = requant.inspect(MODEL)
    (graph,) = inspection.graphs
    assert graph.operators == {"Conv2D": 2, "FullyConnected": 1, "Softmax": 1}
    assert graph.macs == 8 * 8 * 16 * 9 + 4 * 4 * 32 * 9 * 16 + 512 * 10
    assert {fit.verdict for fit in inspection.targets} == {"takes every layer"}


def test_inspect_names_what_a_target_declines():
    fits = {fit.target: fit for fit in requant.inspect(read_tflite(plain_rnn())).targets}
    assert fits["litert"].verdict.startswith("takes it, with 1 layer in float")
    assert [each.operator for each in fits["tosa"].refusals] == ["RNN"]


@pytest.mark.parametrize(
    ("model", "samples", "options", "warning"),
    [
        ("mobilenet_v1_025_224", "imagenet", {}, "saturate"),
        ("mobilenet_v1_025_224", "imagenet", {"mean": 127.5, "std": 127.5}, None),
        ("resnet8_cifar10", "cifar10", {"std": 255}, "barely move"),
        ("resnet8_cifar10", "cifar10", {}, None),
    ],
)
def test_wrongly_scaled_samples_get_a_warning(model, samples, options, warning):
    x = np.load(corpus(f"samples/{samples}/calib.npz"))["x"][:4]
    result = requant.quantize(corpus(f"models/{model}.tflite"), x, effort="minmax", **options)
    assert [warning in each for each in result.summary.warnings] == [True] * bool(warning)


def test_samples_that_are_all_alike_or_out_of_range_get_a_warning():
    result = requant.quantize(MODEL, pictures(1).repeat(20, axis=0), effort="minmax")
    assert any("nearly all alike" in each for each in result.summary.warnings)
    with pytest.warns(requant.RequantWarning, match="beyond the range of image"):
        requant.run(quantized(), pictures(8) * 16.0 + 10)


def test_run_reads_bytes_as_quantize_did_or_asks():
    x = pictures(20)
    result = quantized(input_type="uint8")
    (found,), (real,) = (requant.run(result, each).values() for each in (x, x.astype(np.float32)))
    assert_array_equal(found, real)
    assert not np.array_equal(requant.run(result, x, codes=True)["probabilities"], real)
    coarse = requant.quantize(MODEL, x * 8, input_type="uint8", effort="minmax")
    with pytest.raises(requant.SamplesError, match="--codes"):
        requant.run(coarse, x * 8)
