"""QuantizeLinear and DequantizeLinear, which become float values on a trained grid.

QuantizeLinear is read as a FakeQuant and then a Quantize. Whatever reads the codes reaches back
past the Quantize, so one stays in the graph only where the codes are an output.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from requant import ops
from requant.formats.importer import DeclinedError, ElementType
from requant.formats.onnx.call import ANY_TYPE, OnnxCall, known_values, reads
from requant.formats.onnx.tensors import element
from requant.ir import Array, DType, Quantization, TensorType, Value, expect, is_a
from requant.support import diagnostics

_UINT8 = ElementType(DType.UINT8, 8)
_READ_CODES = ("DequantizeLinear", "Shape", "Size", "Identity")
_MOVE_CODES = frozenset(
    [
        "Concat",
        "DepthToSpace",
        "Expand",
        "Flatten",
        "Gather",
        "MaxPool",
        "Reshape",
        "Slice",
        "SpaceToDepth",
        "Split",
        "Squeeze",
        "Tile",
        "Transpose",
        "Unsqueeze",
    ]
)


@reads("QuantizeLinear")
def quantize(n: OnnxCall) -> Value:
    codes = _output_element(n)
    if not codes.dtype.is_integer or codes.bits > 16:
        raise DeclinedError(f"codes of {codes.dtype} are not supported")
    if (real := known_values(n.x)) is None:
        grid = _grid(n)
        return _codes(n, n.b.add(_snap(grid, codes), n.x), grid, codes)
    scales, offsets = _parameters(n)
    steps = np.rint(real / scales) + offsets
    result = n.b.constant(np.clip(steps, *_bounds(codes)), codes.dtype)
    n.b.elements[result] = codes
    return result


@reads("DequantizeLinear", types=ANY_TYPE)
def dequantize(n: OnnxCall) -> Value:
    x = n.x
    expect(x.dtype.is_integer, "its input must be codes")
    if x.is_constant:
        return _weights(n)
    if not n.attribute("block_size") and x.dtype.bits <= 16:
        grid = _grid(n)
        if not x.is_quantized and grid.axis is None:
            x = _adopt_grid(n, x, grid)
        if x.type.quantization == grid:
            return _real(n, x)
    scales, offsets = _parameters(n)
    return n.scaled(n.scaled(n.emit(ops.Cast(DType.FLOAT32), x), 1, -offsets), scales)


def is_given_codes(n: OnnxCall) -> bool:
    return n.kind not in _READ_CODES and any(x and x.is_quantized for x in n.operands)


def apply_to_codes(n: OnnxCall, apply: Callable[[OnnxCall], Sequence[Value]]) -> Sequence[Value]:
    """Apply an operator that stands between a QuantizeLinear and its DequantizeLinear."""
    x, grid = n.x, n.x.type.quantization
    if grid is not None and n.kind == "Clip":
        return [_narrowed(n)]
    data = n.all_operands if n.kind == "Concat" else [x]
    is_uniform = all(each.type.quantization == grid for each in data)
    if n.kind not in _MOVE_CODES or grid is None or grid.axis is not None or not is_uniform:
        raise DeclinedError("it works on quantized codes; put a DequantizeLinear before it")
    operands = [*(_real(n, each) for each in data), *n.operands[len(data) :]]
    codes = n.b.element(x)
    results = apply(replace(n, operands=operands))
    return [_codes(n, n.b.add(_snap(grid, codes), y), grid, codes) for y in results]


def _output_element(n: OnnxCall) -> ElementType:
    if zero_points := n.optional(2):
        return n.b.element(zero_points)
    stated = n.attribute("output_dtype")
    return element(stated) if stated else _UINT8


def _bounds(codes: ElementType) -> tuple[int, int]:
    lowest = -(1 << (codes.bits - 1)) if codes.dtype.lowest else 0
    return lowest, lowest + (1 << codes.bits) - 1


def _snap(grid: Quantization, codes: ElementType) -> ops.FakeQuant:
    """The same grid in signed codes."""
    lowest, highest = _bounds(codes)
    fit = lowest <= min(grid.zero_points) and max(grid.zero_points) <= highest
    expect(fit, "its zero point is no code")
    shift = (lowest + highest + 1) // 2
    signed = replace(grid, zero_points=tuple(zero - shift for zero in grid.zero_points))
    return ops.FakeQuant(signed, lowest - shift, highest - shift)


def _codes(n: OnnxCall, snapped: Value, grid: Quantization, codes: ElementType) -> Value:
    result = n.b.add(ops.Quantize(), snapped, like=TensorType(codes.dtype, (), grid))
    n.b.elements[result] = codes
    return result


def _real(n: OnnxCall, x: Value) -> Value:
    if x.producer and isinstance(x.producer.op, ops.Quantize):
        return x.producer.input
    return n.b.add(_snap(x.quantization, n.b.element(x)), n.b.add(ops.Dequantize(), x))


def _adopt_grid(n: OnnxCall, x: Value, grid: Quantization) -> Value:
    """An integer input has no scale in ONNX until a DequantizeLinear gives it one."""
    path = [x]
    while (node := path[-1].producer) and isinstance(node.op, ops.Transpose | ops.Reshape):
        path.append(node.input)
    if path[-1].producer is None and not path[-1].is_quantized:
        for value in path:
            n.b.relabel(value, type=replace(value.type, quantization=grid))
    return n.b.current(x)


def _narrowed(n: OnnxCall) -> Value:
    """A Clip of codes is how exporters spell widths that ONNX has no type for."""
    x, codes = n.x, n.b.element(n.x)
    real = _real(n, x)
    assert is_a(real.producer, ops.FakeQuant)
    snap = real.producer.op
    shift = x.quantization.zero_points[0] - snap.grid.zero_points[0]
    low, high = (
        int(n.constant(index).item()) - shift if n.optional(index) else default
        for index, default in ((1, snap.lowest), (2, snap.highest))
    )
    narrow = replace(snap, lowest=max(snap.lowest, low), highest=min(snap.highest, high))
    expect(narrow.lowest < narrow.highest, "it leaves no range")
    return _codes(n, n.b.add(narrow, real.producer.input), x.quantization, codes)


def _weights(n: OnnxCall) -> Value:
    x, codes = n.x, n.b.element(n.x)
    scales, offsets = _parameters(n)
    n.b.allot(DType.FLOAT32, x.shape)
    real = n.b.constant((x.array - offsets) * scales.astype(np.float64), name=f"{x.name}/real")
    if codes.bits > 16:  # a bias, whose scale follows from the others
        return real
    if n.attribute("block_size"):
        diagnostics.warn(f"{x.name}: its scales per block are dropped, and its values kept.")
        return real
    snap = _snap(_grid(n), codes)
    if not any(snap.grid.zero_points) and np.all(x.array > _bounds(codes)[0]):
        snap = replace(snap, lowest=snap.lowest + 1)
    return n.b.add(snap, real)


def _stated(n: OnnxCall) -> tuple[Array, Array]:
    scales = n.constant(1).astype(np.float32)
    zero_points = n.constant(2) if n.optional(2) else np.zeros(scales.shape)
    expect(zero_points.size == scales.size > 0, "it needs a zero point for each scale")
    return scales, zero_points.astype(np.int64).reshape(scales.shape)


def _grid(n: OnnxCall) -> Quantization:
    if n.attribute("block_size"):
        raise DeclinedError("scales per block are supported only on weights")
    scales, zero_points = _stated(n)
    if not np.all((scales > 0) & np.isfinite(scales)):
        raise DeclinedError("its scale must be positive")
    if scales.size == 1:
        return Quantization.per_tensor(scales.item(), zero_points.item())
    return Quantization.per_channel(scales, n.axis(1), zero_points)


def _parameters(n: OnnxCall) -> tuple[Array, Array]:
    """The scales and the zero points, shaped to meet the input."""

    def spread(values: Array) -> Array:
        if values.size == 1:
            return values.reshape(())
        axis, block = n.axis(1), n.attribute("block_size")
        length = n.x.shape[axis]
        if block:
            expect(block > 0 and values.ndim == n.x.rank, "its scales do not fit its blocks")
            return np.broadcast_to(values.take(np.arange(length) // block, axis), n.x.shape)
        expect(values.size == length, f"its scales do not fit axis {axis}")
        return values.reshape(-1, *[1] * (n.x.rank - 1 - axis))

    scales, zero_points = _stated(n)
    return spread(scales), spread(zero_points)
