"""A graph as the hexagon_nn API takes it: numbered nodes over 4-D tensors, producers first."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from requant.ir import Array, DType, Shape, TensorType

RANK = 4


class PaddingMode(IntEnum):
    NA = 0
    SAME = 1
    VALID = 2
    MIRROR_REFLECT = 3
    MIRROR_SYMMETRIC = 4


class Ref(NamedTuple):
    """One result of a node."""

    node: int
    result: int = 0


@dataclass(frozen=True, eq=False)
class Const:
    id: int
    data: Array


@dataclass(frozen=True)
class Operation:
    id: int
    op: str
    padding: PaddingMode
    inputs: tuple[Ref, ...]
    outputs: tuple[TensorType, ...]
    """The room that the library sets aside for each result. Scales travel as tensors, not here."""
    layer: str = ""


@dataclass(frozen=True, eq=False)
class HexagonGraph:
    """The ports name the results of the one INPUT node and the operands of the one OUTPUT node.

    They keep the model's own shapes, and the scales that a caller needs.
    """

    nodes: tuple[Const | Operation, ...]
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]

    @property
    def constants(self) -> list[Const]:
        return [node for node in self.nodes if isinstance(node, Const)]

    @property
    def operations(self) -> list[Operation]:
        return [node for node in self.nodes if isinstance(node, Operation)]


def as_4d(shape: Shape) -> Shape:
    """A short shape gains leading ones; a long one has its leading axes merged."""
    padded = (1,) * RANK + shape
    return (math.prod(padded[:-3]), *padded[-3:])


BOUND = TensorType(DType.FLOAT32, as_4d(()))
"""The type of a range's minimum or maximum."""


OP_IDS = {
    "INPUT": 0,
    "OUTPUT": 1,
    "QuantizedRelu_8": 21,
    "QuantizedReluX_8": 23,
    "QuantizedMaxPool_8": 25,
    "QuantizedAvgPool_8": 27,
    "QuantizedConcat_8": 31,
    "Reshape": 59,
    "QuantizedSlice_8": 65,
    "Requantize_32to8": 70,
    "MirrorPad_8": 101,
    "QuantizedSplit_8": 109,
    "QuantizedMul_8x8to32": 113,
    "QuantizedSoftmax_8": 121,
    "QuantizedMaximum_8": 129,
    "QuantizedMinimum_8": 131,
    "QuantizedPad_8": 136,
    "QuantizedAdd_8p8to8": 142,
    "QuantizedResizeBilinear_8": 143,
    "QuantizedTransposeConv2d_8x8p32to8": 160,
    "Supernode_8x8p32to8": 183,
    "DepthwiseSupernode_8x8p32to8": 184,
    "Gather_8": 202,
    "SpaceToBatchND_8": 211,
    "BatchToSpaceND_8": 212,
    "SpaceToDepth_8": 215,
    "DepthToSpace_8": 216,
    "QuantizedStridedSlice_8": 272,
    "QuantizedMin_8": 281,
    "QuantizedMax_8": 282,
    "Transpose_8": 283,
    "QuantizedSub_8p8to8": 300,
    "QuantizedTile_8": 303,
    "ArgMax_8toInt32": 318,
    "CastUInt8ToInt32": 329,
    "ResizeNearestNeighbor_8": 331,
    "ArgMin_8": 335,
    "QuantizedMean_8": 356,
    "L2Normalize_8_ref": 410,
    "Requantize_8to8": 421,
}
"""The numbers of the operators that we emit, in version 0x00021401 of the public library."""
