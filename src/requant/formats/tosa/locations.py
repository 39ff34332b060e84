"""What requant keeps in an operator's location, a text that TOSA leaves to its users.

It is JSON: the source layer's name, and the scales of the operator's tensors, so that a graph that
is read back can take and give real values.
"""

import json
from typing import NamedTuple

from requant.formats.tosa.program import Operator
from requant.ir import Quantization

_VERSION = 1
_LARGEST_SCALE = 2.0**127


class Location(NamedTuple):
    layer: str
    scales: dict[str, Quantization]


def format_location(operator: Operator) -> str:
    scales = {
        tensor.name: [tensor.quantization.scale, tensor.quantization.zero_point]
        for tensor in (*operator.inputs, operator.output)
        if tensor.quantization
    }
    fields = {"requant": _VERSION, "layer": operator.layer, "scales": scales}
    return json.dumps(fields, separators=(",", ":"))


def parse_location(text: str) -> Location:
    """Another tool's location, or a damaged one, tells nothing."""
    try:
        fields = json.loads(text)
        if fields["requant"] == _VERSION:
            scales = {
                name: Quantization.per_tensor(scale, zero_point)
                for name, (scale, zero_point) in fields["scales"].items()
                if 0 <= scale < _LARGEST_SCALE
            }
            return Location(str(fields["layer"]), scales)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        pass
    return Location("", {})
