"""The halo of the library's d32 layout, and the reshapes that renew it.

`hexagon_nn_prepare` keeps pictures in blocks of 32 channels, with spare rows and columns around
them. A window fills those with its padding, in place. Some kernels hand on a narrower halo than
they were given, and the next window then fails, or reads other pixels without a word. So a node
that is right alone can be wrong in a graph.

A Reshape has no d32 form: the library converts to the plain layout, and back with a full halo.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import numpy as np

from requant.ir import Array, DType, Shape, TensorType
from requant.numerics.windows import Pair, Window
from requant.targets.hexagon.graph import Const, HexagonGraph, Operation, PaddingMode, Ref

DEPTH_BLOCK = 32
_PIXELS_PER_VECTOR = 4
_SUPERNODE_INPUTS = 12  # Channel scales may follow.

_WRITE_IN_PLACE = ("Supernode_8x8p32to8", "QuantizedMaxPool_8")

_ALIGNED_POOLS = {((2, 2), (2, 2)), ((3, 3), (1, 1)), ((3, 3), (2, 2))}
"""The kernels and strides of the hand-written max pools, which assume a full left halo."""


class Halo(NamedTuple):
    """The spare rows above and below a picture, and the spare columns to its left.

    A plain tensor counts as full, since it will be once converted. Where the library may leave
    either of two halos, the lesser stands for both.
    """

    rows: int = 4
    left: int = 4

    def right(self, width: int) -> int:
        """Each row is filled up to a whole vector."""
        return -(self.left + width) % _PIXELS_PER_VECTOR


FULL = Halo()


@dataclass(frozen=True)
class _Tensor:
    type: TensorType
    halo: Halo = FULL
    producer: str = ""

    @property
    def shape(self) -> Shape:
        return self.type.shape


@dataclass(frozen=True)
class _Call:
    """A node, with what is known of its inputs."""

    node: Operation
    inputs: Sequence[_Tensor]
    constants: Mapping[Ref, Array]

    def integers(self, index: int) -> list[int]:
        return [int(n) for n in self.constants[self.node.inputs[index]].flat]

    def window(self) -> Window:
        x = self.inputs[0].shape
        if self.node.op == "QuantizedMaxPool_8":
            kernel, stride = _size(self.inputs[3].shape), _size(self.inputs[4].shape)
        else:
            height, width, _, _ = self.inputs[1].shape
            kernel, stride = (height, width), _size(self.inputs[6].shape)
        window = Window(kernel, stride)
        return window.same(_size(x)) if self.node.padding is PaddingMode.SAME else window


def _size(shape: Shape) -> Pair:
    return shape[1], shape[2]


def renew_halos(graph: HexagonGraph) -> HexagonGraph:
    """Put a Reshape before each operand that its reader would misread. Readers share one."""
    constants = {Ref(node.id): node.data for node in graph.constants}
    tensors = {
        ref: _Tensor(TensorType(DType.of(data), data.shape)) for ref, data in constants.items()
    }
    ids = count(max(node.id for node in graph.nodes) + 1)
    nodes: list[Const | Operation] = []
    copies: dict[Ref, Ref] = {}

    def copy(ref: Ref, layer: str) -> Ref:
        if ref not in copies:
            type = tensors[ref].type
            shape = Const(next(ids), np.array([[[type.shape]]], np.int32))
            inputs = (ref, Ref(shape.id))
            reshape = Operation(next(ids), "Reshape", PaddingMode.NA, inputs, (type,), layer)
            nodes.extend((shape, reshape))
            copies[ref] = Ref(reshape.id)
            tensors[copies[ref]] = _Tensor(type)
        return copies[ref]

    def call(node: Operation) -> _Call:
        return _Call(node, [tensors[ref] for ref in node.inputs], constants)

    for node in graph.nodes:
        if isinstance(node, Operation):
            if (index := _misread_operand(call(node))) is not None:
                inputs = list(node.inputs)
                inputs[index] = copy(inputs[index], node.layer)
                node = replace(node, inputs=tuple(inputs))
            halo = _result_halo(call(node))
            for index, type in enumerate(node.outputs):
                tensors[Ref(node.id, index)] = _Tensor(type, halo, node.op)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _result_halo(call: _Call) -> Halo:
    node = call.node
    if not (node.inputs and node.outputs):
        return FULL
    given = call.inputs[0].halo
    _, height, width, _ = shape = node.outputs[0].shape
    is_pixel = height == width == 1
    match node.op:
        case "DepthwiseSupernode_8x8p32to8":
            window = call.window()
            return Halo(left=(given.left - window.padding[1][0]) // window.stride[1])
        case "QuantizedAvgPool_8":
            return Halo(1 if height == 1 else FULL.rows, 2 if is_pixel else FULL.left)
        case "QuantizedConcat_8" if is_pixel:
            return FULL  # It stays plain.
        case "QuantizedConcat_8" | "QuantizedTransposeConv2d_8x8p32to8":  # which may end in one
            return Halo(0 if height == 1 else FULL.rows, 0 if width == 1 else FULL.left)
        case "SpaceToBatchND_8" | "BatchToSpaceND_8" | "DepthToSpace_8" if height == 1:
            return Halo(rows=1)
        case "QuantizedResizeBilinear_8":
            return given if shape == call.inputs[0].shape else Halo(rows=given.rows)
        case "QuantizedAdd_8p8to8" | "QuantizedSub_8p8to8":
            return next(x.halo for x in call.inputs[:2] if x.shape == shape)
        case "QuantizedSplit_8" if call.integers(0) == [3] and not is_pixel:
            return call.inputs[1].halo
        case "Requantize_8to8" | "QuantizedSoftmax_8":
            return given
    return FULL


def _misread_operand(call: _Call) -> int | None:
    """The index of the input that must be copied first, if any."""
    match call.node.op:
        case "Supernode_8x8p32to8" if not _convolution_fits(call):
            return 0
        case "DepthwiseSupernode_8x8p32to8" if not _depthwise_fits(call):
            return 0
        case "QuantizedMaxPool_8" if not _max_pool_fits(call):
            return 0
        case "QuantizedConcat_8" if _repeats_in_place(call):
            return 1
    return None


def _holds_padding(x: _Tensor, window: Window) -> bool:
    """Padding that passes the end of a row goes into the left halo of the next.

    Above the upper padding, one more row is cleared, be it another tensor's memory.
    """
    (top, bottom), (left, right) = window.padding
    spill = max(right - x.halo.right(x.shape[2]), 0)
    rows = max(top + bool(top), bottom + bool(spill))
    return rows <= x.halo.rows and max(left, spill) <= x.halo.left


def _convolution_fits(call: _Call) -> bool:
    return _holds_padding(call.inputs[0], call.window())


def _depthwise_fits(call: _Call) -> bool:
    """The 3x3 kernel for one scale and a stride of 2 gets its first vector of pixels wrong."""
    window, has_one_scale = call.window(), len(call.inputs) == _SUPERNODE_INPUTS
    spoils_first_vector = has_one_scale and window.kernel == (3, 3) and window.stride[1] == 2
    least_left = _PIXELS_PER_VECTOR if spoils_first_vector else 1
    return _convolution_fits(call) and call.inputs[0].halo.left >= least_left


def _max_pool_fits(call: _Call) -> bool:
    """A max pool that finds too few rows keeps its upper and lower padding in a buffer instead."""
    x, window = call.inputs[0], _trimmed(call.window(), _size(call.inputs[0].shape))
    if _size(call.node.outputs[0].shape) == (1, 1):
        return True
    if (window.kernel, window.stride) in _ALIGNED_POOLS and x.halo.left != FULL.left:
        return False
    if call.node.padding is PaddingMode.SAME and x.halo.left == 0:
        return False  # Clearing no columns clears a whole vector of pixels.
    return _holds_padding(x, replace(window, padding=((0, 0), window.padding[1])))


def _trimmed(window: Window, size: Pair) -> Window:
    """Along an axis with one result, a max pool drops its padding and its stride."""
    kernel, stride, padding = list(window.kernel), list(window.stride), list(window.padding)
    for axis, results in enumerate(window.output_size(size)):
        if results == 1:
            kernel[axis] = min(kernel[axis] - padding[axis][0], size[axis])
            stride[axis], padding[axis] = 1, (0, 0)
    return Window((kernel[0], kernel[1]), (stride[0], stride[1]), padding=(padding[0], padding[1]))


def _repeats_in_place(call: _Call) -> bool:
    """Some nodes write whole blocks straight into their concatenation, but each to one place.

    If any part comes from another node, all are copied instead.
    """
    parts = slice(1, 1 + len(call.inputs) // 3)
    refs = call.node.inputs[parts]
    is_in_place = call.integers(0) == [3] and all(
        x.producer in _WRITE_IN_PLACE and x.shape[3] % DEPTH_BLOCK == 0 for x in call.inputs[parts]
    )
    return is_in_place and len(set(refs)) < len(refs)
