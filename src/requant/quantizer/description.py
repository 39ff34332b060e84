"""All that quantization knows of a target."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from requant import ops
from requant.ir import DType, Node, Registry
from requant.legalize import Limits
from requant.quantizer.layers import LayerTypes
from requant.quantizer.rules import ScaleRule
from requant.solver import Candidate, Scheme


@dataclass(frozen=True)
class Storage:
    """How a target holds the layers of one activation type."""

    activations: Candidate
    bias: DType = DType.INT32
    accumulator_bits: int = 32


INT8_STORAGE = Storage(Candidate(DType.INT8, Scheme.ASYMMETRIC))
INT16_STORAGE = Storage(Candidate(DType.INT16, Scheme.SYMMETRIC), DType.INT64, 48)


@dataclass(frozen=True)
class Description:
    name: str

    like: str
    """The arithmetic that the executor uses to stand in for the target."""

    limits: Limits

    rules: Registry[ScaleRule]

    storage: Mapping[DType, Storage] = field(
        default_factory=lambda: {DType.INT8: INT8_STORAGE, DType.INT16: INT16_STORAGE}
    )
    """By the activation types that a user can ask for."""

    weights: tuple[DType, ...] = (DType.INT8,)

    min_channel_ratio: float = 0.0
    """The least that a channel's weight scale may be, as a share of the layer's largest."""

    fuses_casts: bool = False
    """Whether it joins a cast of plain integers to the quantize after it, needing no table."""

    def declines(self, node: Node, types: LayerTypes) -> str | None:
        """Why a float node has no kernel at these types, which may be float; None if it has one."""
        if isinstance(node.op, ops.Opaque) and not types.activations.is_float:
            return "requant has no integer form of it"
        return self.limits.declines(node, *types)
