"""What each of the library's operators computes, in float64 with one rounding at the end.

The library's fixed-point kernels stay within a code of this.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from requant import ops
from requant.ir import Array, DType, Op, Shape, ShapeError, expect
from requant.numerics.windows import Pair, Window
from requant.targets.hexagon.graph import RANK, Operation, PaddingMode, as_4d
from requant.targets.hexagon.ranges import SIGNED_UNIT, STEPS, UNIT, MinMax

Results = Sequence[Array | MinMax]
"""A range stands for two results, its minimum and its maximum."""


class Operands:
    """A node's inputs, taken one by one in the library's order."""

    def __init__(self, node: Operation, arrays: Sequence[Array]) -> None:
        self.node = node
        self._arrays = list(reversed(arrays))

    @property
    def left(self) -> int:
        return len(self._arrays)

    @property
    def result_shape(self) -> Shape:
        return self.node.outputs[0].shape

    def array(self, dtype: DType | None = None) -> Array:
        expect(self._arrays, "it has too few inputs")
        array = self._arrays.pop()
        if dtype is not None and array.dtype != dtype.numpy:
            position = len(self.node.inputs) - self.left - 1
            raise ShapeError(f"input {position} is {array.dtype}, and must be {dtype}")
        return array

    def codes(self) -> Array:
        return self.array(DType.UINT8)

    def integers(self) -> tuple[int, ...]:
        return tuple(self.array(DType.INT32).ravel().tolist())

    def integer(self) -> int:
        return int(self.array(DType.INT32).item())

    def axis(self) -> int:
        return range(RANK)[self.integer()]

    def pairs(self) -> tuple[Pair, ...]:
        flat = self.integers()
        return tuple(zip(flat[::2], flat[1::2], strict=True))

    def real(self) -> float:
        value = float(self.array(DType.FLOAT32).item())
        expect(math.isfinite(value), "an input is not finite")
        return value

    def range(self) -> MinMax:
        low, high = self.real(), self.real()
        expect(low <= high, f"a range runs backwards, from {low} to {high}")
        return MinMax(low, high)

    def extent(self) -> Pair:
        """A stride or a pool's window: a tensor whose shape is the value."""
        _, height, width, _ = self.array().shape
        return height, width

    def window(self, kernel: Shape, stride: Pair, x: Array) -> Window:
        window = Window((kernel[0], kernel[1]), stride)
        padding = self.node.padding
        expect(
            padding in (PaddingMode.SAME, PaddingMode.VALID), "its padding must be SAME or VALID"
        )
        return window.same((x.shape[1], x.shape[2])) if padding is PaddingMode.SAME else window

    def apply(self, op: Op, *arrays: Array) -> Array:
        """`op`'s NumPy meaning, once its result is known to be the one that the node declares."""
        shape = op.shape(*(array.shape for array in arrays))
        fits = math.prod(shape) == math.prod(self.result_shape)
        expect(fits, f"it gives {list(shape)}, and declares {list(self.result_shape)}")
        return np.asarray(op.evaluate(*arrays))


_FINISH_INPUTS = 5  # A supernode's bias and two ranges. Channel scales may follow.
_TANH = MinMax.around(1 / 127, 127)


def _coded(real: Array, range: MinMax) -> Results:
    return range.encode(real), range


def _wide(real: Array, step: float) -> Results:
    return np.rint(real / step).astype(np.int32), MinMax(-step * 2**31, step * 2**31)


def _two_reals(take: Operands) -> tuple[Array, Array, MinMax, MinMax]:
    a, b, a_range, b_range = take.codes(), take.codes(), take.range(), take.range()
    return a_range.decode(a), b_range.decode(b), a_range, b_range


def _finish_supernode(take: Operands, product: Array) -> Results:
    bias = take.array(DType.INT32) * take.range().wide_step
    output = take.range()
    channel_scales = take.array(DType.FLOAT32) if take.left else np.ones(1)
    allowed = np.all((channel_scales >= 1 / 2048) & (channel_scales <= 1))
    expect(allowed, "the library rejects channel scales outside 1/2048 to 1")
    return _coded(product * channel_scales + bias, output.holding_zero())


def supernode(take: Operands) -> Results:
    x, weights, _, _ = _two_reals(take)
    op = ops.Conv2D(take.window(weights.shape, take.extent(), x))
    return _finish_supernode(take, take.apply(op, x, weights.transpose(3, 0, 1, 2)))


def reference_supernode(take: Operands) -> Results:
    """This one is exact: its 16-bit multiplier can be several codes from the ideal result."""
    x, weights, x_range, weights_range = take.codes(), take.codes(), take.range(), take.range()
    window = take.window(weights.shape, take.extent(), x)
    unit = np.float32(x_range.step) * np.float32(weights_range.step)
    bias = np.rint(take.array(DType.INT32) * (take.range().wide_step / unit))
    output = take.range()
    filters = weights.astype(np.int64) - weights_range.zero
    if take.left:
        shrinkage = 2**15 - np.rint(2**15 * take.array(DType.FLOAT32)).astype(np.int64)
        filters -= (filters * shrinkage + 2**14) >> 15
    centred = x.astype(np.float64) - x_range.zero
    total = take.apply(ops.Conv2D(window), centred, filters.transpose(3, 0, 1, 2)) + bias
    above_low = (total.astype(np.float32) - np.float32(output.low) / unit).astype(np.int64)
    multiplier = (STEPS << 16) // int((output.high - output.low) / unit + 0.5)
    return np.clip((above_low * multiplier + 2**15) >> 16, 0, STEPS).astype(np.uint8), output


def depthwise_supernode(take: Operands) -> Results:
    x, weights, _, _ = _two_reals(take)
    window = take.window(weights.shape, take.extent(), x)
    height, width = window.kernel
    has_kernel = height >= 2 and width in (3, 5, 7) and window.stride[1] <= 2
    expect(has_kernel, f"the library has no depthwise kernel for {window}")
    is_faulty = (width, window.stride[1]) == (5, 2) and take.left > _FINISH_INPUTS
    expect(not is_faulty or x.shape[3] <= 32, "the library gets channels from 32 on wrong")
    filters = weights.reshape(1, height, width, -1)
    return _finish_supernode(take, take.apply(ops.DepthwiseConv2D(window), x, filters))


def transposed_convolution(take: Operands) -> Results:
    x, weights, _, _ = _two_reals(take)
    rows, columns = take.pairs()
    window = Window(weights.shape[1:3], take.extent(), padding=(rows, columns))
    _, height, width, _ = take.result_shape
    op = ops.TransposeConv2D(window, (height, width))
    return _finish_supernode(take, take.apply(op, x, weights))


def matmul(take: Operands) -> Results:
    x, weights, x_range, weights_range = _two_reals(take)
    return _wide(take.apply(ops.BatchMatMul(), x, weights), x_range.step * weights_range.step)


def bias_add(take: Operands) -> Results:
    x, bias = take.array(DType.INT32), take.array(DType.INT32)
    step, bias_step = take.range().wide_step, take.range().wide_step
    return _wide(take.apply(ops.Add(), x * step, bias * bias_step), step)


def multiply(take: Operands) -> Results:
    a, b, a_range, b_range = _two_reals(take)
    return _wide(take.apply(ops.Mul(), a, b), a_range.step * b_range.step / 128)


def requantize(take: Operands) -> Results:
    x = take.codes()
    return _coded(take.range().decode(x), take.range())


def requantize_wide(take: Operands) -> Results:
    x = take.array(DType.INT32)
    return _coded(x * take.range().wide_step, take.range().holding_zero())


def add_or_subtract(op: Op, take: Operands) -> Results:
    a, b, a_range, b_range = _two_reals(take)
    real = take.apply(op, a, b)
    if take.left:
        return _coded(real, take.range().holding_zero())
    corners = op.evaluate(np.array(a_range)[:, None], np.array(b_range))
    return _coded(real, _found_range(real, MinMax(corners.min(), corners.max())))


def _found_range(real: Array, widest: MinMax) -> MinMax:
    """The library tries an eighth of the widest range, and moves each end that is overrun."""
    guess = MinMax(widest.low / 8, widest.high / 8).holding_zero()
    least, most = real.min(), real.max()
    margin = max(0.15 * (most - least), 1e-4)
    low = least - margin if least < guess.low else guess.low
    high = most + margin if most > guess.high else guess.high
    return MinMax(low, high).holding_zero()


def extreme(op: Op, take: Operands) -> Results:
    a, b, _, _ = _two_reals(take)
    return _coded(take.apply(op, a, b), take.range())


def max_pool(take: Operands) -> Results:
    x, range = take.codes(), take.range()
    return take.apply(ops.MaxPool(take.window(take.extent(), take.extent(), x)), x), range


def average_pool(take: Operands) -> Results:
    x, range = take.codes(), take.range()
    window = take.window(take.extent(), take.extent(), x)
    real = take.apply(ops.AveragePool(window), range.decode(x))
    if real.shape[1:3] == (1, 1):
        range = _narrowed_range(real, STEPS * range.step / math.prod(window.kernel))
    return _coded(real, range)


def _narrowed_range(real: Array, least_width: float) -> MinMax:
    """A pool down to one pixel takes the range of its results, unless that is very narrow."""
    low = min(real.min(), 0)
    high = max(real.max(), 0, low + 0.001)
    stretch = max(1, 255.1 / STEPS * least_width / (high - low))
    return MinMax(low * stretch, high * stretch).holding_zero()


def mean(take: Operands) -> Results:
    x, range, axes = take.codes(), take.range(), take.integers()
    real = take.apply(ops.Mean(axes, keep_dims=True), range.decode(x))
    return _coded(real.reshape(take.result_shape), take.range() if take.left else range)


def reduce(kind: type[ops.Reduction], take: Operands) -> Results:
    x, range, axes = take.codes(), take.range(), take.integers()
    return take.apply(kind(axes, keep_dims=True), x).reshape(take.result_shape), range


def arg_extreme(kind: type[ops.ArgExtreme], take: Operands) -> Results:
    x, axis, _ = take.codes(), take.axis(), take.range()
    return [np.expand_dims(take.apply(kind(axis), x), axis)]


def function(op: Op, output: MinMax, take: Operands) -> Results:
    x = take.codes()
    return _coded(take.apply(op, take.range().decode(x)), output)


def softmax(take: Operands) -> Results:
    x, range = take.codes(), take.range()
    op = ops.Softmax(take.real() if take.left else 1.0)
    return _coded(take.apply(op, range.decode(x)), UNIT)


def relu(take: Operands) -> Results:
    x, range = take.codes(), take.range()
    op = ops.Clamp(0, take.real() if take.left else math.inf)
    return _coded(take.apply(op, range.decode(x)), range)


def cast(take: Operands) -> Results:
    return [take.codes().astype(np.int32)]


def gather(take: Operands) -> Results:
    """A lookup in a table of one axis or, given an axis and a rank of 1, a choice along it."""
    indices, table, range = take.array(DType.INT32), take.codes(), take.range()
    if take.left:
        axis = take.axis()
        expect(take.integer() == 1, "only indices of rank 1 are simulated")
        return take.apply(ops.Gather(axis), table, indices.ravel()), range
    expect(table.shape[:3] == (1, 1, 1), "only tables of one axis are simulated")
    return table.ravel().take(indices, mode="clip"), range


def concat(take: Operands) -> Results:
    axis, count = take.axis(), take.left // 3
    parts = [take.codes() for _ in range(count)]
    lows, highs = [take.real() for _ in parts], [take.real() for _ in parts]
    reals = [MinMax(*ends).decode(part) for part, *ends in zip(parts, lows, highs, strict=True)]
    union = MinMax(min(lows), max(highs)).holding_zero()
    return _coded(take.apply(ops.Concat(axis), *reals), union)


def split(take: Operands) -> Results:
    axis, x, range = take.axis(), take.codes(), take.range()
    return *np.split(x, len(take.node.outputs) - 2, axis), range


def reshape(take: Operands) -> Results:
    x = take.array()
    return [take.apply(ops.Reshape(as_4d(take.integers())), x)]


def pad(take: Operands) -> Results:
    x, range, amounts = take.codes(), take.range(), take.pairs()
    fill = range.encode(np.array(take.real() if take.left else 0.0))
    return take.apply(ops.Pad(amounts), x, fill), range


def batch_shuffle(kind: type[ops.BatchShuffle], take: Operands) -> Results:
    x, op, range = take.codes(), kind(take.integers(), take.pairs()), take.range()
    return _coded(take.apply(op, range.decode(x)), range)


def resize(kind: type[ops.Resize], take: Operands) -> Results:
    x, (size,), range = take.codes(), take.pairs(), take.range()
    op = kind(size, align_corners=bool(take.left and take.integer()))
    return _coded(take.apply(op, range.decode(x)), range)


def move(read_op: Callable[[Operands], Op], take: Operands) -> Results:
    """Operators whose inputs are codes, attributes and then a range that passes through."""
    x, op, range = take.codes(), read_op(take), take.range()
    return take.apply(op, x), range


def _mirror_pad(take: Operands) -> Op:
    return ops.MirrorPad(take.pairs(), take.node.padding is PaddingMode.MIRROR_SYMMETRIC)


def _slice(take: Operands) -> Op:
    bounds = zip(take.integers(), take.integers(), strict=True)
    return ops.Slice(tuple(ops.Span(at, None if n == -1 else at + n) for at, n in bounds))


def _strided_slice(take: Operands) -> Op:
    bounds = zip(take.integers(), take.integers(), take.integers(), strict=True)
    open_starts, open_stops, dropped = take.integer(), take.integer(), take.integer()
    expect(not dropped, "a shrink mask is not simulated")
    spans = [
        ops.Span(
            None if open_starts >> i & 1 else start, None if open_stops >> i & 1 else stop, step
        )
        for i, (start, stop, step) in enumerate(bounds)
    ]
    return ops.Slice(tuple(spans))


KERNELS: dict[str, Callable[[Operands], Results]] = {
    "Supernode_8x8p32to8": supernode,
    "Supernode_8x8p32to8_ref": reference_supernode,
    "DepthwiseSupernode_8x8p32to8": depthwise_supernode,
    "QuantizedTransposeConv2d_8x8p32to8": transposed_convolution,
    "QuantizedMatMul_8x8to32": matmul,
    "QuantizedMatMul_8x8to32_ref": matmul,
    "QuantizedBiasAdd_32p32to32": bias_add,
    "QuantizedBiasAdd_32p32to32_ref": bias_add,
    "Requantize_8to8": requantize,
    "Requantize_32to8": requantize_wide,
    "Requantize_32to8_ref": requantize_wide,
    "QuantizedAdd_8p8to8": partial(add_or_subtract, ops.Add()),
    "QuantizedSub_8p8to8": partial(add_or_subtract, ops.Sub()),
    "QuantizedMul_8x8to32": multiply,
    "QuantizedMaximum_8": partial(extreme, ops.Maximum()),
    "QuantizedMinimum_8": partial(extreme, ops.Minimum()),
    "QuantizedMaxPool_8": max_pool,
    "QuantizedMaxPool_8_ref": max_pool,
    "QuantizedAvgPool_8": average_pool,
    "QuantizedAvgPool_8_ref": average_pool,
    "QuantizedMean_8": mean,
    "QuantizedMax_8": partial(reduce, ops.ReduceMax),
    "QuantizedMin_8": partial(reduce, ops.ReduceMin),
    "ArgMax_8toInt32": partial(arg_extreme, ops.ArgMax),
    "ArgMin_8": partial(arg_extreme, ops.ArgMin),
    "QuantizedSoftmax_8": softmax,
    "QuantizedSoftmax_8_ref": softmax,
    "QuantizedSigmoid_8": partial(function, ops.Logistic(), UNIT),
    "QuantizedSigmoid_8_ref": partial(function, ops.Logistic(), UNIT),
    "QuantizedTanh_8": partial(function, ops.Tanh(), _TANH),
    "QuantizedTanh_8_ref": partial(function, ops.Tanh(), _TANH),
    "L2Normalize_8_ref": partial(function, ops.L2Normalize(), SIGNED_UNIT),
    "QuantizedRelu_8": relu,
    "QuantizedReluX_8": relu,
    "CastUInt8ToInt32": cast,
    "Gather_8": gather,
    "QuantizedConcat_8": concat,
    "QuantizedSplit_8": split,
    "Reshape": reshape,
    "QuantizedPad_8": pad,
    "SpaceToBatchND_8": partial(batch_shuffle, ops.SpaceToBatch),
    "BatchToSpaceND_8": partial(batch_shuffle, ops.BatchToSpace),
    "QuantizedResizeBilinear_8": partial(resize, ops.ResizeBilinear),
    "ResizeNearestNeighbor_8": partial(resize, ops.ResizeNearest),
    "MirrorPad_8": partial(move, _mirror_pad),
    "QuantizedSlice_8": partial(move, _slice),
    "QuantizedStridedSlice_8": partial(move, _strided_slice),
    "Transpose_8": partial(move, lambda take: ops.Transpose(take.integers())),
    "QuantizedTile_8": partial(move, lambda take: ops.Tile(take.integers())),
    "SpaceToDepth_8": partial(move, lambda take: ops.SpaceToDepth(take.integer())),
    "DepthToSpace_8": partial(move, lambda take: ops.DepthToSpace(take.integer())),
}
