"""Dense layers, embeddings and attention."""

import math

import numpy as np

from requant import ops
from requant.formats.importer import DeclinedError
from requant.formats.keras.call import KerasCall, reads
from requant.formats.keras.layers.activations import activated
from requant.ir import DType, Shape, Value

_MASKED_SCORE = -1e9
_HEADS_FIRST = (0, 2, 1, 3)


@reads("Dense")
def _dense(call: KerasCall) -> Value:
    x, units = call.real_x, call.settings.integer("units")
    kernel = call.kernel(call.weight(0, (x.shape[-1], units)))
    return activated(call, call.dense(x, kernel, *call.bias(1, units)))


@reads("Embedding")
def _embedding(call: KerasCall) -> Value:
    shape = call.settings.integer("input_dim"), call.settings.integer("output_dim")
    indices = call.x if call.x.dtype is DType.INT64 else call.cast(call.x, DType.INT32)
    return call.emit(ops.Gather(0), call.stored(call.weight(0, shape), "embeddings"), indices)


@reads("MultiHeadAttention")
def _attention(call: KerasCall) -> list[Value]:
    """It attends over all the axes between the batch and the features, taken as one."""
    settings = call.settings
    query, value = call.tensor(0, "query"), call.tensor(1, "value")
    key = value if call.argument(2, "key") is None else call.tensor(2, "key")
    for name in ("use_gate", "sliding_window", "query_mask", "value_mask", "key_mask"):
        if settings.flag(name):
            raise DeclinedError(f"its {name} is not supported")
    if settings.items("attention_axes") not in ([], list(range(1, query.rank - 1))):
        raise DeclinedError("it attends over only some of its axes")
    heads, depth = settings.integer("num_heads"), settings.integer("key_dim")
    has_bias = settings.flag("use_bias", default=True)

    def projected(index: int, x: Value, ins: Shape, outs: Shape, gain: float = 1) -> Value:
        index *= 1 + has_bias
        kernel = call.weight(index, (*ins, *outs)).reshape(math.prod(ins), -1) * gain
        bias = [call.weight(index + 1, outs).ravel() * gain] if has_bias else []
        return call.dense(x, call.stored(kernel, "kernel"), *(call.stored(b, "bias") for b in bias))

    def by_head(index: int, x: Value, width: int, gain: float = 1) -> Value:
        y = projected(index, x, x.shape[-1:], (heads, width), gain)
        return call.transpose(call.reshape(y, (x.shape[0], -1, heads, width)), _HEADS_FIRST)

    width = settings.integer("value_dim", default=depth)
    queries, keys = by_head(0, query, depth, 1 / math.sqrt(depth)), by_head(1, key, depth)
    scores = call.emit(ops.BatchMatMul(transpose_b=True), queries, keys)
    shares = call.emit(ops.Softmax(), _masked(call, scores))
    mixed = call.transpose(
        call.emit(ops.BatchMatMul(), shares, by_head(2, value, width)), _HEADS_FIRST
    )
    mixed = call.reshape(mixed, (*query.shape[:-1], heads * width))
    outs = settings.integers("output_shape", default=query.shape[-1])
    y = call.reshape(projected(3, mixed, (heads, width), outs), (*query.shape[:-1], *outs))
    return [y, call.reshape(shares, (*shares.shape[:2], *query.shape[1:-1], *key.shape[1:-1]))]


def _masked(call: KerasCall, scores: Value) -> Value:
    """Scores are [batch, head, query, key]."""
    if call.settings.flag("use_causal_mask"):
        call.b.allot(DType.FLOAT32, scores.shape[2:])
        scores = call.emit(ops.Add(), scores, np.triu(np.full(scores.shape[2:], _MASKED_SCORE), 1))
    if call.settings.has("attention_mask"):
        mask = call.cast(call.as_value(call.settings.get("attention_mask")), DType.FLOAT32)
        if mask.rank == 3:
            mask = call.reshape(mask, (mask.shape[0], 1, *mask.shape[1:]))
        penalty = call.affine(call.emit(ops.Sub(), 1, mask), _MASKED_SCORE)
        scores = call.emit(ops.Add(), scores, penalty)
    return scores
