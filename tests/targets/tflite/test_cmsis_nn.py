"""What CMSIS-NN cannot run is rewritten, and the integers stay those of the portable kernels."""

import pytest
from numpy.testing import assert_array_equal

from requant import ops
from requant.formats.tflite import read_tflite, write_tflite
from requant.ir import DType, Model
from requant.numerics.windows import Window
from requant.targets.base import WriteOptions
from requant.targets.tflite import MICRO
from requant.targets.tflite.limits import MICRO_LIMITS
from requant.targets.tflite.runtimes import MICRO_LIBRARY
from tests.helpers.needs import need_package
from tests.helpers.quantizing import Net, noise, quantize
from tests.helpers.rewriting import names
from tests.helpers.tosa import any_codes

INT16 = {"activations": DType.INT16}
ROW = Window((1, 5), (1, 2))
DENSE = ["Reshape", "FullyConnected", "Reshape"]
RELU_THAT_CLIPS = {"symmetric": True}

CASES = {
    "int16_dense": (
        ops.FullyConnected(), (2, 6), (5, 6), INT16, ["Reshape", "Conv2D", "Reshape"]
    ),
    "deep_dense": (ops.FullyConnected(keep_dims=True), (1, 2, 2, 2, 3), (5, 3), {}, DENSE),
    "dense_of_one_scale": (
        ops.FullyConnected(keep_dims=True), (1, 3, 8), (5, 8), {"per_tensor": True}, DENSE
    ),
    "int16_groups": (
        ops.Conv2D(Window((2, 2))), (1, 3, 3, 4), (6, 2, 2, 2), INT16,
        ["Split", "Conv2D", "Conv2D", "Concat"],
    ),
    "row_with_a_rest": (ops.Conv2D(ROW), (1, 1, 12, 2), (3, 1, 5, 2), {}, ["Slice", "Conv2D"]),
    "padded_row": (
        ops.Conv2D(ROW.same((1, 12))), (1, 1, 12, 2), (3, 1, 5, 2), {}, ["Pad", "Conv2D"]
    ),
    "whole_row": (ops.Conv2D(ROW), (1, 1, 11, 2), (3, 1, 5, 2), {}, ["Conv2D"]),
    "transposed_relu": (
        ops.TransposeConv2D(Window((2, 2), (2, 2)), (4, 4), activation=ops.RELU),
        (1, 2, 2, 2), (3, 2, 2, 2), RELU_THAT_CLIPS, ["TransposeConv2D", "Clamp"],
    ),
    "transposed_short": (
        ops.TransposeConv2D(Window((2, 2), (3, 3)), (5, 5)), (1, 2, 2, 2), (3, 2, 2, 2), {},
        ["TransposeConv2D", "Slice"],
    ),
    "transposed_long": (
        ops.TransposeConv2D(Window((3, 3), (2, 2)), (6, 6)), (1, 2, 2, 2), (3, 3, 3, 2), {},
        ["Pad", "TransposeConv2D", "Slice"],
    ),
}  # fmt: skip


def layer(op, shape, weights):
    b = Net()
    return b.finish([b.add(op, b.real("x", *shape), b.normal(*weights), name="y")])


@pytest.mark.parametrize("name", CASES)
def test_converting_for_micro_cures_it_exactly(name):
    need_package(MICRO_LIBRARY.package)
    op, shape, weights, options, expected = CASES[name]
    source = layer(op, shape, weights)
    graph = quantize(source, noise(source), **options).graph
    cured = MICRO.write(Model((graph,)), WriteOptions())
    assert names(read_tflite(cured).graph()) == expected
    before, after = (
        MICRO_LIBRARY.load(data, graph).run(any_codes(graph))
        for data in (write_tflite(Model((graph,))), cured)
    )
    assert_array_equal(after["y"], before["y"])


def test_an_int16_dense_layer_is_given_one_weight_scale():
    source = layer(ops.FullyConnected(), (1, 6), (5, 6))
    (node,) = quantize(source, noise(source), MICRO.description, **INT16).graph.nodes
    assert len(node.inputs[1].quantization.scales) == 1


@pytest.mark.parametrize(
    "op",
    [ops.Pad(((1, 0),) * 5), ops.Transpose((4, 2, 0, 3, 1)), ops.Maximum(), ops.BatchMatMul()],
    ids=lambda op: op.name,
)
def test_five_dimensions_become_four(op):
    b = Net()
    x = b.real("x", 2, 2, 2, 2, 2)
    y = b.add(op, *[x] * (1 if isinstance(op, ops.Movement) else 2))
    legal = MICRO_LIMITS.legalize(b.finish([y]), DType.INT8)
    assert max(node.input.rank for node in legal.nodes if node.op.name == op.name) <= 4
