"""A model's ports, as users see them."""

from dataclasses import dataclass

from requant.runtime.base import Ports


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
