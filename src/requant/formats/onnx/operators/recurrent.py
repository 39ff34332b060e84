"""Recurrent layers. Each direction is an operator of ours."""

import numpy as np

from requant import ops
from requant.formats.importer import DeclinedError
from requant.formats.onnx.call import OnnxCall, reads
from requant.ir import Array, DType, Value, expect

_ACTIVATIONS: dict[str, dict[tuple[bytes, ...], ops.Pointwise]] = {
    "RNN": {(b"Tanh",): ops.Tanh(), (b"Relu",): ops.RELU},
    "GRU": {(b"Sigmoid", b"Tanh"): ops.Tanh()},
    "LSTM": {(b"Sigmoid", b"Tanh", b"Tanh"): ops.Tanh()},
}
_GATES = {"RNN": [0], "GRU": [0, 1, 2], "LSTM": [0, 2, 3, 1]}
"""Where ONNX has each of ours."""
_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@reads(*_GATES)
def recurrent(n: OnnxCall) -> list[Value]:
    expect(n.x.rank == 3, "its input must be a batch of sequences")
    directions = _REVERSED[n.choice("direction", "forward", _REVERSED)]
    x = _batch_first(n, n.x)
    _check_is_plain(n, x.shape[1])
    runs = []
    for index, reverse in enumerate(directions):
        op = _operator(n, len(directions), reverse=reverse)
        states = (_initial(n, 5 + state, index) for state in range(op.states))
        runs.append(n.b.fold(op, x, *states, *map(n.b.constant, _parameters(n, op, index))))
    sequences, *finals = zip(*runs, strict=True)
    y = n.stack(sequences, 2)  # [batch, time, direction, units]
    return [
        y if n.attribute("layout") else n.transpose(y, (1, 2, 0, 3)),
        *(_batch_first(n, n.stack(each, 1)) for each in finals),
    ]


def _check_is_plain(n: OnnxCall, length: int) -> None:
    if n.attribute("clip") is not None or n.attribute("input_forget"):
        raise DeclinedError("clipping and coupled gates are not supported")
    if n.optional(7) and n.constant(7).any():
        raise DeclinedError("peepholes are not supported")
    if n.optional(4) and np.any(n.constant(4) != length):
        raise DeclinedError("all its sequences must have the full length")


def _operator(n: OnnxCall, directions: int, *, reverse: bool) -> ops.Recurrent:
    known = {names * directions: op for names, op in _ACTIVATIONS[n.kind].items()}
    stated = tuple(n.attribute("activations", next(iter(known))))
    if stated not in known:
        raise DeclinedError("only the usual activations are supported")
    if n.kind == "GRU":
        return ops.Gru(bool(n.attribute("linear_before_reset")), reverse=reverse)
    return (
        ops.Lstm(reverse=reverse) if n.kind == "LSTM" else ops.Rnn(known[stated], reverse=reverse)
    )


def _parameters(n: OnnxCall, op: ops.Recurrent, direction: int) -> list[Array]:
    weights, recurrent = n.constant(1)[direction], n.constant(2)[direction]
    biases = n.constant(3)[direction] if n.optional(3) else np.zeros(2 * len(weights))
    summed = biases.reshape(op.biases, -1, len(weights)).sum(1)
    return [
        each.reshape(op.gates, -1)[_GATES[n.kind]].reshape(each.shape)
        for each in (weights, recurrent, *summed)
    ]


def _initial(n: OnnxCall, index: int, direction: int) -> Value:
    """Zeros are a single row, which serves any batch."""
    given, units = n.optional(index), n.operand(2).shape[-1]
    if given is None or (given.is_constant and not given.array.any()):
        return n.filled((1, units), 0, DType.FLOAT32)
    own = n.cut(_batch_first(n, given), 1, ops.Span(direction, direction + 1))
    return n.reshape(own, (-1, units))


def _batch_first(n: OnnxCall, x: Value) -> Value:
    """From the node's own layout to one with the batch first, or back."""
    return x if n.attribute("layout") else n.transpose(x, (1, 0, 2))
