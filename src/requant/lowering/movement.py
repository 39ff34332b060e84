"""Operators that move codes about. With one old exception, the kernels pay no heed to scales."""

from functools import partial
from itertools import accumulate, pairwise, starmap

import numpy as np

from requant import ops
from requant.ir import DType, Node, Value
from requant.lowering.arithmetic import Arithmetic
from requant.lowering.registry import (
    on_anything,
    require_codes,
    require_one_scale,
    require_one_type,
    require_same_scale,
)
from requant.lowering.scaling import checked
from requant.lowering.term import Term
from requant.numerics.rounding import round_half_away
from requant.numerics.tables import all_codes
from requant.numerics.windows import Pair
from requant.ops.movement import Shuffle


@on_anything.register(ops.Reshape, ops.Transpose, ops.Slice, ops.Tile, ops.Gather)
def primitive(node: Node, _: Arithmetic, x: Term, *indices: Term) -> Term:
    return x.emit(node.op, *indices)


@on_anything.register(ops.Select)
def select(node: Node, _: Arithmetic, if_true: Term, if_false: Term, condition: Term) -> Term:
    require_one_type(if_true, if_false)
    return if_true.emit(node.op, if_false, condition)


@on_anything.register(ops.Concat)
def concat(node: Node, _: Arithmetic, *parts: Term) -> Term:
    require_one_type(*parts)
    output = node.output
    if output.dtype is DType.UINT8 and output.is_quantized:
        parts = tuple(map(partial(_rescale_part, output), node.inputs, parts))
    elif output.dtype is DType.INT8:
        require_same_scale(output, *node.inputs)
    return parts[0].emit(node.op, *parts[1:])


def _rescale_part(output: Value, source: Value, part: Term) -> Term:
    """The uint8 kernel brings each part to the output's scale, in float32."""
    if source.type.quantization in (None, output.quantization):
        return part
    require_codes(source, output)
    ratio = source.scale * (1 / np.float32(output.scale))
    checked(ratio, limit=2**22)
    steps = round_half_away(all_codes(DType.UINT8) * ratio + -source.zero_point * ratio)
    return part.look_up(np.clip(steps + output.zero_point, 0, 255).astype(np.uint8))


@on_anything.register(ops.Pad)
def pad(node: Node[ops.Pad], _: Arithmetic, x: Term, fill: Term | None = None) -> Term:
    if fill is None:
        return _pad_with_zero(x, node.op.amounts, node.output)
    require_one_type(x, fill)
    require_same_scale(node.output, node.inputs[1])
    return x.emit(node.op, fill)


def _pad_with_zero(x: Term, amounts: tuple[Pair, ...], output: Value) -> Term:
    if output.is_quantized:
        require_one_scale(output)
    return x.apply(ops.Pad(amounts), x.like(output.zero_point if output.is_quantized else 0))


@on_anything.register(ops.MirrorPad)
def mirror_pad(node: Node[ops.MirrorPad], _: Arithmetic, x: Term) -> Term:
    for axis, amounts in enumerate(node.op.amounts):
        along_axis = ops.MirrorPad((amounts,), node.op.repeat_edge)
        x = x.take(along_axis.evaluate(np.arange(x.shape[axis])), axis)
    return x


@on_anything.register(ops.Split)
def split(node: Node[ops.Split], _: Arithmetic, x: Term) -> list[Term]:
    def part(start: int, stop: int) -> Term:
        spans = [ops.Span()] * len(x.shape)
        spans[node.op.axis] = ops.Span(start, stop)
        return x.apply(ops.Slice(tuple(spans)))

    return list(starmap(part, pairwise(accumulate(node.op.lengths, initial=0))))


@on_anything.register(ops.Broadcast)
def broadcast(node: Node, _: Arithmetic, x: Term) -> Term:
    return x.broadcast(node.output.shape)


def _shuffled(x: Term, shuffle: Shuffle) -> Term:
    return x.reshape(shuffle.split).transpose(shuffle.order).reshape(shuffle.merged)


@on_anything.register(ops.SpaceToDepth, ops.DepthToSpace)
def depth_shuffle(node: Node[ops.SpaceToDepth | ops.DepthToSpace], _: Arithmetic, x: Term) -> Term:
    return _shuffled(x, node.op.shuffle(x.shape))


@on_anything.register(ops.SpaceToBatch)
def space_to_batch(node: Node[ops.SpaceToBatch], _: Arithmetic, x: Term) -> Term:
    if np.any(node.op.margins):
        x = _pad_with_zero(x, node.op.amounts, node.output)
    return _shuffled(x, node.op.shuffle(x.shape))


@on_anything.register(ops.BatchToSpace)
def batch_to_space(node: Node[ops.BatchToSpace], _: Arithmetic, x: Term) -> Term:
    whole = _shuffled(x, node.op.shuffle(x.shape))
    spans = tuple(ops.Span(before, -after or None) for before, after in node.op.amounts)
    return whole.apply(ops.Slice(spans)) if np.any(node.op.margins) else whole
