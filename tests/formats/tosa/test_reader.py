"""Reading TOSA that requant would not have written: other tools' operators, and damaged files."""

from dataclasses import replace

import numpy as np
import pytest

from requant.formats.tosa import Program, read_tosa, to_flatbuffer
from requant.formats.tosa.program import (
    Element,
    NanMode,
    Operator,
    ResizeMode,
    RoundingMode,
    Tensor,
)
from requant.ir import verify
from requant.options import ReadOptions
from requant.support.errors import ModelError, RequantError, UnsupportedError, UsageError
from requant.targets.tosa.compiler import compile_graph
from requant.targets.tosa.verify import run_reference
from tests.helpers.cases import BY_NAME
from tests.helpers.cases_integer import integer_graph
from tests.helpers.needs import need_package
from tests.helpers.tosa import any_codes, assert_same, compute

need_package("tosa_tools")

BOOL, I4, I8, I16, I32, I48, SHAPE = Element
PICTURE = (1, 5, 4, 3)


def given(element, shape=PICTURE, name="x"):
    return Tensor(name, element, shape)


def fixed(element, values):
    data = np.asarray(values, element.dtype.numpy)
    return Tensor(f"{element} {data.tolist()}"[:60], element, data.shape, data)


def drawn(element, *shape):
    dtype = element.dtype
    return fixed(element, np.random.default_rng(0).integers(dtype.lowest, dtype.highest, shape))


def operator(kind, inputs, element, shape=PICTURE, name="y", **attributes):
    usual = {"nan_mode": NanMode.PROPAGATE, "local_bound": False, "acc_type": I32}
    return Operator(kind, tuple(inputs), Tensor(name, element, shape), usual | attributes, name)


def program(*operators):
    made = {each.output for each in operators}
    operands = dict.fromkeys(tensor for each in operators for tensor in each.inputs)
    inputs = tuple(tensor for tensor in operands if tensor.data is None and tensor not in made)
    return Program(inputs, operators, (operators[-1].output,))


def read(*operators, **options):
    return read_tosa(to_flatbuffer(program(*operators)), "m.tosa", ReadOptions(**options)).graph()


def resize(mode, element, shape, scale, offset, border):
    shapes = (fixed(SHAPE, each) for each in (scale, offset, border))
    return operator("RESIZE", [given(I8), *shapes], element, shape, mode=mode)


ZEROS = fixed(I8, [-7]), fixed(I8, [11])
UNIT = {"stride": (1, 1), "dilation": (1, 1), "pad": (0, 0, 0, 0)}
TRANSPOSED = operator(
    "TRANSPOSE", [drawn(I8, 2, 3, 1, 1)], I8, (2, 1, 1, 3), "w", perms=(0, 2, 3, 1)
)
WIDENED = operator("CAST", [given(I16)], I32, name="wide")

# fmt: off
FOREIGN = {
    "abs": [WIDENED, operator("ABS", [WIDENED.output], I32)],
    "negate": [operator("NEGATE", [given(I8), *ZEROS], I8)],
    "not": [operator("BITWISE_NOT", [given(I16)], I16)],
    "logical not": [operator("LOGICAL_NOT", [given(BOOL)], BOOL)],
    "logical shift": [
        operator("LOGICAL_RIGHT_SHIFT", [given(I16), fixed(I16, [[[[0, 3, 15]]]])], I16)],
    "cast to bool": [operator("CAST", [given(I8)], BOOL)],
    "any": [operator("REDUCE_ANY", [given(BOOL)], BOOL, (1, 5, 4, 1), axis=3)],
    "all": [operator("REDUCE_ALL", [given(BOOL)], BOOL, (1, 5, 4, 1), axis=3)],
    "narrow product": [operator("MUL", [given(I8), given(I8, name="z"), fixed(I8, [0])], I32)],
    "shifted product": [
        operator("MUL", [given(I32), given(I32, name="z"), fixed(I8, [40])], I32)],
    "average with zero points": [
        operator("AVG_POOL2D", [given(I8), *ZEROS], I8,
                 kernel=(2, 3), stride=(1, 1), pad=(1, 0, 1, 1))],
    "weights behind a transpose, one bias": [
        TRANSPOSED,
        operator("CONV2D", [given(I8), TRANSPOSED.output, fixed(I32, [9]), *ZEROS], I32,
                 (1, 5, 4, 2), **UNIT)],
    "transposed convolution that pads": [
        operator("TRANSPOSE_CONV2D", [given(I8), drawn(I8, 2, 2, 2, 3), fixed(I32, [9, 4]), *ZEROS],
                 I32, (1, 11, 9, 2), out_pad=(2, -1, -1, 2), stride=(2, 2))],
    "nearest": [resize(ResizeMode.NEAREST, I8, (1, 10, 6, 3), [4, 2, 6, 4], [-1, -1], [1, 1])],
    "bilinear": [resize(ResizeMode.BILINEAR, I32, (1, 10, 6, 3), [4, 2, 6, 4], [-1, -1], [1, 1])],
    "uint16": [
        operator("RESCALE", [given(I16), fixed(I16, [12345]), fixed(I8, [22]),
                             fixed(I16, [-32768]), ZEROS[0]], I8,
                 scale32=False, rounding_mode=RoundingMode.SINGLE_ROUND, per_channel=False,
                 input_unsigned=True, output_unsigned=False)],
}
# fmt: on


@pytest.mark.parametrize("name", FOREIGN)
def test_other_tools_operators_equal_the_reference_model(name):
    graph = verify(read(*FOREIGN[name]))
    batch = any_codes(graph)
    theirs = run_reference(to_flatbuffer(program(*FOREIGN[name])), graph, batch)
    assert_same(compute(graph, batch), theirs)


def test_operators_may_come_in_any_order():
    ordered = program(*FOREIGN["abs"])
    shuffled = replace(ordered, operators=ordered.operators[::-1])
    graph = read_tosa(to_flatbuffer(shuffled), "m.tosa").graph()
    assert compute(graph, {"x": np.full((1, *PICTURE), -3, np.int16)})["y"].min() == 3


def test_what_no_primitive_computes_is_refused_by_name():
    first = operator("POW", [given(I32), given(I32, name="z")], I32, name="power")
    with pytest.raises(UnsupportedError) as caught:
        read(first, operator("ADD", [first.output, fixed(I8, [1])], I32))
    assert list(map(str, caught.value.refusals)) == [
        "power (POW): no primitive computes it",
        "y (ADD): TOSA has no ADD from int32, int8 to int32",
    ]


def test_an_open_dimension_asks_for_a_shape():
    open_cast = operator("CAST", [given(I8, (-1, 4))], I32, (-1, 4))
    with pytest.raises(ModelError, match="--input-shape x=1,4"):
        read(open_cast)
    assert read(open_cast, input_shape={"x": (3, 4)}).outputs["y"].shape == (3, 4)


def test_a_graph_can_be_cut():
    assert list(read(*FOREIGN["abs"], outputs=("wide",)).outputs) == ["wide"]
    assert list(read(*FOREIGN["abs"], inputs=("wide",)).inputs) == ["wide"]
    with pytest.raises(UsageError, match="Did you mean 'wide'"):
        read(*FOREIGN["abs"], outputs=("wider",))


def test_a_wrong_declaration_is_reported():
    with pytest.raises(ModelError, match=r"m.tosa: .*y is declared int32\[2\], but is int32\[3\]"):
        read(operator("CAST", [given(I8, (3,))], I32, (2,)))


def test_a_cycle_is_reported():
    first = operator("ABS", [], I32, name="a")
    second = operator("ABS", [first.output], I32)
    with pytest.raises(ModelError, match="cycle"):
        read(replace(first, inputs=(second.output,)), second)


def test_a_damaged_file_is_read_soundly_or_refused():
    data = to_flatbuffer(compile_graph(integer_graph(BY_NAME["conv_strided_relu6"])))
    rng = np.random.default_rng(0)
    for length in range(0, len(data) - 8, 97):
        with pytest.raises(ModelError, match=r"^m\.tosa"):
            read_tosa(data[:length], "m.tosa")
    damaged = []
    for place in rng.integers(len(data), size=300):
        damaged.append(data[:place] + rng.bytes(1) + data[place + 1 :])
    refused = 0
    for each in damaged:
        try:
            verify(read_tosa(each, "m.tosa").graph())
        except RequantError:
            refused += 1
    assert 0 < refused < len(damaged)
