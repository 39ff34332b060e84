"""TOSA's integer operators as primitives. Their types have been checked; their shapes have not."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from requant import ops, prims
from requant.formats.importer import OperatorTable
from requant.formats.tosa.encode import FOLDS, FUNCTIONS
from requant.formats.tosa.profile import averages_exactly
from requant.formats.tosa.program import Operator, ResizeMode, RoundingMode
from requant.ir import Array, DType, ShapeError, expect
from requant.lowering.term import Term
from requant.numerics.rounding import Rounding
from requant.numerics.windows import Pair, Window
from requant.ops.shapes import check_axes, check_picture
from requant.prims import Fold, Function

Decoding = Callable[..., Term]
"""It takes the operator, and a term for each operand."""

DECODINGS = OperatorTable[Decoding]()
reads = DECODINGS.reads

_MAX_RESIZE = 16383
_MAX_EMPTY_TAPS = 64


def _pairs(numbers: Sequence[int], count: int) -> tuple[Pair, ...]:
    expect(len(numbers) == 2 * count, f"{list(numbers)} should be {2 * count} numbers")
    return tuple(zip(numbers[::2], numbers[1::2], strict=True))


def _pair(numbers: Sequence[int]) -> Pair:
    return _pairs(numbers, 1)[0]


def _numbers(op: Operator, operand: int) -> tuple[int, ...]:
    return tuple(op.inputs[operand].array.ravel().tolist())


def _zero_points(op: Operator) -> tuple[int, int]:
    return op.inputs[-2].array.item(), op.inputs[-1].array.item()


def _window(op: Operator, kernel: Sequence[int]) -> Window:
    attributes = {"dilation": (1, 1), "pad": (0, 0, 0, 0), **op.attributes}
    rows, columns = _pairs(attributes["pad"], 2)
    size, stride, dilation = map(_pair, (kernel, attributes["stride"], attributes["dilation"]))
    return Window(size, stride, dilation, (rows, columns))


@reads("CONV2D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D")
def _convolution(op: Operator, x: Term, weights: Term, bias: Term, *_: Term) -> Term:
    check_picture(x.shape)
    check_picture(weights.shape)
    filters, biases = weights.value().data, bias.value().data
    if filters is None or biases is None:
        raise ShapeError("its weights and bias must be constants")
    depthwise = op.kind == "DEPTHWISE_CONV2D"
    expect(filters.shape[2 if depthwise else 3] == x.shape[3], "the weights do not fit the input")
    if depthwise:
        filters = filters.reshape(1, *filters.shape[:2], -1)
    if biases.shape == (1,):
        biases = biases.repeat(filters.shape[3 if depthwise else 0])
    x_zero, weight_zero = _zero_points(op)
    common: dict[str, Any] = {
        "x_zero": x_zero,
        "weight_zero": weight_zero,
        "accumulator": bias.dtype,
    }
    window = _window(op, filters.shape[1:3])
    product: prims.Product = (prims.DepthwiseConv if depthwise else prims.Conv)(window, **common)
    if op.kind == "TRANSPOSE_CONV2D":
        window, size, (top, left) = _transposed_geometry(op, x, window)
        filters = np.pad(
            filters, ((0, 0), (top, 0), (left, 0), (0, 0)), constant_values=weight_zero
        )
        product = prims.TransposeConv(window, size, **common)
    return x.apply(product, x.constant(filters, DType.INT8), bias.like(biases))


def _transposed_geometry(op: Operator, x: Term, window: Window) -> tuple[Window, Pair, Pair]:
    """The window, the result's size, and the empty taps that stand for padding before it."""
    edges = _pairs(op.attributes["out_pad"], 2)
    axes = zip(x.shape[1:3], window.stride, window.kernel, edges, strict=True)
    rows, columns = ((n - 1) * stride + kernel + sum(edge) for n, stride, kernel, edge in axes)
    top, left = (max(before, 0) for before, _ in edges)
    expect(max(top, left) <= _MAX_EMPTY_TAPS, "it pads too far before its result")
    cut_rows, cut_columns = ((max(-before, 0), max(-after, 0)) for before, after in edges)
    kernel = (window.kernel[0] + top, window.kernel[1] + left)
    grown = Window(kernel, window.stride, padding=(cut_rows, cut_columns))
    return grown, (rows, columns), (top, left)


@reads("MATMUL")
def _matrix_product(op: Operator, a: Term, b: Term, *_: Term) -> Term:
    x_zero, weight_zero = _zero_points(op)
    accumulator = op.output.element.dtype
    return a.apply(prims.MatMul(x_zero=x_zero, weight_zero=weight_zero, accumulator=accumulator), b)


@reads("MAX_POOL2D")
def _max_pool(op: Operator, x: Term) -> Term:
    return x.apply(prims.WindowMax(_window(op, op.attributes["kernel"])))


@reads("AVG_POOL2D")
def _average_pool(op: Operator, x: Term, *_: Term) -> Term:
    average = prims.WindowAverage(_window(op, op.attributes["kernel"]))
    expect(averages_exactly(average.window, x.dtype), "its window is too large to average exactly")
    x_zero, zero = _zero_points(op)
    if not (x_zero or zero):
        return x.apply(average)
    return x.centred(x_zero).to(DType.INT16).apply(average).centred(-zero).saturate(x.dtype)


@reads("RESCALE")
def _rescale(op: Operator, x: Term, multipliers: Term, shifts: Term, *_: Term) -> Term:
    source = op.inputs[0].element.as_dtype(unsigned=op.attributes["input_unsigned"])
    to = op.output.element.as_dtype(unsigned=op.attributes["output_unsigned"])
    x_zero, zero = op.inputs[3].array.astype(source.numpy), op.inputs[4].array.astype(to.numpy)
    double = op.attributes["rounding_mode"] is RoundingMode.DOUBLE_ROUND
    shape = x.shape[-1:] if op.attributes["per_channel"] else ()
    fits = multipliers.shape == shifts.shape == (shape or (1,))
    expect(fits, "it needs one multiplier and shift, or one per channel")
    rounding = Rounding.DOUBLE if double else Rounding.SINGLE
    width = DType.INT16 if source is DType.INT64 else DType.INT32
    return x.to(source).apply(
        prims.Rescale(rounding, to, x_zero.item(), zero.item()),
        x.constant(op.inputs[1].array.reshape(shape), width),
        x.constant(op.inputs[2].array.reshape(shape), DType.INT32),
    )


@reads("CLAMP")
def _clamp(op: Operator, x: Term) -> Term:
    ends = (op.attributes[end][: x.dtype.bits // 8] for end in ("min_val", "max_val"))
    return x.clip(*(int.from_bytes(end, "little", signed=True) for end in ends))


@reads("TABLE")
def _table(op: Operator, x: Term, table: Term) -> Term:
    return x.apply(prims.Lookup() if x.dtype is DType.INT8 else prims.Interpolate(), table)


_FUNCTIONS = {kind: function for function, kind in FUNCTIONS.items()} | {
    f"LOGICAL_{function.name}": function for function in (Function.AND, Function.OR, Function.XOR)
}


@reads(*_FUNCTIONS)
def _combine(op: Operator, a: Term, b: Term) -> Term:
    return a.apply(prims.Combine(_FUNCTIONS[op.kind]), b)


@reads("MUL")
def _multiply(op: Operator, a: Term, b: Term, _: Term) -> Term:
    (shift,) = _numbers(op, 2)
    if shift == 0:
        return a.to(DType.INT32) * b.to(DType.INT32)
    if shift == 31:
        return a.times_fraction(b)
    return (a.to(DType.INT64) * b.to(DType.INT64)).shift_ties_up(shift).to(DType.INT32)


@reads("NEGATE")
def _negate(op: Operator, x: Term, *_: Term) -> Term:
    return (sum(_zero_points(op)) - x.to(DType.INT32)).saturate(x.dtype)


_FOLDS = {kind: fold for fold, kind in FOLDS.items()}
_FOLDS |= {"REDUCE_ALL": Fold.MIN, "REDUCE_ANY": Fold.MAX}


@reads(*_FOLDS)
def _reduce(op: Operator, x: Term) -> Term:
    codes = x.to(DType.INT8) if x.dtype is DType.BOOL else x
    return codes.apply(prims.Reduce(_FOLDS[op.kind], op.attributes["axis"])).to(x.dtype)


@reads("ARGMAX")
def _argmax(op: Operator, x: Term) -> Term:
    axis = op.attributes["axis"]
    return x.apply(prims.Reduce(Fold.ARGMAX, axis)).reshape(x.shape[:axis] + x.shape[axis + 1 :])


@reads("REVERSE")
def _reverse(op: Operator, x: Term) -> Term:
    check_axes(x.shape, op.attributes["axis"])
    steps = (-1 if axis == op.attributes["axis"] else 1 for axis in range(len(x.shape)))
    return x.apply(ops.Slice(tuple(ops.Span(step=step) for step in steps)))


@reads("SLICE")
def _slice(op: Operator, x: Term, starts: Term, sizes: Term) -> Term:
    expect(starts.shape == sizes.shape == (len(x.shape),), "each axis needs a start and a size")
    blocks = list(zip(_numbers(op, 1), _numbers(op, 2), x.shape, strict=True))
    inside = all(0 <= start < start + size <= length for start, size, length in blocks)
    expect(inside, "the slice does not lie inside the input")
    return x.apply(ops.Slice(tuple(ops.Span(start, start + size) for start, size, _ in blocks)))


@reads("GATHER")
def _gather(op: Operator, x: Term, indices: Term) -> Term:
    expect((len(x.shape), len(indices.shape)) == (3, 2), "values need three axes, and indices two")
    if (known := indices.value().data) is not None:
        expect(np.all((known >= 0) & (known < x.shape[1])), "an index lies outside the values")
    return x.apply(ops.Gather(1, batch_dims=1), indices)


def _shift_bits_right(op: Operator, x: Term, amounts: Term) -> Term:
    mask = (1 << x.dtype.bits) - 1
    return ((x.to(DType.INT64) & mask) >> amounts.to(DType.INT64)).to(x.dtype)


DECODINGS |= {
    "ABS": lambda op, x: abs(x),
    "ARITHMETIC_RIGHT_SHIFT": lambda op, x, by: (
        x.shift_ties_up(by) if op.attributes["round"] else x >> by
    ),
    "BITWISE_NOT": lambda op, x: x ^ -1,
    "CAST": lambda op, x: x.to(op.output.element.dtype),
    "CLZ": lambda op, x: x.leading_zeros(),
    "CONCAT": lambda op, x, *rest: x.apply(ops.Concat(op.attributes["axis"]), *rest),
    "IDENTITY": lambda op, x: x.apply(ops.Reshape(x.shape)),
    "LOGICAL_NOT": lambda op, x: x ^ True,
    "LOGICAL_RIGHT_SHIFT": _shift_bits_right,
    "PAD": lambda op, x, _, fill: x.apply(ops.Pad(_pairs(_numbers(op, 1), len(x.shape))), fill),
    "RESHAPE": lambda op, x, _: x.apply(ops.Reshape(_numbers(op, 1))),
    "SELECT": lambda op, condition, if_true, if_false: if_true.where(condition, if_false),
    "TILE": lambda op, x, _: x.apply(ops.Tile(_numbers(op, 1))),
    "TRANSPOSE": lambda op, x: x.transpose(op.attributes["perms"]),
}


class _Neighbours(NamedTuple):
    """For each output pixel along an axis: the inputs on both sides, and the second one's share."""

    first: Array
    second: Array
    share: Array


def _neighbours(length: int, scale: Pair, offset: int, border: int) -> _Neighbours:
    unit, step = scale
    expect(0 < unit <= 2**11 and 0 < step < 16 * unit, f"the scale {unit}/{step} is not allowed")
    expect(-unit <= offset < 16 * unit and border < unit, "the offset or border is not allowed")
    resized = ((length - 1) * unit - offset + border) // step + 1
    expect(1 <= resized <= _MAX_RESIZE, f"the size {resized} is not allowed")
    index, share = np.divmod(np.arange(resized) * step + offset, unit)
    return _Neighbours(index.clip(0, length - 1), (index + 1).clip(0, length - 1), share)


@reads("RESIZE")
def _resize(op: Operator, x: Term, *_: Term) -> Term:
    """One axis after the other. A bilinear result is left multiplied by both scales' numerators."""
    check_picture(x.shape)
    offsets, borders = _pair(_numbers(op, 2)), _pair(_numbers(op, 3))
    nearest = op.attributes["mode"] is ResizeMode.NEAREST
    expect(nearest == (op.output.element.dtype is x.dtype), "its mode does not give its type")
    x = x.to(op.output.element.dtype)
    scales = _pairs(_numbers(op, 1), 2)
    for axis, scale, offset, border in zip((1, 2), scales, offsets, borders, strict=True):
        first, second, share = _neighbours(x.shape[axis], scale, offset, border)
        if nearest:
            x = x.take(np.where(2 * share >= scale[0], second, first), axis)
        else:
            share = share.reshape(-1, *[1] * (3 - axis))
            x = x.take(first, axis) * (scale[0] - share) + x.take(second, axis) * share
    return x
