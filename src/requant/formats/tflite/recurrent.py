"""TFLite's fused LSTM and SVDF, in both directions. Their states are variable tensors."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from requant import ops
from requant.formats.tflite.builder import Operand, SubgraphBuilder
from requant.formats.tflite.builtins import FUSED_ACTIVATIONS
from requant.formats.tflite.call import TfliteCall, only_if
from requant.formats.tflite.read_operators import reads
from requant.formats.tflite.schema import tfl
from requant.formats.tflite.versions import traits_of
from requant.formats.tflite.write_operators import WRITERS
from requant.ir import Array, DType, Node, Quantization, TensorType, Value, is_a
from requant.passes.layout.permutations import cheaply_transposed

_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_WEIGHTS, _RECURRENT, _BIASES, _STATES = range(1, 5), range(5, 9), range(12, 16), range(18, 20)
_OPERANDS = 24
"""The others are peepholes, a projection and layer norms."""

FUSED_LAYERS = (_LSTM, "SVDF")
"""Each has been given a further result for each variable tensor that it updates."""


@reads(_LSTM)
def _read_lstm(call: TfliteCall) -> Sequence[Value]:
    options, x = call.options("UnidirectionalSequenceLSTM"), call.x
    given = {index for index, operand in enumerate(call.operands) if operand}
    only_if(given == {0, *_WEIGHTS, *_RECURRENT, *_BIASES, *_STATES} and x.rank == 3)
    only_if(options.fusedActivationFunction == tfl.ActivationFunctionType.TANH)
    only_if(not options.diagonalRecurrentTensors and len(call.types) == 1 + len(_STATES))
    hidden, cell = map(call.operand, _STATES)
    only_if(hidden.rank == cell.rank == 2 and hidden.type.dtype is x.dtype)
    join = _joined_codes if x.is_quantized else _joined_reals
    parameters = [join(call, gates) for gates in (_WEIGHTS, _RECURRENT, _BIASES)]
    if x.is_quantized:
        _check_integer_lstm(call, hidden, cell, parameters)
    else:
        only_if(x.dtype is cell.dtype is DType.FLOAT32)
    clip = ops.Clamp(-options.cellClip, options.cellClip) if options.cellClip > 0 else ops.UNCLAMPED
    order = (1, 0, 2) if options.timeMajor else (0, 1, 2)
    operands = cheaply_transposed(call.b, x, order), hidden, cell, *parameters
    y, *states = call.b.add_many(ops.Lstm(clip, in_place=True), *operands, like=call.types)
    return [cheaply_transposed(call.b, y, order), *states]


def _check_integer_lstm(
    call: TfliteCall, hidden: Value, cell: Value, parameters: list[Value]
) -> None:
    bias = {DType.INT8: DType.INT32, DType.INT16: DType.INT64}.get(call.x.dtype)
    only_if([each.dtype for each in parameters] == [DType.INT8, DType.INT8, bias])
    only_if(hidden.is_quantized and cell.is_quantized and cell.dtype is DType.INT16)
    only_if(all(each.quantization.axis is None for each in (call.x, hidden, cell)))
    # LiteRT takes the hidden state's grid from the last intermediate, and Micro from the state.
    grids = [each.quantization for each in call.intermediates[4:]]
    only_if(grids == [hidden.quantization] or (not grids and call.x.dtype is DType.INT16))
    only_if(cell.scale > 0 and math.log2(cell.scale).is_integer())


def _joined_reals(call: TfliteCall, gates: range) -> Value:
    """The weights may be stored in fewer bits."""
    stored = [
        x.producer.input if is_a(x.producer, ops.Dequantize) else x
        for x in map(call.operand, gates)
    ]
    only_if(all(x.is_constant and x.dtype is not DType.UINT8 for x in stored))
    return call.b.constant(np.concatenate(list(map(ops.real_values, stored))), DType.FLOAT32)


def _joined_codes(call: TfliteCall, gates: range) -> Value:
    """Each gate has one scale, which each of its rows takes."""
    parts = list(map(call.operand, gates))
    codes = np.concatenate([call.constant(index) for index in gates])
    only_if(all(x.is_quantized and x.quantization.axis is None and not x.zero_point for x in parts))
    scales = np.concatenate([np.full(x.shape[0], x.scale) for x in parts])
    return call.b.constant(codes, parts[0].dtype, Quantization.per_channel(scales, 0))


def is_fused(op: ops.Recurrent) -> bool:
    return isinstance(op, ops.Lstm) and op.in_place and not op.reverse


@WRITERS.register(ops.Lstm)
def _write_lstm(node: Node[ops.Lstm], out: SubgraphBuilder) -> None:
    (x, hidden, _, *parameters), y = node.inputs, node.outputs[0]
    placed: dict[int, Operand] = {0: x}
    for gates, joined in zip((_WEIGHTS, _RECURRENT, _BIASES), parameters, strict=True):
        placed |= zip(gates, _by_gate(joined), strict=True)
    high = node.op.cell_clip.high
    options = tfl.UnidirectionalSequenceLSTMOptionsT(
        tfl.ActivationFunctionType.TANH, cellClip=high if math.isfinite(high) else 0
    )
    with out.updating(ops.held_states(node)) as variables:
        placed |= zip(_STATES, variables, strict=True)
        out.add(_LSTM, list(map(placed.get, range(_OPERANDS))), [y], options, traits_of(node))
        if x.is_quantized:  # Only the last is read, where there are no layer norms.
            blanks = (Value("", replace(hidden.type, shape=(0,))) for _ in range(5))
            out.operators[-1].intermediates = list(map(out.index, blanks))


def _by_gate(joined: Value) -> list[Value]:
    def gate(data: Array, first_row: int) -> Value:
        grid = joined.type.quantization
        grid = grid and Quantization.per_tensor(grid.scales[first_row])
        return Value("", TensorType(joined.dtype, data.shape, grid), data=data)

    return [gate(data, index * len(data)) for index, data in enumerate(np.split(joined.array, 4))]


@reads("SVDF")
def _read_svdf(call: TfliteCall) -> Sequence[Value]:
    """Only the integer one. In float it is carried along."""
    options, (x, features, times, bias, memory) = call.options("SVDF"), map(call.operand, range(5))
    only_if(x.dtype is features.dtype is call.types[0].dtype is DType.INT8 and len(call.types) == 2)
    only_if(times.dtype is memory.dtype and times.dtype in (DType.INT8, DType.INT16))
    only_if(bias.dtype is DType.INT32 and all(v.is_constant for v in (features, times, bias)))
    op = ops.Svdf(options.rank, call.activation(options.fusedActivationFunction), in_place=True)
    return call.b.add_many(op, x, memory, features, times, bias, like=call.types)


@WRITERS.register(ops.Svdf)
def _write_svdf(node: Node[ops.Svdf], out: SubgraphBuilder) -> None:
    (x, _, *parameters), y = node.inputs, node.outputs[0]
    options = tfl.SVDFOptionsT(node.op.rank, FUSED_ACTIVATIONS.index(node.op.activation))
    with out.updating(ops.held_states(node)) as (memory,):
        out.add("SVDF", [x, *parameters, memory], [y], options, traits_of(node))
