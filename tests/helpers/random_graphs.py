"""Small random float graphs over the whole operator set, with awkward shapes and ranges."""

import math
import random

import numpy as np

from requant import ops
from requant.numerics.windows import Window
from requant.support.errors import ModelError
from tests.helpers.quantizing import Net, meaning

_MOST_VALUES = 3000
_LARGEST_VALUE = 1e5
_CLAMPS = (ops.RELU, ops.RELU6, ops.RELU_N1_TO_1, ops.Clamp(-0.3, 2.5))


def random_graph(seed, layers=6, samples=4):
    """A graph, and a batch on which all its tensors are finite."""
    grower = _Grower(seed, samples)
    wanted = grower.random.randint(1, layers)
    while len(grower.tensors) <= wanted:
        grower.grow()
    graph = grower.finish(grower.tensors[1:] + grower.others)
    ends = [value for value in graph.outputs.values() if not graph.users[value]]
    return grower.finish(ends), grower.batch


class _Grower(Net):
    """Each `make_` method applies one family of operators to `x`, or fails if it does not fit."""

    def __init__(self, seed, samples):
        super().__init__()
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.pick = self.random.choice
        shape = self.pick([1, 1, 2]), self.length(), self.length(), self.pick([1, 3, 4, 8, 17])
        self.tensors, self.others = [self.real("x", *shape)], []
        values = self.gain() * (self.rng.standard_normal((samples, *shape)) + self.pick([0, 0, 2]))
        self.batch = {"x": values.astype(np.float32)}

    def grow(self):
        make = getattr(self, self.pick([name for name in dir(self) if name.startswith("make_")]))
        self.layer = f"{make.__name__.removeprefix('make_')}_{len(self.nodes)}"
        try:
            result = make(self.pick(self.tensors[-2:]))
        except (ModelError, IndexError, ValueError):
            return
        if 0 < result.type.size <= _MOST_VALUES and result.rank and self.is_tame(result):
            (self.tensors if result.dtype.is_float else self.others).append(result)

    def is_tame(self, value):
        with np.errstate(all="ignore"):
            (values,) = meaning(self.finish([value]), self.batch).values()
        return np.abs(values.astype(np.float64)).max() < _LARGEST_VALUE

    def length(self):
        return self.pick([1, 2, 3, 4, 5, 6, 7, 9])

    def gain(self):
        return self.pick([*[1.0] * 5, 0.1, 10.0, 1e-3, 100.0])

    def flag(self):
        return self.random.random() < 0.5

    def axis(self, x):
        return self.random.randrange(x.rank)

    def activation(self):
        return self.pick([ops.UNCLAMPED, self.pick(_CLAMPS)])

    def pair(self, *choices):
        return self.pick(choices), self.pick(choices)

    def window(self, x, dilations=(1, 1, 2)):
        window = Window(self.pair(1, 2, 3), self.pair(1, 1, 2, 3), self.pair(*dilations))
        return self.pick([window, window.same((x.shape[1], x.shape[2]))])

    def partner(self, x):
        """A tensor of the graph, or a constant, that broadcasts against `x`."""
        alike = [each for each in self.tensors if each.shape == x.shape]
        shape = [self.pick([1, length]) for length in x.shape[self.axis(x) :]]
        return self.pick([self.pick(alike), self.normal(*shape, gain=self.gain())])

    def positive(self, x):
        return self.add(ops.Add(), self.add(ops.Abs(), x), self.constant(self.gain()))

    def weighted(self, op, x, *shape):
        gains = [self.pick([1, 1, 1, 1, 0.01, 1e-9, 0]) for _ in range(shape[op.channel_axis])]
        spread = np.reshape(gains, [-1 if a == op.channel_axis else 1 for a in range(len(shape))])
        weights = self.constant(self.rng.standard_normal(shape) * spread * self.gain() / 3)
        return self.add(op, x, weights, *[self.normal(len(gains))] * self.flag())

    def make_conv(self, x):
        window, groups = self.window(x), self.pick([1, 1, 2])
        op = ops.Conv2D(window, activation=self.activation())
        return self.weighted(op, x, groups * self.length(), *window.kernel, x.shape[3] // groups)

    def make_depthwise(self, x):
        op = ops.DepthwiseConv2D(self.window(x), activation=self.activation())
        return self.weighted(op, x, 1, *op.window.kernel, x.shape[3] * self.pick([1, 1, 2]))

    def make_transposed(self, x):
        window = Window(self.pair(2, 3), self.pair(1, 2))
        size = x.shape[1] * window.stride[0], x.shape[2] * window.stride[1]
        op = ops.TransposeConv2D(window.same(size), size, activation=self.activation())
        return self.weighted(op, x, self.length(), *window.kernel, x.shape[3])

    def make_dense(self, x):
        op = ops.FullyConnected(self.flag(), activation=self.activation())
        return self.weighted(op, x, self.length(), x.shape[-1])

    def make_matmul(self, x):
        other = self.pick([x, self.normal(self.length(), x.shape[-1])])
        return self.add(ops.BatchMatMul(transpose_b=True), x, other)

    def make_arithmetic(self, x):
        op = self.pick([ops.Add, ops.Sub, ops.Mul])(self.activation())
        return self.add(op, *self.random.sample([x, self.partner(x)], 2))

    def make_binary(self, x):
        op = self.pick([ops.Minimum, ops.Maximum, ops.SquaredDifference, ops.Prelu])()
        return self.add(op, x, self.partner(x))

    def make_quotient(self, x):
        return self.add(ops.Div(), self.partner(x), self.positive(x))

    def make_root(self, x):
        return self.add(self.pick([ops.Sqrt, ops.Rsqrt, ops.Log])(), self.positive(x))

    def make_activation(self, x):
        curves = ops.HardSwish(), ops.Logistic(), ops.Tanh(), ops.Gelu(self.flag()), ops.Elu()
        return self.add(self.pick([*curves, *_CLAMPS, ops.LeakyRelu(0.1)]), x)

    def make_pointwise(self, x):
        return self.add(self.pick([ops.Exp, ops.Neg, ops.Abs, ops.Square])(), x)

    def make_normalization(self, x):
        choices = ops.Softmax(), ops.Softmax(0.5), ops.LogSoftmax(), ops.L2Normalize()
        return self.add(self.pick(choices), x)

    def make_pool(self, x):
        kind = self.pick([ops.MaxPool, ops.AveragePool])
        return self.add(kind(self.window(x, dilations=[1]), self.activation()), x)

    def make_reduction(self, x):
        kind = self.pick([ops.Mean, ops.Sum, ops.ReduceMin, ops.ReduceMax])
        return self.add(kind(tuple(sorted({self.axis(x), self.axis(x)})), self.flag()), x)

    def make_index(self, x):
        return self.add(self.pick([ops.ArgMin, ops.ArgMax])(self.axis(x)), x)

    def make_resize(self, x):
        modes = self.pick([(False, False), (True, False), (False, True)])
        kind = self.pick([ops.ResizeBilinear, ops.ResizeNearest])
        return self.add(kind((self.length(), self.length()), *modes), x)

    def make_pad(self, x):
        amounts = tuple(self.pair(0, 0, 1, 2) for _ in x.shape)
        if self.flag():
            return self.add(ops.MirrorPad(amounts, self.flag()), x)
        return self.add(ops.Pad(amounts), x, *[self.constant(self.gain() / 3)] * self.flag())

    def make_concat(self, x):
        alike = [each for each in self.tensors if each.shape == x.shape]
        return self.add(ops.Concat(self.axis(x)), x, self.pick([*alike, self.normal(*x.shape)]))

    def make_part(self, x):
        axis = self.axis(x)
        cut = self.random.randrange(1, x.shape[axis])
        if self.flag():
            return self.pick(self.add_many(ops.Split(axis, (cut, x.shape[axis] - cut)), x))
        spans = [ops.Span(step=self.pick([1, 1, 2, -1])) for _ in x.shape]
        spans[axis] = ops.Span(cut)
        return self.add(ops.Slice(tuple(spans)), x)

    def make_rearrangement(self, x):
        order = tuple(self.random.sample(range(x.rank), x.rank))
        flat = ops.Reshape((1, x.shape[0], math.prod(x.shape[1:]), 1))
        repeats = tuple(self.pick([1, 1, 2]) for _ in x.shape)
        wider = ops.Broadcast(tuple(max(length, 2) for length in x.shape))
        return self.add(self.pick([ops.Transpose(order), flat, ops.Tile(repeats), wider]), x)

    def make_gather(self, x):
        axis = self.axis(x)
        indices = self.rng.integers(0, x.shape[axis], self.length(), np.int32)
        return self.add(ops.Gather(axis), x, self.constant(indices))

    def make_blocks(self, x):
        margins = tuple((0, length % 2) for length in x.shape[1:3])
        in_batch = ops.SpaceToBatch((2, 2), margins), ops.BatchToSpace((2, 1), ((0, 1), (0, 0)))
        return self.add(self.pick([ops.SpaceToDepth(2), ops.DepthToSpace(2), *in_batch]), x)

    def make_choice(self, x):
        condition = self.add(ops.Compare(self.pick(list(ops.Relation))), x, self.partner(x))
        return self.add(ops.Select(), x, self.partner(x), condition)
