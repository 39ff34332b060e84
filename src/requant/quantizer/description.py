"""All that quantization knows of a target."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from requant.ir import DType, Graph, Node, Registry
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

    legalize: Callable[[Graph, DType], Graph]
    """Rewrites a float graph into operators that have kernels for an activation type."""

    declines: Callable[[Node, LayerTypes], str | None]
    """Why a float node has no kernel at these types; None if it has one.

    It is asked about FLOAT32 activations too: a target without float declines them all.
    """

    rules: Registry[ScaleRule]

    storage: Mapping[DType, Storage] = field(
        default_factory=lambda: {DType.INT8: INT8_STORAGE, DType.INT16: INT16_STORAGE}
    )
    """By the activation types that a user can ask for."""

    weights: tuple[DType, ...] = (DType.INT8,)

    per_channel: Callable[[Node, LayerTypes], bool] = lambda node, types: True
    """Whether a layer's weights may have a scale for each channel."""

    operand_type: Callable[[Node, int, LayerTypes], DType] = lambda node, index, types: (
        types.activations
    )
    """The activation type in which a layer wants one of its operands."""

    scale_limit: Callable[[Node, LayerTypes], float] = lambda node, types: math.inf
    """The scale that a layer's operands must stay under for its integer kernel to work."""

    min_channel_ratio: float = 0.0
    """The least that a channel's weight scale may be, as a share of the layer's largest."""

    fuses_casts: bool = False
    """Whether it joins a cast of plain integers to the quantize after it, needing no table."""
