"""Small networks with the traits that refinement is for, and samples that resemble pictures."""

import numpy as np

from requant import ops
from requant.numerics.windows import Window
from tests.helpers.quantizing import Net


class ConvNet(Net):
    def convolution(self, x, channels, name, kernel=1, activation=ops.RELU, gains=1.0):
        """`gains` scales each output channel."""
        depth = kernel * kernel * x.shape[3]
        weights = self.rng.standard_normal((channels, kernel, kernel, x.shape[3])) / np.sqrt(depth)
        gains = np.broadcast_to(gains, channels)
        window = Window((kernel, kernel)).same(x.shape[1:3])
        return self.add(
            ops.Conv2D(window, activation=activation),
            x,
            self.constant(weights * gains[:, None, None, None]),
            self.constant(gains * self.rng.uniform(0, 0.3, channels)),
            name=name,
        )

    def depthwise(self, x, name, activation=ops.RELU, gains=1.0):
        weights = self.rng.standard_normal((1, 3, 3, x.shape[3])) / 3 * gains
        op = ops.DepthwiseConv2D(Window((3, 3)).same(x.shape[1:3]), activation=activation)
        return self.add(op, x, self.constant(weights), self.normal(x.shape[3], gain=0.1), name=name)


def separable(spread=1.0):
    """A small classifier. The channels of `first` differ in size by up to `spread` times."""
    net = ConvNet()
    gains = np.geomspace(1, 1 / spread, 8)
    x = net.convolution(net.real("x", 1, 8, 8, 3), 8, "first", kernel=3, gains=gains)
    x = net.depthwise(x, "depthwise", gains=1 / gains)
    x = net.convolution(x, 16, "mix")
    x = net.convolution(x, 16, "wide", kernel=3)
    x = net.add(ops.Mean((1, 2)), x, name="mean")
    return net.finish([net.dense(x, 10, name="logits")])


def pictures(graph, count=64, seed=0):
    """Noise whose neighbouring pixels are alike."""
    rng = np.random.default_rng(seed)
    batch = {}
    for port, value in graph.inputs.items():
        walk = rng.standard_normal((count, *value.shape)).cumsum(2).cumsum(3)
        batch[port] = np.tanh(walk / 8).astype(np.float32)
    return batch
