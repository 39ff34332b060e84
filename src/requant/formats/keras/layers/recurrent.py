"""Recurrent layers. Each gives its result and then its last states, asked for or not."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from requant import ops
from requant.formats.importer import DeclinedError, require
from requant.formats.keras.call import KerasCall, reads
from requant.formats.keras.layers.activations import (
    PLAIN,
    activation_name,
    find_activation,
)
from requant.formats.keras.parser import KEPT_STATE, directions
from requant.ir import Array, Node, Op, Rewriter, Value, rebuild

_CELLS: dict[str, type[ops.Recurrent]] = {"GRU": ops.Gru, "LSTM": ops.Lstm, "SimpleRNN": ops.Rnn}
_MERGES: dict[str, Op] = {"ave": ops.Add(), "mul": ops.Mul(), "sum": ops.Add()}


@reads(*_CELLS)
def _recurrent(call: KerasCall) -> list[Value]:
    """Keras gives the results of a layer that goes backwards in the order of their making."""
    y, *states = _in_time_order(call, _initial_states(call))
    if call.settings.flag("go_backwards") and y.rank == 3:
        y = call.cut(y, 1, ops.Span(step=-1))
    return [y, *states]


@reads("Bidirectional")
def _bidirectional(call: KerasCall) -> list[Value]:
    initial, weights, results = _initial_states(call), call.weights, []
    half, layers = len(initial) // 2, directions(call.settings)
    for layer, states in zip(layers, (initial[:half], initial[half:]), strict=True):
        if layer.kind not in _CELLS:
            raise DeclinedError(f"it wraps a {layer.kind}")
        inner = replace(call, kind=layer.kind, settings=layer.settings, weights=weights)
        results.append(_in_time_order(inner, states))
        weights = weights[2 + layer.settings.flag("use_bias", default=True) :]
    (forward, *forward_states), (backward, *backward_states) = results
    both = [forward, backward]
    if layers[0].settings.flag("go_backwards") and forward.rank == 3:
        both = [call.cut(y, 1, ops.Span(step=-1)) for y in both]
    return [*_merged(call, both), *forward_states, *backward_states]


def _merged(call: KerasCall, both: list[Value]) -> list[Value]:
    if not call.settings.has("merge_mode"):
        return both
    mode = call.settings.text("merge_mode")
    require(mode in ("concat", *_MERGES), f"there is no merge_mode {mode}")
    y = call.emit(_MERGES.get(mode, ops.Concat(both[0].rank - 1)), *both)
    return [call.affine(y, 0.5) if mode == "ave" else y]


def _initial_states(call: KerasCall) -> list[Value]:
    """Keras 2 lists them after the sequence."""
    if call.argument(2) is not None:
        raise DeclinedError("it has a mask")
    x, *given = call.tensors(0, "sequences")
    if call.argument(1, "initial_state") is not None:
        given = call.tensors(1, "initial_state")
    kept = list(map(call.as_value, call.settings.items(KEPT_STATE)))
    if kept and given:
        raise DeclinedError("it is stateful, and has an initial state too")
    require(all(each.shape[0] == x.shape[0] for each in kept), "its state has another batch")
    return kept or given


def _in_time_order(call: KerasCall, initial: Sequence[Value]) -> list[Value]:
    settings, cell = call.settings, _CELLS[call.kind]
    if settings.flag("time_major"):
        raise DeclinedError("its batch must come first")
    if settings.flag("stateful") and not initial:
        raise DeclinedError("it is stateful, and is called more than once")
    x, units = call.tensors(0, "sequences")[0], settings.integer("units")
    require(x.rank == 3, "its input must be a batch of sequences")
    rows = cell.gates * units
    parameters = [
        call.stored(call.weight(0, (x.shape[2], rows)).T, "kernel"),
        call.stored(call.weight(1, (units, rows)).T, "recurrent_kernel"),
        *(call.stored(bias, "bias") for bias in _biases(call, rows)),
    ]
    states = initial or [call.filled((1, units), 0, x.dtype)] * cell.states
    require(len(states) == cell.states, f"it needs {cell.states} initial states")
    sequence, *last = _apply(call, x, *states, *parameters)
    return [sequence if settings.flag("return_sequences") else last[0], *last]


def _biases(call: KerasCall, rows: int) -> list[Array]:
    count, zeros = _CELLS[call.kind].biases, np.zeros(rows, np.float32)
    if not call.settings.flag("use_bias", default=True):
        return [zeros] * count
    if call.settings.flag("reset_after"):
        return list(call.weight(2, (count, rows)))
    return [call.weight(2, (rows,)), zeros][:count]


def _apply(call: KerasCall, *operands: Value) -> Sequence[Value]:
    settings, reverse = call.settings, call.settings.flag("go_backwards")
    own, gate = settings.get("activation"), settings.get("recurrent_activation") or "sigmoid"
    op = _CELLS[call.kind](reverse=reverse)
    if isinstance(op, ops.Gru):
        op = replace(op, reset_after=settings.flag("reset_after"))
    curve = PLAIN.get(activation_name(own))
    if isinstance(op, ops.Rnn) and isinstance(curve, ops.Pointwise):
        return call.b.add_many(replace(op, activation=curve), *operands)
    if (activation_name(own), activation_name(gate)) == ("tanh", "sigmoid"):
        return call.b.add_many(op, *operands)
    op.shapes(*(each.shape for each in operands))  # refuses operands that do not fit
    swaps = {ops.Tanh: find_activation(call, own), ops.Logistic: find_activation(call, gate)}

    def visit(node: Node, b: Rewriter) -> Value | Sequence[Value]:
        for usual, activation in swaps.items():
            if isinstance(node.op, usual):
                return activation(b, b.mapped(node.input))
        return b.reconnect(node).outputs

    return op.as_scan(call.b, *operands, vary=lambda step: rebuild(step, visit))
