"""Evaluating what does not depend on a graph's inputs."""

import numpy as np

from requant.ir import Array, Node
from requant.ops import Dequantize, FakeQuant, Movement, Opaque, real_values


def fold(node: Node) -> list[Array] | None:
    """The results of a node whose operands are all constant, where they can be known exactly.

    Integer kernels round in ways of their own, so codes are only moved or dequantized. A FakeQuant
    stays, because its range is a fact about the model.
    """
    if isinstance(node.op, Opaque | FakeQuant) or not all(v.is_constant for v in node.inputs):
        return None
    grids = {value.type.quantization for value in node.inputs + node.outputs} - {None}
    if isinstance(node.op, Dequantize):
        operands = [real_values(node.input)]
    elif not grids or (isinstance(node.op, Movement) and _moves_codes(node)):
        operands = [value.array for value in node.inputs]
    else:
        return None
    try:
        with np.errstate(all="ignore"):
            results = node.op.results(*operands)
            pairs = zip(results, node.outputs, strict=True)
            return [np.asarray(data, value.dtype.numpy) for data, value in pairs]
    except IndexError:  # the runtime will complain, should it get this far
        return None


def _moves_codes(node: Node) -> bool:
    """Whether the result holds nothing but the first operand's codes, on the same grid."""
    grid = node.input.type.quantization
    same_grid = all(value.type.quantization == grid for value in node.outputs)
    is_plain = len(node.inputs) == 1 and node.outputs[0].type.size <= node.input.type.size
    return same_grid and is_plain and grid is not None and grid.axis is None
