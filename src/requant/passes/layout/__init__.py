"""Removing the transposes that a channels-first model gets round each picture operator."""

from requant.passes.layout.orders import TO_NCHW, TO_NHWC
from requant.passes.layout.ports import picture_ports, settle_layout, transpose_ports
from requant.passes.layout.propagation import propagate_layout
from requant.passes.layout.rearranging import reshaped, stored_weights, transposed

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
