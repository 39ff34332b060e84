"""Damaged and outsized files get a message that names the file or the layer, and soon."""

import io
import random
import zipfile

import numpy as np
import pytest

from requant.formats.tflite import read_tflite, write_tflite
from requant.passes import simplify
from requant.support.errors import ModelError
from tests.helpers.tflite_files import RawFile, noise, packed, tfl, unpacked


def convolution():
    f = RawFile()
    x, weights = f.input([1, 4, 4, 2]), f.constant(noise(3, 2, 2, 2), "float32", name="weights")
    options = tfl.Conv2DOptionsT(strideW=1, strideH=1)
    y = f.apply(
        "CONV_2D",
        [x, weights, f.constant([1, 2, 3], "float32")],
        [1, 4, 4, 3],
        options,
        name="conv",
    )
    return f.finish(f.apply("MEAN", [y, f.constant([1, 2])], [1, 3], name="mean"))


def _tensor(index):
    return lambda file: file.subgraphs[0].tensors[index]


def _operator(index):
    return lambda file: file.subgraphs[0].operators[index]


@pytest.mark.parametrize(
    ("table", "field", "value", "message"),
    [
        (lambda file: file, "subgraphs", [], "holds no graph"),
        (_operator(0), "opcodeIndex", 9, "operator code 9"),
        (_operator(0), "inputs", [0, 77, 2], "tensor 77"),
        (_operator(0), "inputs", [0], "conv .*: it lacks operand 1"),
        (_operator(0), "inputs", [5, 1, 2], "conv .*: nothing computes 'mean'"),
        (
            _operator(0),
            "builtinOptions",
            tfl.Conv2DOptionsT(),
            "conv .*: its window .* is impossible",
        ),
        (_operator(1), "inputs", [3, 4, 4], "mean .*: it cannot take 3 operands"),
        (_tensor(1), "buffer", 40, "buffer 40"),
        (_tensor(1), "shape", [3, 2, 2, 3], "weights: .* holds only 96 bytes"),
        (_tensor(1), "externalBuffer", 1, "another file"),
        (_tensor(0), "shape", [1, 2**20, 2**20, 2], "x: .* over the limit"),
        (_tensor(0), "shape", [1] * 9, "x: its rank of 9 is over the limit"),
        (_tensor(0), "shape", [1, -4, 4, 2], "x: .* negative length"),
        (_tensor(3), "type", tfl.TensorType.INT8, "conv .*: it mixes float32 and int8"),
        (_tensor(2), "type", tfl.TensorType.INT32, "conv .*: its bias does not suit float32"),
    ],
)
def test_each_fault_is_named(table, field, value, message):
    file = unpacked(convolution())
    setattr(table(file), field, value)
    with pytest.raises(ModelError, match=message):
        read_tflite(packed(file), "net.tflite")


def reciprocal_root(scale):
    f = RawFile()
    x = f.input([3], "int16", scale=scale)
    return f.finish(f.apply("RSQRT", [x], [3], dtype="int16", scale=1))


@pytest.mark.parametrize(("scale", "message"), [(None, "should have a scale"), (np.nan, "finite")])
def test_an_integer_kernel_needs_a_scale(scale, message):
    with pytest.raises(ModelError, match=f"x.*{message}"):
        read_tflite(reciprocal_root(scale))


def test_a_scale_of_zero_is_read():
    assert read_tflite(reciprocal_root(0.0)).graph().inputs["x"].scale == 0


def test_a_file_that_is_cut_off_anywhere_is_refused():
    data = convolution()
    for length in range(0, len(data) - 8, 7):
        with pytest.raises(ModelError, match=r"^net\.tflite: "):
            read_tflite(data[:length], "net.tflite")


def test_damaged_bytes_give_a_model_or_a_message():
    data, rng, refused = convolution(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        try:
            write_tflite(read_tflite(bytes(damaged)).map(simplify))
        except ModelError:
            refused += 1
    assert 50 < refused < 250


def test_tables_that_are_shared_many_times_over_are_refused_before_they_are_unpacked():
    class Shared:
        def __init__(self, table):
            self.table, self.offset = table, None

        def Pack(self, builder):  # noqa: N802
            self.offset = self.offset or self.table.Pack(builder)
            return self.offset

    subgraph = tfl.SubGraphT(tensors=[Shared(tfl.TensorT())] * 3000)
    with pytest.raises(ModelError, match="tensors and operators"):
        read_tflite(packed(tfl.ModelT(3, subgraphs=[Shared(subgraph)] * 3000)))


def test_attachments_are_measured_before_they_are_unpacked():
    stream = io.BytesIO(convolution())
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr("labels.txt", "cat")
        archive.infolist()[0].file_size = 2**31 - 2
    with pytest.raises(ModelError, match="attached files are over the limit"):
        read_tflite(stream.getvalue())


def test_a_huge_constant_broadcast_is_not_folded():
    f = RawFile()
    filled = f.apply("FILL", [f.constant([2**14, 2**14]), f.constant(1, "float32")])
    graph = simplify(read_tflite(f.finish(f.apply("ADD", [f.input([1]), filled]))).graph())
    assert [node.op.name for node in graph.nodes] == ["Broadcast", "Add"]
