"""Operators that stand for the nodes of a body: a settled branch, and loops, which are unrolled."""

from collections.abc import Callable, Sequence
from itertools import count

from onnx import GraphProto

from requant import ops
from requant.formats.importer import DeclinedError, from_front
from requant.formats.onnx.call import OnnxCall
from requant.ir import DType, Value, expect

Inline = Callable[[GraphProto, Sequence[Value]], Sequence[Value]]
"""It reads a body on these inputs, and gives its outputs."""

_MOST_STEPS = 2**12


def _branch(n: OnnxCall, inline: Inline) -> Sequence[Value]:
    """Exporters leave conditions on shapes, which are settled by now."""
    return inline(n.attribute("then_branch" if n.constant(0).item() else "else_branch"), [])


def _definition(n: OnnxCall, inline: Inline) -> Sequence[Value]:
    return inline(n.definition(), [])


def _loop(n: OnnxCall, inline: Inline) -> Sequence[Value]:
    """Without a condition of its own, it ignores its body's."""
    limit = n.constant(0).item() if n.optional(0) else None
    goes_on, carried = n.b.constant(n.constant(1) if n.optional(1) else True), n.operands_from(2)
    rows = []
    for step in count():
        if not goes_on.is_constant:
            raise DeclinedError("its length depends on the data")
        if (limit is not None and step >= limit) or not goes_on.array.item():
            break
        _check_length(step)
        inputs = n.b.constant(step, DType.INT64), goes_on, *carried
        verdict, *results = inline(n.attribute("body"), inputs)
        goes_on = verdict if n.optional(1) else goes_on
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return [*carried, *(n.stack(each, 0) for each in zip(*rows, strict=True))]


def _scan(n: OnnxCall, inline: Inline) -> Sequence[Value]:
    if n.opset < 9:
        raise DeclinedError("it has a batch, as before opset 9")
    operands, scanned = n.all_operands, n.attribute("num_scan_inputs")
    expect(0 < scanned <= len(operands), "it needs a sequence")
    carried, rows = operands[:-scanned], []
    sequences = [_steps(n, x, index) for index, x in enumerate(operands[-scanned:])]
    for now in zip(*sequences, strict=True):
        results = list(inline(n.attribute("body"), [*carried, *now]))
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    stacked = []
    for index, parts in enumerate(zip(*rows, strict=True)):
        axis, direction = _course(n, "output", index, parts[0].rank + 1)
        stacked.append(n.stack(parts[::direction], axis))
    return [*carried, *stacked]


def _steps(n: OnnxCall, x: Value, index: int) -> list[Value]:
    axis, direction = _course(n, "input", index, x.rank)
    _check_length(x.shape[axis])
    shape, times = (*x.shape[:axis], *x.shape[axis + 1 :]), range(x.shape[axis])[::direction]
    return [n.reshape(n.cut(x, axis, ops.Span(time, time + 1)), shape) for time in times]


def _course(n: OnnxCall, side: str, index: int, rank: int) -> tuple[int, int]:
    """The axis that a sequence runs along, and 1 or -1 for its direction."""
    axes, directions = (n.attribute(f"scan_{side}_{name}") for name in ("axes", "directions"))
    is_backwards = directions and directions[index]
    return from_front(axes[index] if axes else 0, rank), -1 if is_backwards else 1


def _check_length(steps: int) -> None:
    if steps > _MOST_STEPS:
        raise DeclinedError(f"it takes over {_MOST_STEPS:,} steps")


WITH_BODIES: dict[str, Callable[[OnnxCall, Inline], Sequence[Value]]] = {
    "If": _branch,
    "Loop": _loop,
    "Scan": _scan,
    "Attention": _definition,
    "RotaryEmbedding": _definition,
}
"""Those without a body of their own are read as the nodes that the standard defines them by."""
