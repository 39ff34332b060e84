"""A graph as the hexagon_nn API takes it: numbered nodes over 4-D tensors, producers first."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from requant.ir import Array, DType, Shape, TensorType

RANK = 4


class Padding(IntEnum):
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
    padding: Padding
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
