"""Resizing. Where each output pixel reads is worked out, and then matched to a way to compute it.

ONNX has two dozen pairings of coordinate and rounding modes, of which many coincide at given
sizes. One that coincides with none of ours is spelled out with gathers.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from requant import ops
from requant.formats.importer import DeclinedError, from_front
from requant.formats.onnx.call import OnnxCall, reads
from requant.formats.onnx.operators.convolution import as_picture, from_picture
from requant.ir import Array, DType, Value, expect


class _Axis(NamedTuple):
    length: int
    resized: int
    scale: float


def _half_pixel(i: Array, axis: _Axis) -> Array:
    return (i + 0.5) / axis.scale - 0.5


_COORDINATES: dict[str, Callable[[Array, _Axis], Array]] = {
    "half_pixel": _half_pixel,
    "pytorch_half_pixel": lambda i, a: _half_pixel(i, a) * (a.resized > 1),
    "half_pixel_symmetric": lambda i, a: _half_pixel(i, a) + (a.length - a.resized / a.scale) / 2,
    "asymmetric": lambda i, a: i / a.scale,
    "tf_half_pixel_for_nn": lambda i, a: (i + 0.5) / a.scale,
    "align_corners": lambda i, a: i * (a.length - 1) / max(a.resized - 1, 1),
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_POLICIES: dict[str, Callable[[list[float]], float] | None] = {
    "stretch": None,
    "not_larger": min,
    "not_smaller": max,
}
_CONVENTIONS = ((False, False), (False, True), (True, False))  # align_corners, half_pixel
_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic"}


@reads("Resize", "Upsample")
def resize(n: OnnxCall) -> Value:
    mode = _MODES[n.choice("mode", "nearest", _MODES)]
    axes = _axes(n)
    if n.attribute("antialias") and mode != "nearest" and any(axis.scale < 1 for axis in axes):
        raise DeclinedError("antialiasing is not supported")
    positions = {
        index: _positions(n, axis, mode)
        for index, axis in enumerate(axes)
        if axis.scale != 1 or axis.resized != axis.length
    }
    if positions and mode != "cubic" and (y := _as_one_operator(n, positions, mode)):
        return y
    x = n.x
    for index, along in positions.items():
        x = n.pick(x, index, along) if mode == "nearest" else _blended(n, x, index, along, mode)
    return x


def _axes(n: OnnxCall) -> list[_Axis]:
    shape = n.x.shape
    stated = [from_front(axis, len(shape)) for axis in n.attribute("axes") or range(len(shape))]
    lengths = [shape[axis] for axis in stated]
    if sizes := n.integer_setting("sizes", 3):
        scales = [size / length for size, length in zip(sizes, lengths, strict=True)]
        policy = n.choice("keep_aspect_ratio_policy", "stretch", _POLICIES)
        if common := _POLICIES[policy]:
            scales = [common(scales)] * len(scales)
            sizes = [math.floor(scales[0] * length + 0.5) for length in lengths]
    else:
        scales = n.setting("scales", 2 if _has_modes(n) else 1) or []
        expect(len(scales) == len(lengths), "it needs a size or a scale for each axis")
        sizes = [int(np.float32(s) * np.float32(k)) for s, k in zip(scales, lengths, strict=True)]
    expect(min(sizes, default=0) > 0, "its result would be empty")
    axes = [_Axis(length, length, 1) for length in shape]
    for axis, length, size, scale in zip(stated, lengths, sizes, scales, strict=True):
        n.b.allot(DType.INT64, (size, 8))  # for the positions, and the weights of four taps
        axes[axis] = _Axis(length, size, scale)
    return axes


def _has_modes(n: OnnxCall) -> bool:
    return n.kind == "Resize" and n.opset >= 11


def _positions(n: OnnxCall, axis: _Axis, mode: str) -> Array:
    """Where along the input each output pixel lies; for the nearest pixel, its index."""
    default = "half_pixel" if _has_modes(n) else "asymmetric"
    coordinates = n.choice("coordinate_transformation_mode", default, _COORDINATES)
    if coordinates == "align_corners" and abs(axis.length * axis.scale - axis.resized) > 1e-3:
        raise DeclinedError(
            "runtimes disagree on align_corners at a scale that gives no whole size"
        )
    # In float32, as runtimes compute it: that decides the ties.
    positions = _COORDINATES[coordinates](np.arange(axis.resized, dtype=np.float32), axis)
    if mode != "nearest":
        return positions
    old_rounding = "floor" if axis.scale > 1 else "ceil"
    default = "round_prefer_floor" if _has_modes(n) else old_rounding
    nearest = _ROUNDINGS[n.choice("nearest_mode", default, _ROUNDINGS)](positions)
    return np.asarray(np.clip(nearest, 0, axis.length - 1), np.int32)


def _as_one_operator(n: OnnxCall, positions: dict[int, Array], mode: str) -> Value | None:
    x = n.x
    if x.rank in (3, 4) and min(positions) >= 2:
        picture, height = as_picture(n, x), x.rank - 2
        along = [positions.get(height) if x.rank == 4 else None, positions.get(x.rank - 1)]
        op = _matching_operator(picture, along, mode)
        return from_picture(n, n.emit(op, picture)) if op else None
    if x.rank == 4 and set(positions) <= {1, 2}:
        op = _matching_operator(x, [positions.get(1), positions.get(2)], mode)
        return n.emit(op, x) if op else None
    return None


def _matching_operator(x: Value, along: list[Array | None], mode: str) -> ops.Resize | None:
    lengths = x.shape[1:3]
    rows, columns = (np.arange(k) if p is None else p for p, k in zip(along, lengths, strict=True))
    kind = ops.ResizeNearest if mode == "nearest" else ops.ResizeBilinear
    for convention in _CONVENTIONS:
        op = kind((len(rows), len(columns)), *convention)
        if _reads_at(op, lengths[0], rows) and _reads_at(op, lengths[1], columns):
            return op
    return None


def _reads_at(op: ops.Resize, length: int, wanted: Array) -> bool:
    if isinstance(op, ops.ResizeNearest):
        return np.array_equal(op.sources(length, len(wanted)), wanted)
    centres = op.positions(length, len(wanted)) - op.half_pixel / 2
    return np.allclose(centres.clip(0, length - 1), wanted.clip(0, length - 1), 1e-6, 1e-6)


def _blended(n: OnnxCall, x: Value, axis: int, positions: Array, mode: str) -> Value:
    """A weighted sum of the two or four pixels round each position."""
    offsets = np.arange(-1, 3) if mode == "cubic" else np.arange(2)
    taps = np.floor(positions) + offsets[:, None]
    distances = np.abs(taps - positions)
    weights = (
        cubic(distances, n.attribute("cubic_coeff_a", -0.75)) if mode == "cubic" else 1 - distances
    )
    inside = taps.clip(0, x.shape[axis] - 1)
    if n.attribute("exclude_outside"):
        weights = weights * (inside == taps)
        weights = weights / weights.sum(0)
    shape = (-1, *[1] * (x.rank - 1 - axis))
    terms = [
        n.emit(ops.Mul(), n.pick(x, axis, indices), share.reshape(shape))
        for indices, share in zip(inside, weights, strict=True)
    ]
    return reduce(lambda a, b: n.emit(ops.Add(), a, b), terms)


def cubic(distance: Array, a: float) -> Array:
    """Keys's cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, a * (distance - 1) * (distance - 2) ** 2)
