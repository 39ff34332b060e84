"""Primitives in forms that TOSA lacks still give the same codes on the reference model."""

import numpy as np
import pytest

from requant import ops, prims
from requant.formats.tosa import to_mlir
from requant.ir import Builder, DType, TensorType
from requant.lowering.term import Term
from requant.numerics.rounding import Rounding
from requant.numerics.tables import all_codes
from requant.numerics.windows import Window
from requant.prims import Fold, Function
from requant.targets.tosa.compiler import compile_graph
from requant.targets.tosa.cures import slopes_fit
from tests.helpers.needs import need_package
from tests.helpers.tosa import assert_exact_in_tosa, assert_valid_mlir, graph_of, rescaled

need_package("tosa_tools")

BOOL, INT8, UINT8, INT16, INT32, INT64 = map(
    DType, ["bool", "int8", "uint8", "int16", "int32", "int64"]
)
SINGLE, DOUBLE = Rounding.SINGLE, Rounding.DOUBLE
ROWS, PICTURE = (40, 3), (1, 7, 6, 4)


def drawn(x, dtype, *shape):
    rng = np.random.default_rng(len(shape))
    return x.constant(rng.integers(dtype.lowest, dtype.highest, shape, endpoint=True), dtype)


def convolved(x, op, *shape):
    channels = shape[3 if isinstance(op, prims.DepthwiseConv) else 0]
    bias = drawn(x, INT16, channels).to(op.accumulator)
    return x.apply(op, drawn(x, INT8, *shape), bias)


def transposed(window, size):
    op = prims.TransposeConv(window, size, x_zero=3, weight_zero=-5)
    return lambda x: convolved(x, op, 2, *window.kernel, 4)


def grouped_int16(x):
    total = convolved(x, prims.Conv(Window((2, 2)), accumulator=INT64), 4, 2, 2, 2)
    return rescaled(total, SINGLE, INT16, [20000, 30000, 17000, 0], [24, 25, 23, 15])


def sliced(*spans):
    return lambda x: x.apply(ops.Slice(tuple(ops.Span(*span) for span in spans)))


def combined(function):
    return lambda a, b: a.apply(prims.Combine(function), b)


# fmt: off
FORMULAS = {
    "rescale up": (lambda x: rescaled(x, DOUBLE, INT8, 2**30 + 12345, 20), (INT32, ROWS)),
    "rescale some channels up": (
        lambda x: rescaled(x >> 14, DOUBLE, INT16, [2**31 - 1, 2**30 + 7, 0], [12, 36, 31]),
        (INT32, ROWS)),
    "rescale up to int32": (lambda x: rescaled(x, DOUBLE, INT32, 2**30 + 5, 15), (INT16, ROWS)),
    "rescale by a short multiplier": (lambda x: rescaled(x, SINGLE, INT16, 3, 18), (INT32, ROWS)),
    "rescale with int16 zero points": (
        lambda x: rescaled(x, DOUBLE, INT16, 2**30, 32, x_zero=-700, zero=31000), (INT16, ROWS)),
    "rescale by negative multipliers": (
        lambda x: rescaled(x, DOUBLE, INT8, [-2**30, 2**30, -2**31 + 9], [33, 33, 32], x_zero=5),
        (INT8, ROWS)),
    "rescale uint8 to int32": (
        lambda x: rescaled(x, SINGLE, INT32, 2**30, 20, x_zero=200), (UINT8, ROWS)),
    "rescale int32 to uint8": (
        lambda x: rescaled(x, DOUBLE, UINT8, 2**30, 53, zero=130), (INT32, ROWS)),
    "uint16": (lambda x: x.clip(100, 60000), (DType.UINT16, ROWS)),
    "casts of uint8": (lambda x: (x.to(INT32) * 3).to(UINT8).to(INT16), (UINT8, ROWS)),
    "sum of uint8": (lambda x: (x + x).reduce(Fold.SUM, 0), (UINT8, ROWS)),
    "uint8 indices": (lambda x: drawn(x, INT16, 256).apply(ops.Gather(0), x), (UINT8, ROWS)),
    "shift left": (combined(Function.SHIFT_LEFT), (INT32, ROWS), (INT32, ROWS)),
    "shift right": (combined(Function.ROUNDING_SHIFT_RIGHT), (INT16, ROWS), (INT16, (3,))),
    "shift of uint8": (combined(Function.SHIFT_RIGHT), (UINT8, ROWS), (UINT8, ROWS)),
    "wrapping to uint8": (lambda x: x.to(UINT8), (INT32, ROWS)),
    "divide": (lambda a, b: a.divide(b >> 6), (INT8, ROWS), (INT8, ROWS)),
    "truths": (lambda a, b: ((a & b) ^ (a > b)).where(a, b), (BOOL, ROWS), (BOOL, (3,))),
    "scalars": (lambda a, b: (a * b).maximum(3), (INT16, ()), (INT16, ())),
    "to a scalar": (lambda x: x.reduce(Fold.ARGMAX).reshape(()), (INT8, (9,))),
    "argmax of int32": (lambda x: (x >> 29).reduce(Fold.ARGMAX, 0), (INT32, ROWS)),
    "strided slice": (sliced((), (6, 0, -2), (1, None, 3), (None, None, -1)), (INT8, PICTURE)),
    "reversal": (sliced((None, None, -1), (None, None, -1)), (INT16, ROWS)),
    "gather of truths": (lambda x: x.take(np.array([2, 0]), 1), (BOOL, ROWS)),
    "enlargement": (lambda x: x.take(np.arange(6).repeat(3), 2), (INT8, PICTURE)),
    "long concatenation": (lambda x: x.apply(ops.Concat(1), *[x] * 130), (INT8, ROWS)),
    "empty part": (lambda x: x.apply(ops.Concat(0), x.like(np.zeros((0, 3)))), (INT8, ROWS)),
    "unreached rows": (
        lambda x: x.apply(prims.WindowMax(Window((2, 3), (3, 2), padding=((0, 0), (1, 2))))),
        (INT8, PICTURE)),
    "only padding": (
        lambda x: convolved(x, prims.Conv(Window((1, 1), (1, 9), padding=((0, 0), (2, 0))),
                                          x_zero=9), 2, 1, 1, 4),
        (INT8, PICTURE)),
    "large average": (
        lambda x: x.apply(prims.WindowAverage(Window((130, 130)))), (INT16, (1, 130, 130, 2))),
    "groups": (lambda x: convolved(x, prims.Conv(Window((2, 2))), 6, 2, 2, 2), (INT8, PICTURE)),
    "groups of one": (
        lambda x: convolved(x, prims.Conv(Window((2, 2))), 8, 2, 2, 1), (INT8, PICTURE)),
    "groups of int16": (grouped_int16, (INT16, PICTURE)),
    "dilated transposed": (
        transposed(Window((2, 3), (2, 1), (3, 2), ((1, 0), (2, 0))), (15, 8)), (INT8, PICTURE)),
    "transposed, cut deep": (
        transposed(Window((2, 2), (2, 2), padding=((3, 0), (0, 0))), (5, 4)), (INT8, PICTURE)),
    "transposed, grown": (transposed(Window((1, 1), (2, 2)), (14, 12)), (INT8, PICTURE)),
}
# fmt: on


@pytest.mark.parametrize("name", FORMULAS)
def test_formula_is_exact(name):
    assert_exact_in_tosa(graph_of(*FORMULAS[name]))


def test_mlir_of_every_formula_is_valid():
    graphs = (graph_of(*formula) for formula in FORMULAS.values())
    assert_valid_mlir(*(to_mlir(compile_graph(graph)) for graph in graphs))


def on_every_code(formula, dtype):
    codes = all_codes(dtype)
    program = assert_exact_in_tosa(graph_of(formula, (dtype, codes.shape)), {"x0": codes[None]})
    return [each.inputs[1].array for each in program.operators if each.kind == "TABLE"]


@pytest.mark.parametrize("entries", [INT8, UINT8, INT16, INT32], ids=str)
@pytest.mark.parametrize("codes", [INT8, UINT8, INT16], ids=str)
def test_any_table_is_exact(codes, entries):
    on_every_code(lambda x: x.look_up(drawn(x, entries, 2**codes.bits).data), codes)


def test_a_32_bit_table_is_an_upper_and_a_lower_one():
    entries = np.round(np.exp(np.linspace(-9, 0, 256)) * (2**31 - 1)).astype(np.int32)
    lower, upper = on_every_code(lambda x: x.look_up(entries), INT8)
    assert upper[:512:2].tolist() == (entries >> 16).tolist()
    assert lower[:512:2].tolist() == ((entries & 0xFFFF) - 0x8000).tolist()


def test_a_32_bit_table_that_is_too_steep_is_split_further():
    entries = np.tile(np.array([-(2**31), 2**31 - 1], np.int32), 128)
    tables = on_every_code(lambda x: x.look_up(entries), INT8)
    assert len(tables) == 3
    assert all(map(slopes_fit, tables))


def test_an_interpolation_that_is_too_steep_becomes_a_gather():
    table = np.resize(np.array([-30000, 30000], np.int16), 513)
    assert on_every_code(lambda x: x.apply(prims.Interpolate(), x.like(table)), INT16) == []


def test_int64_indices_become_int32():
    b = Builder()
    table = Term(b, b.input("table", TensorType(INT8, ROWS)))
    indices = Term(b, b.input("indices", TensorType(INT64, (5,))))
    best = b.add(ops.ArgMax(1, INT64), table.apply(ops.Gather(0), indices).value())
    batch = {"table": drawn(table, INT8, 1, *ROWS).data, "indices": np.array([[3, 39, 0, 3, 7]])}
    program = assert_exact_in_tosa(b.finish({"best": best}), batch)
    assert {str(each.element) for each in (program.inputs[1], *program.outputs)} == {"int32"}
