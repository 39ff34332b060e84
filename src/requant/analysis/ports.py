"""Ports: describing them, pairing a quantized model's with the float one's, and feeding them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from requant.ir import Array, Batch, Shape, TensorType
from requant.runtime.fidelity import real, stored
from requant.support.errors import ModelError

Ports = Mapping[str, TensorType]


@dataclass(frozen=True)
class Port:
    """An input or an output. Real values are scale * (code - zero_point)."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    scale: float | None
    zero_point: int | None
    open_batch: bool = False


def describe_ports(types: Ports, open_batch: frozenset[str] = frozenset()) -> tuple[Port, ...]:
    ports = []
    for name, type in types.items():
        grid = type.quantization
        scale, zero = (grid.scale, grid.zero_point) if grid and grid.axis is None else (None, None)
        ports.append(Port(name, str(type.dtype), type.shape, scale, zero, name in open_batch))
    return tuple(ports)


def pair_ports(reference: Ports, quantized: Ports, kind: str) -> dict[str, str]:
    """For each port of the quantized model, the float model's: by name, or the next of its size."""
    unclaimed = [port for port in reference if port not in quantized]
    pairs = {}
    for port, type in quantized.items():
        candidates = [port] if port in reference else unclaimed
        twin = next((each for each in candidates if reference[each].size == type.size), None)
        if twin is None:
            raise ModelError(
                f"The models' {kind} differ: {_listed(reference)} in the float one, "
                f"{_listed(quantized)} in the quantized one. "
                "Compare a model with the one that it was made from."
            )
        candidates.remove(twin)
        pairs[port] = twin
    return pairs


def _listed(ports: Ports) -> str:
    return ", ".join(f"{port} {list(type.shape)}" for port, type in ports.items())


def laid_out(batch: Array, shape: Shape) -> Array:
    """A batch of a tensor, in the shape that the other model gives it: NHWC or NCHW."""
    if batch.shape[1:] != shape and batch.ndim == 5:
        for order in ((0, 1, 3, 4, 2), (0, 1, 4, 2, 3)):
            if batch.transpose(order).shape[1:] == shape:
                return np.ascontiguousarray(batch.transpose(order))
    return batch.reshape(len(batch), *shape)


def feed(batch: Batch, reference: Ports, quantized: Ports) -> Batch:
    """Samples for the float model's inputs, as the quantized one's take them."""
    pairs = pair_ports(reference, quantized, "inputs")
    values = {port: real(batch[port], type) for port, type in reference.items()}
    return {
        port: stored(laid_out(values[pairs[port]], type.shape), type)
        for port, type in quantized.items()
    }
