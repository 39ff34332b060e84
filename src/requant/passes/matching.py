"""Small questions that rewrite rules ask about a node's surroundings."""

from requant.ir import DType, Node, Rewriter, Value, is_a
from requant.ir.graph import OpT
from requant.ops import Add, Maximum, Minimum, Mul


def is_float(node: Node) -> bool:
    return all(value.dtype is DType.FLOAT32 for value in node.inputs + node.outputs)


def made_by(value: Value, *ops: type[OpT]) -> Node[OpT] | None:
    """The node that computes `value`, if its operator is one of `ops`."""
    return value.producer if is_a(value.producer, *ops) else None


def fusable(value: Value, b: Rewriter, *ops: type[OpT]) -> Node[OpT] | None:
    """As `made_by`, for a float node that has no other reader, and so can be replaced."""
    producer = made_by(value, *ops)
    return producer if producer and b.is_used_once(value) and is_float(producer) else None


def scalar(value: Value) -> float | None:
    """The number that fills a float constant, if one does."""
    if value.data is None or not value.dtype.is_float or not value.data.size:
        return None
    first = value.data.flat[0]
    return float(first) if (value.data == first).all() else None


def operand_orders(node: Node) -> list[tuple[Value, ...]]:
    """A binary node's operands as they are and, if it commutes, swapped."""
    commutes = isinstance(node.op, Add | Mul | Minimum | Maximum)
    return [node.inputs, node.inputs[::-1]] if commutes else [node.inputs]


def variable_and_constant(node: Node) -> tuple[Value, Value] | None:
    """A binary node's operands, where one is a constant that does not enlarge the other."""
    x, constant = sorted(node.inputs, key=lambda value: value.is_constant)
    fits = constant.is_constant and not x.is_constant and x.shape == node.output.shape
    return (x, constant) if fits else None
