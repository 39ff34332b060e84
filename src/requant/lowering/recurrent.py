"""The fused LSTM, step by step, and SVDF."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from requant import ops, prims
from requant.ir import Array, DType, Node, Value
from requant.lowering.arithmetic import Arithmetic
from requant.lowering.fixed_point import logistic, shift_ties_away, tanh
from requant.lowering.pointwise import logistic_int16, tanh_int16
from requant.lowering.registry import on_codes, require, require_one_scale
from requant.lowering.scaling import checked, multiplier, rescale, scale
from requant.lowering.term import Term
from requant.numerics.rounding import Rounding, to_short_multiplier
from requant.numerics.tables import all_codes
from requant.numerics.windows import Window

_GATE_EXPONENT = -12
"""A gate's sum is in Q3.12, and its result in Q0.15."""


_Curve = Callable[[Term], Term]


class _Dense:
    """Sums of products with constant weights, along the last axis."""

    def __init__(self, weights: Term, bias: Term, zero_point: int) -> None:
        rows, depth = weights.shape
        self._filters, self._bias = _shared(weights.reshape((rows, 1, 1, depth))), _shared(bias)
        self._product = prims.Conv(Window((1, 1)), x_zero=zero_point, accumulator=bias.dtype)

    def __call__(self, x: Term) -> Term:
        rows = x.reshape((1, 1, math.prod(x.shape[:-1]), x.shape[-1]))
        sums = rows.apply(self._product, self._filters, self._bias)
        return sums.reshape((*x.shape[:-1], sums.shape[-1]))


def _shared(constant: Term) -> Term:
    """It enters the graph once, however many steps read it."""
    return Term(constant.builder, constant.value())


def _looking_up(table: Term) -> _Curve:
    shared = _shared(table)
    return lambda codes: codes.apply(prims.Lookup(), shared)


def _scaled_in_float32(x: Value, weights: Value, result_scale: float) -> Array:
    products = np.float32(x.scale) * np.array(weights.quantization.scales, np.float32)
    return checked(np.squeeze(products / np.float32(result_scale)))


class _LstmKernel(ABC):
    """What the runtimes' kernels have in common. They differ in their tables and roundings."""

    def __init__(self, node: Node[ops.Lstm]) -> None:
        require(not node.op.reverse, "no runtime has a kernel that runs backwards")
        self.node, (self.x, self.hidden, self.cell, *_) = node, node.inputs
        self.cell_exponent = round(math.log2(self.cell.scale))

    @abstractmethod
    def curves(self, codes: Term) -> Sequence[_Curve]:
        """Logistic and tanh of a gate, and tanh of the cell. `codes` are all of int16."""

    @abstractmethod
    def gates(self, given: Term, recalled: Term) -> Term:
        """The sum of the input's share, which has saturated, and the hidden state's."""

    @abstractmethod
    def shifted(self, product: Term, amount: int) -> Term:
        """A product of two int16 codes, on the cell's scale."""

    @abstractmethod
    def output_ratio(self) -> float:
        """From a product of two gates to the hidden state."""

    def lower(self, x: Term, hidden: Term, cell: Term, *parameters: Term) -> list[Term]:
        (weights, recurrent, bias), (batch, steps, _), units = parameters, x.shape, cell.shape[1]
        curves = self.curves(x.constant(all_codes(DType.INT16), DType.INT16))
        given = self._to_gates(_Dense(weights, bias, self.x.zero_point)(x), self.x, 3)
        given = given.saturate(DType.INT16).reshape((batch, steps * 4 * units))
        recall = _Dense(recurrent, bias.like(np.zeros(bias.shape)), self.hidden.zero_point)
        sequence = []
        for step in range(steps):
            now = given.cut(1, step * 4 * units, (step + 1) * 4 * units).to(DType.INT32)
            sums = self.gates(now, self._to_gates(recall(hidden), self.hidden, 4))
            hidden, cell = self._update(sums.saturate(DType.INT16), cell, *curves)
            sequence.append(hidden)
        joined = sequence[0].apply(ops.Concat(1), *sequence[1:]) if steps > 1 else hidden
        return [joined.apply(ops.Reshape((batch, steps, units))), hidden, cell]

    def _to_gates(self, sums: Term, x: Value, operand: int) -> Term:
        ratio = _scaled_in_float32(x, self.node.inputs[operand], 2.0**_GATE_EXPONENT)
        if sums.dtype is DType.INT32:
            return scale(sums, multiplier(ratio))
        by = to_short_multiplier(checked(ratio, limit=2**14 - 1))
        return rescale(sums, by, prims.Rescale(Rounding.SINGLE, DType.INT32))

    def _update(self, sums: Term, cell: Term, *curves: _Curve) -> tuple[Term, Term]:
        (gate_logistic, gate_tanh, cell_tanh), units = curves, cell.shape[1]
        admit, keep, new, show = (
            curve(sums.cut(1, gate * units, (gate + 1) * units)).to(DType.INT32)
            for gate, curve in enumerate((gate_logistic, gate_logistic, gate_tanh, gate_logistic))
        )
        kept = self.shifted(keep * cell.to(DType.INT32), 15)
        admitted = self.shifted(admit * new, 30 + self.cell_exponent)
        cell = (kept.to(DType.INT32) + admitted.to(DType.INT32)).saturate(DType.INT16)
        if math.isfinite(limit := self.node.op.cell_clip.high):
            highest = int(min(limit / self.cell.scale, DType.INT16.highest))
            cell = cell.clip(-highest, highest)
        product = show * cell_tanh(cell).to(DType.INT32)
        return scale(product, multiplier(self.output_ratio()), self.hidden, reach=2.0**30), cell


class _LiteRTLstm(_LstmKernel):
    def curves(self, codes: Term) -> Sequence[_Curve]:
        integer_bits = 15 + self.cell_exponent
        require(0 <= integer_bits <= 6, "its cell's scale must lie between 2**-15 and 2**-9")
        tables = logistic(codes, 3), tanh(codes, 3), tanh(codes, integer_bits)
        return list(map(_looking_up, tables))

    def gates(self, given: Term, recalled: Term) -> Term:
        return given + recalled

    def shifted(self, product: Term, amount: int) -> Term:
        return shift_ties_away(product, amount).to(DType.INT16)

    def output_ratio(self) -> float:
        return float(np.float32(2.0**-30 / self.hidden.scale))


class _MicroLstm(_LstmKernel):
    def __init__(self, node: Node[ops.Lstm], *, is_tabulated: bool = True) -> None:
        super().__init__(node)
        self.is_tabulated = is_tabulated

    def curves(self, codes: Term) -> Sequence[_Curve]:
        formulas = (
            partial(logistic_int16, scale=2.0**_GATE_EXPONENT),
            partial(tanh_int16, scale=2.0**_GATE_EXPONENT),
            partial(tanh_int16, scale=self.cell.scale),
        )
        return [_looking_up(each(codes)) for each in formulas] if self.is_tabulated else formulas

    def gates(self, given: Term, recalled: Term) -> Term:
        return given + recalled.clip(DType.INT16.lowest, DType.INT16.highest)

    def shifted(self, product: Term, amount: int) -> Term:
        return scale(product, multiplier(2.0**-amount), reach=2.0**30).saturate(DType.INT16)

    def output_ratio(self) -> float:
        return 2.0**-30 / self.hidden.scale


@on_codes.register(ops.Lstm)
def lstm(node: Node[ops.Lstm], _: Arithmetic, *operands: Term) -> list[Term]:
    """Only TFLite Micro has the int16 kernel."""
    kernel = _LiteRTLstm if node.input.dtype is DType.INT8 else _MicroLstm
    return kernel(node).lower(*operands)


def micro_lstm(
    node: Node[ops.Lstm], _: Arithmetic, *operands: Term, is_tabulated: bool = True
) -> list[Term]:
    return _MicroLstm(node, is_tabulated=is_tabulated).lower(*operands)


@on_codes.register(ops.Svdf)
def svdf(
    node: Node[ops.Svdf], _: Arithmetic, x: Term, memory: Term, *parameters: Term
) -> list[Term]:
    """The kernels leave the activation to the result's range. A memory's zero point may wrap it."""
    (source, state, on_features, on_time, _bias), y = node.inputs, node.outputs[0]
    require_one_scale(source, state, on_features, on_time, y)
    (features, times, bias), batch = parameters, x.shape[0]
    filters, taps = times.shape
    sums = _Dense(features, bias.like(np.zeros(filters)), source.zero_point)(x)
    steps = scale(sums, multiplier(_scaled_in_float32(source, on_features, state.scale)))
    latest = steps.clip(state.dtype.lowest, state.dtype.highest).offset(state.zero_point)
    window = latest.to(state.dtype).reshape((batch, filters, 1))
    if taps > 1:
        earlier = memory.reshape((batch, filters, taps)).cut(2, 1, None)
        window = earlier.apply(ops.Concat(2), window)
    products = window.centred(state.zero_point) * times.to(DType.INT32)
    total = (
        products.reshape((*y.shape, node.op.rank * taps)).reduce(prims.Fold.SUM).reshape(y.shape)
    )
    by = multiplier(_scaled_in_float32(state, on_time, y.scale))
    return [scale(total + bias, by, y), window.reshape(state.shape)]
