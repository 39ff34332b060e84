"""What the user may say about how a model is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from requant.ir import Shape


@dataclass(frozen=True)
class ReadOptions:
    """Names are ports or tensors of the source model, and shapes are in its own layout."""

    input_shapes: Mapping[str, Shape] = field(default_factory=dict)
    inputs: tuple[str, ...] = ()
    """Tensors that become the inputs. What computes them is dropped, supported or not."""
    outputs: tuple[str, ...] = ()
    keep_layout: bool = False
    """Leave channels-first pictures so at the ports, instead of making them NHWC."""
