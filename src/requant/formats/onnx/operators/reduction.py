"""Operators that collapse axes."""

from requant import ops
from requant.formats.folding import from_front
from requant.formats.onnx.call import NUMBERS, Call, reads
from requant.formats.onnx.tensors import Declined
from requant.ir import DType, Value
from requant.ops.shapes import with_length

_PLAIN = {
    "ReduceMean": ops.Mean,
    "ReduceSum": ops.Sum,
    "ReduceMax": ops.ReduceMax,
    "ReduceMin": ops.ReduceMin,
}
_SUMS = {  # what is done before the sum, and after it
    "ReduceL1": (ops.Abs(), None),
    "ReduceL2": (ops.Square(), ops.Sqrt()),
    "ReduceSumSquare": (ops.Square(), None),
    "ReduceLogSum": (None, ops.Log()),
}


def _reduced(n: Call, kind: type[ops.Reduction], x: Value, *, keep: bool = False) -> Value:
    if not x.type.size:
        raise Declined("its input has no elements")
    every = [] if n.attribute("noop_with_empty_axes") else range(x.rank)
    axes = sorted({from_front(axis, x.rank) for axis in n.integers("axes", 1) or every})
    return n.emit(kind(tuple(axes), keep or bool(n.attribute("keepdims", 1))), x) if axes else x


@reads(*_PLAIN, types=NUMBERS)
def plain(n: Call) -> Value:
    return _reduced(n, _PLAIN[n.kind], n.x)


@reads(*_SUMS)
def sum_between(n: Call) -> Value:
    before, after = _SUMS[n.kind]
    total = _reduced(n, ops.Sum, n.emit(before, n.x) if before else n.x)
    return n.emit(after, total) if after else total


@reads("ReduceLogSumExp")
def log_sum_exp(n: Call) -> Value:
    peak = _reduced(n, ops.ReduceMax, n.x, keep=True)
    total = _reduced(n, ops.Sum, n.emit(ops.Exp(), n.emit(ops.Sub(), n.x, peak)))
    return n.emit(ops.Add(), n.emit(ops.Log(), total), n.reshape(peak, total.shape))


@reads("ArgMax", "ArgMin", types=NUMBERS)
def arg_extreme(n: Call) -> Value:
    axis = n.axis(0)
    op = (ops.ArgMax if n.kind == "ArgMax" else ops.ArgMin)(axis, DType.INT64)
    if n.attribute("select_last_index"):
        from_end = n.emit(op, n.cut(n.x, axis, ops.Span(step=-1)))
        index = n.emit(ops.Sub(), n.x.shape[axis] - 1, from_end)
    else:
        index = n.emit(op, n.x)
    if not n.attribute("keepdims", 1):
        return index
    return n.reshape(index, with_length(n.x.shape, axis, 1))
