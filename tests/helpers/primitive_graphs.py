"""Random graphs of primitives, with shapes, types and constants that no lowering makes."""

import numpy as np

from requant import ops, prims
from requant.ir import Builder, DType, TensorType
from requant.numerics.rounding import Rounding
from requant.numerics.windows import Window
from requant.prims import Fold, Function
from requant.support.errors import ModelError

CODES = (DType.INT8, DType.UINT8, DType.INT16, DType.UINT16)
INTEGERS = (*CODES, DType.INT32, DType.INT64)
CHANNELS = (1, 2, 3, 4, 7, 8, 12, 16, 17, 24, 32, 35, 70)
FLOAT_FUNCTIONS = [Function[name] for name in ("ADD", "SUBTRACT", "MULTIPLY", "DIVIDE", "GREATER")]
MOST_VALUES = 20_000


def draw(rng, dtype, shape):
    """Values of every size, with many at the very ends of the type."""
    if dtype is DType.BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.is_float:
        halves = rng.integers(-600, 600, shape) / 2
        odd = rng.choice([np.nan, np.inf, -np.inf, 0.49999997, 3e9, -3e9], shape)
        return np.where(rng.random(shape) < 0.1, odd, halves).astype(dtype.numpy)
    values = rng.integers(dtype.lowest, dtype.highest, shape, endpoint=True)
    values = values >> rng.choice([0, 0, rng.integers(dtype.bits)])
    ends = rng.choice([dtype.lowest, dtype.highest, 0], shape)
    return np.where(
        rng.random(shape) < rng.choice([0, 0.1, 1], p=[0.6, 0.3, 0.1]), ends, values
    ).astype(dtype.numpy)


def random_samples(graph, count=3, seed=0):
    rng = np.random.default_rng(seed)
    return {
        port: np.stack([draw(rng, value.dtype, value.shape) for _ in range(count)])
        for port, value in graph.inputs.items()
    }


def random_graph(seed, layers=4):
    maker = Maker(seed)
    size = maker.pick([1, 1, 2]), maker.between(1, 13), maker.between(1, 13), maker.pick(CHANNELS)
    values = [maker.input(maker.pick(CODES[:1] * 3 + CODES), size)]
    while len(values) <= layers:
        maker.earlier = values
        try:
            result = maker.pick(LAYERS)(maker, values[-1])
        except ModelError:  # the random attributes did not fit the operand
            continue
        if 0 < result.type.size <= MOST_VALUES:
            values.append(result)
    tapped = [value for value in values[:-1] if maker.chance(0.25)]
    return maker.b.finish([values[-1], *tapped])


class Maker:
    def __init__(self, seed):
        self.rng, self.b, self.earlier = np.random.default_rng(seed), Builder(), []

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def chance(self, share=0.5):
        return self.rng.random() < share

    def input(self, dtype, shape):
        return self.b.input("x", TensorType(dtype, tuple(shape)))

    def constant(self, dtype, shape=()):
        return self.b.constant(draw(self.rng, dtype, tuple(shape)), dtype)

    def code(self, dtype):
        return self.pick([0, int(draw(self.rng, dtype, ()))])

    def operand(self, dtype, shape):
        """An earlier value, an input or a constant that broadcasts to `shape`."""
        alike = [each for each in self.earlier if (each.dtype, each.shape) == (dtype, shape)]
        if alike and self.chance():
            return self.pick(alike)
        narrowed = self.pick([(), shape, shape[-1:], [self.pick([1, n]) for n in shape]])
        return self.pick([self.input, self.constant])(dtype, narrowed)

    def typed(self, x, dtypes):
        return x if x.dtype in dtypes else self.b.add(prims.Convert(self.pick(dtypes)), x)

    def picture(self, x):
        x = self.typed(x, CODES)
        return x if x.rank == 4 else self.b.add(ops.Reshape((1, 1, -1, x.shape[-1])), x)

    def window(self, dilate=True):
        def pair(*choices):
            return self.pick(choices), self.pick(choices)

        if self.chance(0.3):
            return Window((3, 3), padding=(pair(0, 1), pair(1)))
        dilation = pair(1, 1, 1, 2, 3) if dilate else (1, 1)
        padding = pair(0, 0, 1, 2), pair(0, 0, 1, 2)
        return Window(pair(1, 1, 2, 3, 5, 8), pair(1, 1, 2, 3), dilation, padding)

    def factors(self, x):
        """The type of the weights, and the attributes that all products have."""
        weights = self.pick(CODES[:1] * 6 + CODES)
        return weights, {
            "x_zero": self.code(x.dtype),
            "weight_zero": self.pick([0, 0, self.code(weights)]),
            "accumulator": self.pick([DType.INT32, DType.INT32, DType.INT64]),
        }


def convolution(m, x):
    x, window = m.picture(x), m.window()
    (dtype, common), depth = m.factors(x), x.shape[3]
    groups = m.pick([1, 1, 1, m.pick([n for n in range(1, depth + 1) if depth % n == 0])])
    channels = m.pick(CHANNELS) if groups == 1 else groups * m.between(1, 3)
    size = m.between(1, 15), m.between(1, 15)
    op, shape, channels = m.pick(
        [
            *[(prims.Conv(window, **common), (channels, *window.kernel, depth // groups), channels)]
            * 2,
            (
                prims.TransposeConv(window, size, **common),
                (channels, *window.kernel, depth),
                channels,
            ),
            (prims.DepthwiseConv(window, **common), (1, *window.kernel, depth), depth),
            (prims.DepthwiseConv(window, **common), (1, *window.kernel, 2 * depth), 2 * depth),
        ]
    )
    bias = m.b.constant(m.rng.integers(-9999, 9999, channels), op.accumulator)
    if m.chance(0.1):
        bias = m.constant(op.accumulator, [channels])
    sums = m.b.add(op, x, m.constant(dtype, shape), bias)
    return rescale(m, sums) if m.chance(0.7) else sums


def matmul(m, x):
    x = m.typed(x, CODES)
    x = m.b.add(ops.Reshape((x.shape[0], -1, x.shape[-1])), x)
    dtype, common = m.factors(x)
    matrix = m.pick([m.input, m.constant])(dtype, (x.shape[0], x.shape[2], m.pick(CHANNELS)))
    return m.b.add(prims.MatMul(**common), x, matrix)


def rescale(m, x):
    x, rounding = m.typed(x, INTEGERS), m.pick(list(Rounding))
    shape = m.pick([(), x.shape[-1:]])
    usual = 15 if x.dtype is DType.INT64 else 31
    bits = {Rounding.FLOAT64: 53, Rounding.FLOAT32: 24}.get(rounding, usual)
    multipliers = m.rng.integers(2 ** (bits - 1), 2**bits, shape)
    multipliers = np.where(m.rng.random(shape) < 0.3, 2 ** (bits - 1), multipliers)
    least = bits + m.pick([-8, -1, 1, 1, 3, 8, 8, 16])
    shifts = m.rng.integers(least, least + m.pick([1, 3, 15]), shape)
    to = m.pick(CODES[:1] * 3 + (CODES if rounding is Rounding.FLOAT32 else INTEGERS[:-1]))
    x_zero = m.code(x.dtype) if x.dtype in CODES else 0
    op = prims.Rescale(rounding, to, x_zero, m.pick([m.code(to), to.lowest]) if to in CODES else 0)
    signed = multipliers * m.pick([1] * 9 + [-1])
    y = m.b.add(op, x, m.b.constant(signed, DType.INT64), m.b.constant(shifts, DType.INT32))
    return clip(m, y) if m.chance(0.3) else y


def clip(m, x):
    x = m.typed(x, INTEGERS)
    return m.b.add(prims.Clip(*sorted([m.code(x.dtype), m.code(x.dtype)])), x)


def combine(m, x):
    x = m.typed(x, m.pick([INTEGERS, [DType.INT32], [DType.INT64], [DType.FLOAT32]]))
    function = m.pick(FLOAT_FUNCTIONS if x.dtype.is_float else list(Function))
    if function is Function.HIGH_MULTIPLY:
        x = m.typed(x, [DType.INT32])
    operands = [x, m.operand(x.dtype, x.shape)][:: m.pick([1, 1, -1])]
    return m.b.add(prims.Combine(function), *operands)


def unary(m, x):
    match m.between(0, 5):
        case 0:
            x = m.typed(x, CODES)
            return m.b.add(prims.Lookup(), x, m.constant(m.pick(INTEGERS), [2**x.dtype.bits]))
        case 1:
            table = m.constant(DType.INT16, [513])
            return m.b.add(prims.Interpolate(), m.typed(x, [DType.INT16]), table)
        case 2:
            return m.b.add(prims.LeadingZeros(), m.typed(x, [DType.INT32]))
        case 3:
            others = m.operand(x.dtype, x.shape), m.operand(DType.BOOL, x.shape)
            return m.b.add(ops.Select(), x, *others)
        case 4:
            x = m.typed(x, [DType.FLOAT32])
            return m.b.add(prims.MultiplyAdd(), x, *(m.operand(x.dtype, x.shape) for _ in "bc"))
    return m.b.add(prims.Convert(m.pick([*INTEGERS, DType.BOOL, DType.FLOAT32])), x)


def fold(m, x):
    if m.chance():
        pool = m.pick([prims.WindowMax, prims.WindowAverage])
        return m.b.add(pool(m.window(dilate=False)), m.picture(x))
    kind = Fold.SUM if x.dtype.is_float else m.pick(list(Fold))
    x = x if x.dtype.is_float else m.typed(x, INTEGERS)
    return m.b.add(prims.Reduce(kind, m.between(0, x.rank - 1)), x)


def move(m, x):
    axis = m.between(0, x.rank - 1)
    match m.between(0, 6):
        case 0:
            return m.b.add(ops.Transpose(tuple(m.rng.permutation(x.rank).tolist())), x)
        case 1:
            spans = [ops.Span(), ops.Span(), ops.Span(1), ops.Span(step=-1), ops.Span(0, None, 2)]
            return m.b.add(ops.Slice(tuple(m.pick(spans) for _ in x.shape)), x)
        case 2:
            return m.b.add(ops.Tile(tuple(m.pick([1, 1, 2, 3]) for _ in x.shape)), x)
        case 3:
            amounts = [(0, 0), (0, 0), (1, 2), (0, 1)]
            pad = ops.Pad(tuple(m.pick(amounts) for _ in x.shape))
            return m.b.add(pad, x, m.pick([m.input, m.constant])(x.dtype, ()))
        case 4:
            part = (*x.shape[:axis], m.between(0, 3), *x.shape[axis + 1 :])
            return m.b.add(ops.Concat(axis), x, m.input(x.dtype, part), x)
        case 5:
            shared = m.between(0, min(axis, 1))
            shape = (*x.shape[:shared], *m.pick([(), (5,), (2, 3)] if x.rank > 1 else [(5,)]))
            indices = m.b.constant(m.rng.integers(x.shape[axis], size=shape), DType.INT64)
            return m.b.add(ops.Gather(axis, shared), x, indices)
    return m.b.add(ops.Reshape((x.shape[axis], -1)), x)


LAYERS = (convolution,) * 3 + (matmul, rescale, clip, combine, combine, unary, fold, move, move)
