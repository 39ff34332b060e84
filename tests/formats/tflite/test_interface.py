"""What a file holds beside its arithmetic: ports, signatures, an open batch, metadata, labels."""

import io
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from requant import ops
from requant.formats.tflite import read_tflite, write_tflite
from requant.ir import Builder, DType, Model, TensorType
from requant.numerics.windows import Window
from requant.options import ReadOptions
from requant.passes import simplify
from requant.support.diagnostics import collect_remarks
from requant.support.errors import ModelError, UsageError
from tests.helpers.tflite_files import RawFile, interpreter, noise, packed, run, tfl, unpacked


def read(data, **options):
    return read_tflite(data, "net.tflite", ReadOptions(**options))


def sign(f, key, inputs, outputs):
    maps = ([tfl.TensorMapT(*pair) for pair in ports.items()] for ports in (inputs, outputs))
    f.model.signatureDefs.append(tfl.SignatureDefT(*maps, key, len(f.model.subgraphs) - 1))


def two_signatures():
    f, weights = RawFile(), noise(64, 64)
    a, b = f.input([1, 64], name="a:0"), f.input([1, 64], name="b:0")
    hidden = f.apply("SUB", [a, b], [1, 64], name="hidden")
    y = f.apply("FULLY_CONNECTED", [hidden, f.constant(weights, "float32"), -1], [1, 64])
    sign(f, "difference", {"right": b, "left": a}, {"z": hidden, "y": y})
    f.finish(y, hidden)
    f.begin()
    x = f.input([1, 64])
    y = f.apply("FULLY_CONNECTED", [x, f.constant(weights, "float32"), -1], [1, 64])
    sign(f, "plain", {"x": x}, {"y": y})
    return f.finish(y)


def test_signatures_keep_their_names_and_order_and_share_their_weights():
    model = read(two_signatures())
    assert (list(model.graph().inputs), list(model.graph().outputs)) == (
        ["left", "right"],
        ["y", "z"],
    )
    data = write_tflite(model)
    assert len(data) < 1.2 * 64 * 64 * 4
    assert read(data).signatures == model.signatures
    left, right = noise(2, 1, 64)
    first = interpreter(data).get_signature_runner("difference")(left=left, right=right)
    assert_array_equal(first["z"], left - right)
    assert_array_equal(
        interpreter(data).get_signature_runner("plain")(x=first["z"])["y"], first["y"]
    )


def test_a_cut_keeps_what_lies_between():
    model = read(two_signatures(), inputs=("hidden",), outputs=("y",))
    assert [node.op.name for graph in model.graphs for node in graph.nodes] == ["FullyConnected"]
    ports = {"inputs": ["hidden"], "outputs": ["y"]}
    assert interpreter(write_tflite(model)).get_signature_list() == {"difference": ports}


@pytest.mark.parametrize("options", [{"outputs": ("hiden",)}, {"input_shape": {"lef": (1, 64)}}])
def test_a_mistyped_name_gets_a_suggestion(options):
    with pytest.raises(UsageError, match=r"Did you mean '(hidden|left)'"):
        read(two_signatures(), **options)


def test_every_output_gets_a_tensor_of_its_own_with_its_name():
    b = Builder()
    x = b.input("x", TensorType(DType.FLOAT32, (2,)))
    y = b.add(ops.Neg(), x, name="inner")
    outputs = {"same": x, "once": y, "twice": y, "fixed": b.constant([1.0, 2.0])}
    data = write_tflite(Model((b.finish(outputs),)))
    assert [port["name"] for port in interpreter(data).get_output_details()] == list(outputs)
    assert_array_equal(run(data, np.float32([3, 4])), [[3, 4], [-3, -4], [-3, -4], [1, 2]])


def flattening(batch_from_shape=True, signature=(-1, 2, 3)):
    f = RawFile()
    x, integers = f.input([1, 2, 3], shapeSignature=list(signature)), {"dtype": "int32"}
    shape = f.apply("SHAPE", [x], [3], tfl.ShapeOptionsT(tfl.TensorType.INT32), **integers)
    batch = f.apply("SLICE", [shape, f.constant([0]), f.constant([1])], [1], **integers)
    lengths = [batch if batch_from_shape else f.constant([1]), f.constant([6])]
    to = f.apply("CONCATENATION", lengths, [2], tfl.ConcatenationOptionsT(), **integers)
    return f.finish(f.apply("RESHAPE", [x, to], [1, 6]))


def test_an_open_batch_stays_open():
    data = write_tflite(read(flattening()).map(simplify))
    assert list(interpreter(data).get_output_details()[0]["shape_signature"]) == [-1, 6]
    assert_array_equal(*run(data, noise(5, 2, 3)), noise(5, 6))


def test_operators_that_spell_their_whole_shape_follow_an_open_batch():
    b = Builder()
    x = b.input("x", TensorType(DType.FLOAT32, (1, 2, 2, 1)))
    wide = b.add(ops.Broadcast((1, 1, 1, 3)), x)
    op = ops.TransposeConv2D(Window((2, 2), (2, 2)), (4, 4))
    large = b.add(op, wide, b.constant(noise(2, 2, 2, 3)))
    y = b.add(ops.Slice((ops.Span(), ops.Span(1), ops.Span(), ops.Span())), large, name="y")
    graph, samples = b.finish([y], open_batch=["x"]), noise(3, 2, 2, 1)
    expected = [ops.evaluate(graph, {"x": sample[None]})["y"][0] for sample in samples]
    data = write_tflite(Model((graph,)))
    assert_allclose(*run(data, samples), expected, atol=1e-6)
    assert write_tflite(read(data)) == data


def test_zeros_in_the_shape_of_an_operand_leave_the_batch_open():
    f, shape = RawFile(), {"shapeSignature": [-1, 4]}
    x = f.input([1, 4], **shape)
    zeros = f.apply("ZEROS_LIKE", [x], [1, 4], **shape)
    data = write_tflite(read(f.finish(f.apply("MAXIMUM", [x, zeros], [1, 4], **shape))))
    assert interpreter(data).get_input_details()[0]["shape_signature"][0] == -1
    assert_array_equal(*run(data, noise(5, 4)), np.maximum(noise(5, 4), 0))


def test_a_spectrum_has_the_frames_of_its_signal_though_the_file_leaves_them_open():
    f, frames = RawFile(), {"shapeSignature": [-1, -1, 5]}
    x = f.input([1, 3, 1, 8], shapeSignature=[-1, 3, 1, 8])
    wide = {"dtype": "complex64", "shapeSignature": [-1, -1, 1, 5]}
    y = f.apply("RFFT2D", [x, f.constant([1, 8])], [1, 1, 1, 5], **wide)
    y = f.apply("SQUEEZE", [y], [1, 1, 5], tfl.SqueezeOptionsT([-2]), dtype="complex64", **frames)
    model = read(f.finish(f.apply("COMPLEX_ABS", [y], [1, 1, 5], **frames)))
    assert [y.type for y in model.graph().outputs.values()] == [
        TensorType(DType.FLOAT32, (1, 3, 5))
    ]
    signal = noise(2, 3, 1, 8)
    assert_allclose(*run(write_tflite(model), signal), abs(np.fft.rfft(signal[:, :, 0])), atol=1e-5)


def test_a_batch_that_only_claims_to_be_open_is_fixed_with_a_warning():
    with collect_remarks() as remarks:
        assert not read(flattening(batch_from_shape=False)).graph().open_batch
    assert "fixed at 1" in remarks.warnings[0]


def test_input_shape_fixes_the_batch():
    graph = read(flattening(), input_shape={"x": (4, 2, 3)}).graph()
    assert ([y.shape for y in graph.outputs.values()], graph.open_batch) == ([(4, 6)], set())


def test_other_open_dimensions_must_be_given():
    f = RawFile()
    data = f.finish(f.apply("ABS", [f.input([1, 1, 3], shapeSignature=[-1, -1, 3])], [1, 1, 3]))
    with pytest.raises(ModelError, match=r"--input-shape x=1,\?,3"):
        read(data)
    assert read(data, input_shape={"x": (1, 9, 3)}).graph().nodes[0].output.shape == (1, 9, 3)


def test_resizing_what_was_not_open_gets_a_warning():
    with collect_remarks() as remarks:
        read(flattening(), input_shape={"x": (1, 3, 2)})
    assert "exported for x of [1, 2, 3]" in remarks.warnings[0]


def with_metadata(**entries):
    f = RawFile()
    f.model.metadata = [tfl.MetadataT(name, f.buffer(data)) for name, data in entries.items()]
    return f.finish(f.apply("NEG", [f.apply("ABS", [f.input([2])], [2], name="inner")], [2]))


def test_metadata_is_kept_while_it_is_true():
    kept = {"TFLITE_METADATA": b"ports", "licence": b"mine"}
    data = with_metadata(**kept, min_runtime_version=b"9.9.9", OfflineMemoryAllocation=b"offsets")
    runtime = {"min_runtime_version": b"1.13.0".ljust(16, b"\0")}
    assert read(write_tflite(read(data))).metadata == kept | runtime
    assert "TFLITE_METADATA" not in read(data, outputs=("inner",)).metadata


def test_appended_labels_survive():
    stream = io.BytesIO(with_metadata())
    with zipfile.ZipFile(stream, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    data = write_tflite(read(stream.getvalue()))
    assert zipfile.ZipFile(io.BytesIO(data)).read("labels.txt") == b"cat\ndog\n"
    assert_array_equal(*run(data, np.float32([1, -2])), [-1, -2])


def test_old_operator_codes_and_outside_buffers_are_read():
    f = RawFile()
    data = f.finish(f.apply("MUL", [f.input([2]), f.constant([0, 0], "float32")], [2]))
    file = unpacked(data)
    file.operatorCodes[0].builtinCode = 0
    file.buffers[1] = tfl.BufferT(offset=2049, size=8)
    data = packed(file).ljust(2049, b"\0") + np.float32([3, 5]).tobytes()
    inlined = write_tflite(read(data))
    assert not any(each.offset for each in unpacked(inlined).buffers)
    assert_array_equal(*run(inlined, np.float32([2, 2])), [6, 10])
    with pytest.raises(ModelError, match=r"net\.tflite: it is cut off"):
        read(data[:-1])
