"""Recurrent layers, unrolled over the sequence into dense layers and activations."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from requant import ops
from requant.formats.onnx.call import Call, reads
from requant.formats.onnx.tensors import Declined
from requant.ir import Array, DType, Value, expect

State = tuple[Value, ...]
"""The hidden values, and for an LSTM the cell's too. Each is [batch, hidden]."""


class _Weights(NamedTuple):
    """One direction's weights on the hidden values, and their biases. Each is [gate, ...]."""

    matrices: Array
    biases: Array


def _gate(n: Call, given: Value, hidden: Value, weights: _Weights, index: int) -> Value:
    """What one gate sees. Each has a layer of its own, and so a range of its own."""
    return n.emit(ops.Add(), given, _dense(n, hidden, weights, index))


def _dense(n: Call, x: Value, weights: _Weights, index: int) -> Value:
    return n.emit(ops.FullyConnected(), x, weights.matrices[index], weights.biases[index])


def _rnn_step(n: Call, given: list[Value], state: State, weights: _Weights) -> State:
    return (n.emit(ops.Tanh(), _gate(n, given[0], state[0], weights, 0)),)


def _gru_step(n: Call, given: list[Value], state: State, weights: _Weights) -> State:
    (hidden,) = state
    keep, reset = (n.emit(ops.Logistic(), _gate(n, given[i], hidden, weights, i)) for i in (0, 1))
    if n.attribute("linear_before_reset"):
        recalled = n.emit(ops.Mul(), reset, _dense(n, hidden, weights, 2))
    else:
        recalled = _dense(n, n.emit(ops.Mul(), reset, hidden), weights, 2)
    new = n.emit(ops.Tanh(), n.emit(ops.Add(), given[2], recalled))
    return (n.emit(ops.Add(), new, n.emit(ops.Mul(), keep, n.emit(ops.Sub(), hidden, new))),)


def _lstm_step(n: Call, given: list[Value], state: State, weights: _Weights) -> State:
    hidden, cell = state
    admit, show, keep, new = (
        n.emit(ops.Tanh() if i == 3 else ops.Logistic(), _gate(n, given[i], hidden, weights, i))
        for i in range(4)
    )
    cell = n.emit(ops.Add(), n.emit(ops.Mul(), keep, cell), n.emit(ops.Mul(), admit, new))
    return n.emit(ops.Mul(), show, n.emit(ops.Tanh(), cell)), cell


class _Cell(NamedTuple):
    step: Callable[[Call, list[Value], State, _Weights], State]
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
def recurrent(n: Call) -> list[Value]:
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


def _check_is_plain(n: Call, directions: int, length: int) -> None:
    usual = _CELLS[n.kind].activations * directions
    if n.attribute("activations", usual) != usual:
        raise Declined("only the usual activations are supported")
    if n.attribute("clip") is not None or n.attribute("input_forget"):
        raise Declined("clipping and coupled gates are not supported")
    if n.optional(7) and n.constant(7).any():
        raise Declined("peepholes are not supported")
    if n.optional(4) and np.any(n.constant(4) != length):
        raise Declined("all its sequences must have the full length")


def _unrolled(n: Call, x: Value, direction: int, stride: int) -> tuple[list[Value], State]:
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


def _initial(n: Call, index: int, direction: int, shape: tuple[int, int]) -> Value:
    """Zeros are a single row, which broadcasts to any batch."""
    given = n.optional(index)
    if given is None or (given.is_constant and not given.array.any()):
        return n.filled((1, shape[1]), 0, DType.FLOAT32)
    return n.reshape(n.cut(_batch_first(n, given), 1, ops.Span(direction, direction + 1)), shape)


def _batch_first(n: Call, x: Value) -> Value:
    """From the node's own layout to one with the batch first, or back."""
    return x if n.attribute("layout") else n.transpose(x, (1, 0, 2))


def _stacked(n: Call, parts: list[Value], axis: int) -> Value:
    shape = parts[0].shape
    joined = parts[0] if len(parts) == 1 else n.emit(ops.Concat(axis), *parts)
    return n.reshape(joined, (*shape[:axis], len(parts), *shape[axis:]))
