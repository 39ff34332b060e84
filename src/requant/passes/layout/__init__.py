"""Removing the transposes that a channels-first model gets round each picture operator."""

from requant.passes.layout.permutations import (
    TO_NCHW,
    TO_NHWC,
    reshaped,
    stored_weights,
    transposed,
)
from requant.passes.layout.propagation import (
    picture_ports,
    propagate_layout,
    settle_layout,
    transpose_ports,
)

__all__ = [
    "TO_NCHW",
    "TO_NHWC",
    "picture_ports",
    "propagate_layout",
    "reshaped",
    "settle_layout",
    "stored_weights",
    "transpose_ports",
    "transposed",
]
