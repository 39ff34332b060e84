"""Operators that normalize along the last axis."""

from dataclasses import dataclass

import numpy as np

from requant.ir import Array, Op, Shape, expect


class Normalization(Op):
    def shape(self, x: Shape) -> Shape:
        expect(x and x[-1], "the input needs a last axis to normalize along")
        return x


@dataclass(frozen=True)
class Softmax(Normalization):
    beta: float = 1.0

    def evaluate(self, x: Array) -> Array:
        powers = np.exp(np.float32(self.beta) * (x - x.max(-1, keepdims=True)))
        return np.asarray(powers / powers.sum(-1, keepdims=True))


class LogSoftmax(Normalization):
    def evaluate(self, x: Array) -> Array:
        shifted = x - x.max(-1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


class L2Normalize(Normalization):
    def evaluate(self, x: Array) -> Array:
        norm = np.sqrt(np.square(x).sum(-1, keepdims=True))
        return np.asarray(x / np.maximum(norm, np.float32(1e-6)))
