"""Matrix products."""

import math
from collections.abc import Iterable

import numpy as np

from requant import ops
from requant.formats.importer import DeclinedError
from requant.formats.onnx.call import OnnxCall, known_values, reads
from requant.ir import Value, expect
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
