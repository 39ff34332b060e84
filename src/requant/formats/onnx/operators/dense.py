"""Matrix products, and recurrent layers, which are unrolled into them."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from requant import ops
from requant.formats.importer import DeclinedError
from requant.formats.onnx.call import OnnxCall, known_values, reads
from requant.ir import Array, DType, Value, expect
from requant.passes.layout import stored_weights


@reads("MatMul")
def matmul(n: OnnxCall) -> Value:
    a, b = n.all_operands
    expect(a.rank and b.rank, "it cannot multiply single numbers")
    rows = n.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    columns = n.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    y = product(n, rows, columns)
    return n.reshape(y, (*y.shape[:-2], *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())))


def product(n: OnnxCall, a: Value, b: Value) -> Value:
    expect(a.shape[-1] == b.shape[-2], "its matrices do not fit each other")
    if stored_weights(b) and math.prod(b.shape[:-2]) == 1 and b.rank <= a.rank:
        weights = n.transpose(n.reshape(b, b.shape[-2:]), (1, 0))
        return n.emit(ops.FullyConnected(keep_dims=a.rank > 2), a, weights)
    return n.emit(ops.BatchMatMul(), a, b)


@reads("Gemm")
def gemm(n: OnnxCall) -> Value:
    a, b, c = n.x, n.operand(1), n.optional(2)
    expect(a.rank == b.rank == 2, "it needs two matrices")
    alpha, beta = n.attribute("alpha", 1.0), n.attribute("beta", 1.0)
    a = n.transpose(a, (1, 0)) if n.attribute("transA") else a
    weights = b if n.attribute("transB") else n.transpose(b, (1, 0))
    expect(a.shape[1] == weights.shape[1], "its matrices do not fit each other")

    offsets = known_values(c) if c else None
    if not stored_weights(b):
        y = n.emit(ops.BatchMatMul(transpose_b=bool(n.attribute("transB"))), a, b)
    elif c and offsets is not None and alpha == 1 and math.prod(offsets.shape[:-1]) == 1:
        bias = np.broadcast_to(beta * offsets.ravel(), weights.shape[:1])
        return n.emit(ops.FullyConnected(), a, weights, n.b.constant(bias, name=c.name))
    else:
        y = n.emit(ops.FullyConnected(), a, weights)
    y = n.scaled(y, alpha)
    return n.emit(ops.Add(), y, n.scaled(c, beta)) if c else y


@reads("Einsum")
def einsum(n: OnnxCall) -> Value:
    operands = n.all_operands
    terms, result = _parse_equation(n.attribute("equation"), operands)
    x, axes = operands[0], terms[0]
    for index in range(1, len(operands)):
        later = "".join([result, *terms[index + 1 :]])
        x, axes = _summed(n, x, axes, later + terms[index])
        y, other = _summed(n, operands[index], terms[index], later + axes)
        x, axes = _contracted(n, (x, axes), (y, other), later)
    x, axes = _summed(n, x, axes, result)
    return n.transpose(x, map(axes.index, result))


def _parse_equation(equation: str, operands: list[Value]) -> tuple[list[str], str]:
    """A letter for each axis of each operand and of the result. Digits stand for an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    spelled = left.split(",")
    expect(len(spelled) == len(operands), "its equation does not fit its inputs")
    hidden = [
        x.rank - len(term.replace("...", "")) for term, x in zip(spelled, operands, strict=True)
    ]
    digits = "01234567"[: max(*hidden, 0)]
    terms = [
        term.replace("...", digits[len(digits) - count :])
        for term, count in zip(spelled, hidden, strict=True)
    ]
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    lengths: dict[str, int] = {}
    for term, x in zip(terms, operands, strict=True):
        expect(len(term) == x.rank, "its equation does not fit its inputs")
        if len(set(term)) < len(term):
            raise DeclinedError("a diagonal is not supported")
        if any(lengths.setdefault(c, size) != size for c, size in zip(term, x.shape, strict=True)):
            raise DeclinedError("its inputs must not broadcast")
    return terms, result.replace("...", digits)


def _summed(n: OnnxCall, x: Value, axes: str, kept: str) -> tuple[Value, str]:
    dropped = tuple(index for index, letter in enumerate(axes) if letter not in kept)
    return n.emit(ops.Sum(dropped), x) if dropped else x, "".join(c for c in axes if c in kept)


def _contracted(
    n: OnnxCall, left: tuple[Value, str], right: tuple[Value, str], kept: str
) -> tuple[Value, str]:
    (a, a_axes), (b, b_axes) = left, right
    lengths = dict(zip(a_axes + b_axes, a.shape + b.shape, strict=True))
    batch = [c for c in a_axes if c in b_axes and c in kept]
    inner = [c for c in a_axes if c in b_axes and c not in kept]
    rows, columns = [c for c in a_axes if c not in b_axes], [c for c in b_axes if c not in a_axes]

    def matrices(x: Value, axes: str, *groups: list[str]) -> Value:
        x = n.transpose(x, (axes.index(c) for group in groups for c in group))
        return n.reshape(x, map(size, groups if batch else groups[1:]))

    def size(letters: Iterable[str]) -> int:
        return math.prod(lengths[c] for c in letters)

    y = product(
        n, matrices(a, a_axes, batch, rows, inner), matrices(b, b_axes, batch, inner, columns)
    )
    axes = "".join(batch + rows + columns)
    return n.reshape(y, (lengths[c] for c in axes)), axes


State = tuple[Value, ...]
"""The hidden values, and for an LSTM the cell's too. Each is [batch, hidden]."""


class _Weights(NamedTuple):
    """One direction's weights on the hidden values, and their biases. Each is [gate, ...]."""

    matrices: Array
    biases: Array


def _gate(n: OnnxCall, given: Value, hidden: Value, weights: _Weights, index: int) -> Value:
    """What one gate sees. Each has a layer of its own, and so a range of its own."""
    return n.emit(ops.Add(), given, _dense(n, hidden, weights, index))


def _dense(n: OnnxCall, x: Value, weights: _Weights, index: int) -> Value:
    return n.emit(ops.FullyConnected(), x, weights.matrices[index], weights.biases[index])


def _rnn_step(n: OnnxCall, given: list[Value], state: State, weights: _Weights) -> State:
    return (n.emit(ops.Tanh(), _gate(n, given[0], state[0], weights, 0)),)


def _gru_step(n: OnnxCall, given: list[Value], state: State, weights: _Weights) -> State:
    (hidden,) = state
    keep, reset = (n.emit(ops.Logistic(), _gate(n, given[i], hidden, weights, i)) for i in (0, 1))
    if n.attribute("linear_before_reset"):
        recalled = n.emit(ops.Mul(), reset, _dense(n, hidden, weights, 2))
    else:
        recalled = _dense(n, n.emit(ops.Mul(), reset, hidden), weights, 2)
    new = n.emit(ops.Tanh(), n.emit(ops.Add(), given[2], recalled))
    return (n.emit(ops.Add(), new, n.emit(ops.Mul(), keep, n.emit(ops.Sub(), hidden, new))),)


def _lstm_step(n: OnnxCall, given: list[Value], state: State, weights: _Weights) -> State:
    hidden, cell = state
    admit, show, keep, new = (
        n.emit(ops.Tanh() if i == 3 else ops.Logistic(), _gate(n, given[i], hidden, weights, i))
        for i in range(4)
    )
    cell = n.emit(ops.Add(), n.emit(ops.Mul(), keep, cell), n.emit(ops.Mul(), admit, new))
    return n.emit(ops.Mul(), show, n.emit(ops.Tanh(), cell)), cell


class _Cell(NamedTuple):
    step: Callable[[OnnxCall, list[Value], State, _Weights], State]
    gates: int
    states: int
    activations: list[bytes]


_CELLS = {
    "RNN": _Cell(_rnn_step, 1, 1, [b"Tanh"]),
    "GRU": _Cell(_gru_step, 3, 1, [b"Sigmoid", b"Tanh"]),
    "LSTM": _Cell(_lstm_step, 4, 2, [b"Sigmoid", b"Tanh", b"Tanh"]),
}
_DIRECTIONS = {"forward": (1,), "reverse": (-1,), "bidirectional": (1, -1)}


@reads(*_CELLS)
def recurrent(n: OnnxCall) -> list[Value]:
    expect(n.x.rank == 3, "its input must be a batch of sequences")
    strides = _DIRECTIONS[n.choice("direction", "forward", _DIRECTIONS)]
    x = _batch_first(n, n.x)
    _check_is_plain(n, len(strides), x.shape[1])
    runs = [_unrolled(n, x, direction, stride) for direction, stride in enumerate(strides)]

    sequences = [_stacked(n, hidden, 1) for hidden, _ in runs]
    y = _stacked(n, sequences, 2)  # [batch, time, direction, hidden]
    finals = zip(*(state for _, state in runs), strict=True)
    return [
        y if n.attribute("layout") else n.transpose(y, (1, 2, 0, 3)),
        *(_batch_first(n, _stacked(n, list(each), 1)) for each in finals),
    ]


def _check_is_plain(n: OnnxCall, directions: int, length: int) -> None:
    usual = _CELLS[n.kind].activations * directions
    if n.attribute("activations", usual) != usual:
        raise DeclinedError("only the usual activations are supported")
    if n.attribute("clip") is not None or n.attribute("input_forget"):
        raise DeclinedError("clipping and coupled gates are not supported")
    if n.optional(7) and n.constant(7).any():
        raise DeclinedError("peepholes are not supported")
    if n.optional(4) and np.any(n.constant(4) != length):
        raise DeclinedError("all its sequences must have the full length")


def _unrolled(n: OnnxCall, x: Value, direction: int, stride: int) -> tuple[list[Value], State]:
    """The hidden values at each time, and the last state."""
    cell, (batch, length, _) = _CELLS[n.kind], x.shape
    size = n.operand(2).shape[-1]
    biases = n.constant(3)[direction] if n.optional(3) else np.zeros(2 * cell.gates * size)
    on_input, on_hidden = (
        _Weights(n.constant(index)[direction].reshape(cell.gates, size, -1), own)
        for index, own in zip((1, 2), biases.reshape(2, cell.gates, size), strict=True)
    )
    projections = [
        n.reshape(_dense(n, x, on_input, gate), (batch, length * size))
        for gate in range(cell.gates)
    ]
    state = tuple(_initial(n, 5 + index, direction, (batch, size)) for index in range(cell.states))
    hidden = []
    for time in range(length)[::stride]:
        given = [n.cut(each, 1, ops.Span(time * size, (time + 1) * size)) for each in projections]
        state = cell.step(n, given, state, on_hidden)
        hidden.append(state[0])
    return hidden[::stride], state


def _initial(n: OnnxCall, index: int, direction: int, shape: tuple[int, int]) -> Value:
    """Zeros are a single row, which broadcasts to any batch."""
    given = n.optional(index)
    if given is None or (given.is_constant and not given.array.any()):
        return n.filled((1, shape[1]), 0, DType.FLOAT32)
    return n.reshape(n.cut(_batch_first(n, given), 1, ops.Span(direction, direction + 1)), shape)


def _batch_first(n: OnnxCall, x: Value) -> Value:
    """From the node's own layout to one with the batch first, or back."""
    return x if n.attribute("layout") else n.transpose(x, (1, 0, 2))


def _stacked(n: OnnxCall, parts: list[Value], axis: int) -> Value:
    shape = parts[0].shape
    joined = parts[0] if len(parts) == 1 else n.emit(ops.Concat(axis), *parts)
    return n.reshape(joined, (*shape[:axis], len(parts), *shape[axis:]))
