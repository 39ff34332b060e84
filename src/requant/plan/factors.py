"""How the factors of a product are held, and how many of them a 32-bit sum can take."""

from dataclasses import dataclass, replace

import numpy as np

from requant import prims
from requant.backends.llvm.isa import InstructionSet
from requant.ir import Array, DType, Node
from requant.numerics.windows import Pair
from requant.plan.kernels import I8, I16, I32, Element
from requant.plan.views import WORD, Layout
from requant.prims.bounds import Interval


@dataclass(frozen=True)
class Factors:
    """The narrowest types in which an instruction can multiply a node's data and weights."""

    layout: Layout
    """Of the data. Its fill is what the zero point is stored as, so padding counts for nothing."""
    weights: Element
    stored: Interval
    """What the data can be, as it is stored."""
    may_wrap: bool
    """Whether the sums are int32, which wrap, so that nothing need be proved of them."""

    @property
    def per_word(self) -> int:
        return WORD // self.weights.itemsize

    def with_halo(self, halo: tuple[Pair, Pair]) -> Layout:
        return replace(self.layout, halo=halo)


def choose_factors(node: Node, isa: InstructionSet, *, allow_bytes: bool = True) -> Factors:
    op: prims.Product = node.op
    x, weights = node.inputs[:2]
    codes = Interval.around(x.dtype.lowest, x.dtype.highest, op.x_zero)
    centred_weights = Interval.of_type(weights.dtype).moved(-op.weight_zero)
    choices = [(I16, DType.INT16, op.x_zero), (I16, DType.INT16, x.dtype.lowest + 2**15)]
    if isa.byte_type and allow_bytes:
        choices.insert(0, (I8, isa.byte_type, x.dtype.lowest - isa.byte_type.lowest))
    # A word's own sum must not wrap where the accumulator would not.
    may_wrap = op.accumulator is DType.INT32
    for element, data_type, zero in choices:
        stored = codes.moved(-zero)
        fits = stored.fits(data_type) and centred_weights.fits(DType(element.name))
        word = stored.magnitude * centred_weights.magnitude * (WORD // element.itemsize)
        # Only constant weights let a bias make up for a zero point that is not stored as 0.
        is_centred = zero == op.x_zero or not isinstance(op, prims.MatMul)
        if fits and is_centred and (may_wrap or word < 2**31):
            layout = Layout(data_type.numpy, zero, fill=op.x_zero - zero)
            return Factors(layout, element, stored, may_wrap)
    return Factors(Layout(I32, op.x_zero), I32, codes.moved(-op.x_zero), may_wrap)


def centred_weights(node: Node, factors: Factors) -> Array:
    weights: Array = node.inputs[1].array
    if node.op.weight_zero:
        weights = np.subtract(weights, node.op.weight_zero, dtype=np.int32)
    return weights.astype(factors.weights, copy=False)


def corrected_bias(node: Node, factors: Factors, filters: Array) -> Array:
    """The bias, less what the stored zero point adds. `filters` has a row for each channel."""
    bias: Array = node.inputs[2].array.astype(np.int64)
    if factors.layout.fill:
        bias -= factors.layout.fill * filters.reshape(len(bias), -1).sum(1, np.int64)
    return bias


def largest_sum(factors: Factors, filters: Array) -> int:
    """The most that any row of `filters` can sum to, in magnitude."""
    weight = np.abs(filters.astype(np.int32)).sum(-1, np.int64).max()
    return int(weight) * factors.stored.magnitude
