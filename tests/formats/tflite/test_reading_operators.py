"""The operators that have no twin in the IR, each against LiteRT on the file as it came."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from requant import ops
from requant.formats.tflite import read_tflite, write_tflite
from tests.helpers.tflite_files import RawFile, noise, operators, run, tfl

X = noise(3, 1, 4, 5) * 4


def check(data, *inputs, delegate=False):
    graph = read_tflite(data).graph()
    assert not any(isinstance(node.op, ops.Opaque) for node in graph.nodes)
    ours = ops.evaluate(graph, dict(zip(graph.inputs, inputs, strict=True)))
    for mine, theirs in zip(ours.values(), run(data, *inputs, delegate=delegate), strict=True):
        assert_allclose(mine, theirs, atol=1e-4, strict=True)


def _fake_quant(low, high, bits):
    return "FAKE_QUANT", ["x"], tfl.FakeQuantOptionsT(low, high, bits)


@pytest.mark.parametrize(
    ("kind", "operands", "options"),
    [
        ("RESHAPE", ["x"], tfl.ReshapeOptionsT([-1, 10])),
        ("SQUEEZE", ["x"], tfl.SqueezeOptionsT()),
        ("SQUEEZE", ["x"], tfl.SqueezeOptionsT([-3])),
        ("EXPAND_DIMS", ["x", -1], None),
        ("PACK", ["x", "x"], tfl.PackOptionsT(2, -2)),
        ("SLICE", ["x", [1, 0, 1, 0], [-1, 1, 2, -1]], None),
        ("REVERSE_V2", ["x", [2]], None),
        ("MEAN", ["x", [-1, 3, 0]], tfl.ReducerOptionsT()),
        ("CONCATENATION", ["x", "x"], tfl.ConcatenationOptionsT(-1)),
        ("ADD_N", ["x", "x", "x"], None),
        ("POW", ["x", np.float32(2)], None),
        ("POW", ["x", np.float32(3)], None),
        ("SELECT", [np.array([True, False, True]), "x", -X], None),
        ("EMBEDDING_LOOKUP", [[2, 0], "x"], None),
        ("GATHER_ND", ["x", [[[2, 0, 1], [0, 0, 3]]]], None),
        ("SCATTER_ND", [[[4], [1], [4]], "x", [5, 1, 4, 5]], None),
        ("DYNAMIC_UPDATE_SLICE", [np.ones((4, 2, 6, 5), np.float32), "x", [3, 0, 1, 0]], None),
        ("RELU_0_TO_1", ["x"], None),
        ("RELU_N1_TO_1", ["x"], None),
        ("ZEROS_LIKE", ["x"], None),
        _fake_quant(-1.3, 2.9, 8),
        _fake_quant(0.5, 2.0, 4),
        _fake_quant(-1.0, 1.0, 12),
    ],
)
def test_one_result(kind, operands, options):
    f = RawFile()
    x = f.input(X.shape)
    indices = [
        x if isinstance(each, str) else f.constant(each, str(getattr(each, "dtype", "int32")))
        for each in operands
    ]
    check(f.finish(f.apply(kind, indices, options=options)), X)


def test_several_results():
    f = RawFile()
    x, results = f.input(X.shape), [f.tensor(()) for _ in range(8)]
    f.operator("UNPACK", [x], results[:3], tfl.UnpackOptionsT(3, 0))
    f.operator("SPLIT", [f.constant(-2), x], results[3:5], tfl.SplitOptionsT(2))
    lengths = f.constant([1, -1, 2])
    f.operator("SPLIT_V", [x, lengths, f.constant(-1)], results[5:], tfl.SplitVOptionsT(3))
    check(f.finish(*results), X)


_BOUND = st.none() | st.integers(-6, 6)
_SLICES = st.builds(slice, _BOUND, _BOUND, st.sampled_from([1, 2, -1, -3]))
_INDEX = st.lists(_SLICES | st.sampled_from([0, -1, None, ...]), min_size=1, max_size=4).filter(
    lambda index: index.count(...) <= 1 and index.count(None) <= 1
)


@settings(max_examples=60)
@given(_INDEX)
def test_strided_slice_is_python_indexing(index):
    def mask(holds):
        return sum(1 << i for i, each in enumerate(index) if holds(each))

    slices = [each if isinstance(each, slice) else slice(0, 0, 1) for each in index]
    starts = [
        each if isinstance(each, int) else s.start or 0
        for each, s in zip(index, slices, strict=True)
    ]
    bounds = (starts, [s.stop or 0 for s in slices], [s.step for s in slices])
    options = tfl.StridedSliceOptionsT(
        beginMask=mask(lambda each: isinstance(each, slice) and each.start is None),
        endMask=mask(lambda each: isinstance(each, slice) and each.stop is None),
        ellipsisMask=mask(lambda each: each is ...),
        newAxisMask=mask(lambda each: each is None),
        shrinkAxisMask=mask(lambda each: isinstance(each, int)),
    )
    f = RawFile()
    operands = [f.input(X.shape), *map(f.constant, bounds)]
    model = read_tflite(f.finish(f.apply("STRIDED_SLICE", operands, options=options)))
    expected = X[tuple(index)]
    assert_array_equal(*ops.evaluate(model.graph(), {"x": X}).values(), expected, strict=True)
    if expected.size:
        assert_array_equal(*run(write_tflite(model), X), expected, strict=True)


def test_shape_arithmetic_is_folded():
    f = RawFile()
    x, integers = f.input(X.shape), {"dtype": "int32"}
    shape = f.apply("SHAPE", [x], [4], tfl.ShapeOptionsT(tfl.TensorType.INT32), **integers)
    size = f.apply("REDUCE_PROD", [shape, f.constant([0])], (), tfl.ReducerOptionsT(), **integers)
    half = f.apply("FLOOR_DIV", [size, f.constant(2)], **integers)
    to = f.apply("PACK", [half, f.constant(2)], [2], tfl.PackOptionsT(2), **integers)
    data = f.finish(f.apply("RESHAPE", [x, to]))
    assert [node.op for node in read_tflite(data).graph().nodes] == [ops.Reshape((30, 2))]
    check(data, X)


@pytest.mark.parametrize(
    ("padding", "kernel", "size"), [(1, 2, 8), (1, 4, 8), (1, 3, 8), (2, 3, 9)]
)
def test_mediapipe_transposed_convolution_becomes_the_builtin(padding, kernel, size):
    f = RawFile()
    x, result = f.input([1, 4, 4, 3]), f.tensor([1, size, size, 2])
    parameters = [f.constant(noise(2, kernel, kernel, 3), "float32"), f.constant([1, 2], "float32")]
    options = list(struct.pack("<3i", padding, 2, 2))
    f.operator("Convolution2DTransposeBias", [x, *parameters], [result], customOptions=options)
    data = f.finish(result)
    check(data, noise(1, 4, 4, 3), delegate=True)
    assert operators(write_tflite(read_tflite(data))) == [("TRANSPOSE_CONV", 3)]


def test_block_sparse_weights():
    def level(size=0, segments=None, indices=None):
        if segments is None:
            return tfl.DimensionMetadataT(tfl.DimensionType.DENSE, size)
        kind = tfl.SparseIndexVector.Int32Vector
        vectors = (kind, tfl.Int32VectorT(segments), kind, tfl.Int32VectorT(indices))
        return tfl.DimensionMetadataT(tfl.DimensionType.SPARSE_CSR, 0, *vectors)

    levels = [level(2), level(segments=[0, 2, 3], indices=[0, 2, 1]), level(2), level(2)]
    f = RawFile()
    sparse = f.tensor(
        [4, 6],
        buffer=f.buffer(noise(12).tobytes()),
        sparsity=tfl.SparsityParametersT([0, 1, 2, 3], [0, 1], levels),
    )
    dense = f.apply("DENSIFY", [sparse], [4, 6])
    check(f.finish(f.apply("ADD", [f.input([4, 6]), dense], [4, 6])), noise(4, 6))


def test_the_shifting_int16_add_is_left_to_the_runtime():
    f = RawFile()
    x, y = f.input([64], "int16", scale=2**-8), f.input([64], "int16", "y", scale=2**-10)
    data = f.finish(f.apply("ADD", [x, y], [64], tfl.AddOptionsT(), dtype="int16", scale=2**-8))
    model, codes = read_tflite(data), np.arange(-32, 32, dtype=np.int16)
    assert isinstance(model.graph().nodes[0].op, ops.Opaque)
    assert_array_equal(run(write_tflite(model), codes, codes), run(data, codes, codes))


def test_top_k():
    f = RawFile()
    results = f.tensor([3, 1, 4, 2]), f.tensor([3, 1, 4, 2], "int32")
    f.operator("TOPK_V2", [f.input(X.shape), f.constant(2)], list(results))
    check(f.finish(*results), X.round())


@pytest.mark.parametrize("padding", [tfl.Padding.SAME, tfl.Padding.VALID])
def test_convolution_of_a_volume(padding):
    f, x = RawFile(), noise(2, 6, 5, 7, 3)
    parameters = f.constant(noise(3, 2, 3, 3, 4), "float32"), f.constant(noise(4), "float32")
    options = tfl.Conv3DOptionsT(
        padding, strideD=2, strideW=2, strideH=1, fusedActivationFunction=1
    )
    check(f.finish(f.apply("CONV_3D", [f.input(x.shape), *parameters], [], options)), x)
