"""Running a graph a few nodes at a time, on all of a set of samples."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from requant.ir import Array, Batch, Builder, Graph, Node, Value
from requant.runtime.base import RuntimeFactory


class Cursor:
    """A place in a graph, with the tensors that the nodes from there on still need."""

    def __init__(self, graph: Graph, batch: Batch, load: RuntimeFactory) -> None:
        self._nodes = graph.nodes
        self._load = load
        self._next = 0
        self._made_at, self._last_read = _lifetimes(graph)
        self._known = {value: batch[port] for port, value in graph.inputs.items()}
        self._operands: dict[Node, Sequence[Value]] = {}

    def read(self, value: Value) -> Array:
        """The samples of a tensor that a node ahead reads."""
        if value not in self._known:
            self._advance(self._made_at[value] + 1)
        return self._known[value]

    def substitute(self, node: Node, operands: Sequence[Value]) -> None:
        """Give other constants to a node ahead."""
        self._operands[node] = operands

    def _advance(self, stop: int) -> None:
        b = Builder()
        copies: dict[Value, Value] = {}
        batch = {}
        for node in self._nodes[self._next : stop]:
            operands = self._operands.pop(node, node.inputs)
            for value in operands:
                if value not in copies and not value.is_constant:
                    copies[value] = b.input(value.name, value.type)
                    batch[value.name] = self._known[value]
            b.layer = node.layer
            results = b.add_many(
                node.op,
                *(copies.get(value, value) for value in operands),
                like=[value.type for value in node.outputs],
                names=[value.name for value in node.outputs],
            )
            copies.update(zip(node.outputs, results, strict=True))
        self._next = stop
        self._known = {value: each for value, each in self._known.items() if self._is_live(value)}
        wanted = [value for value in copies if value not in self._known and self._is_live(value)]
        found = self._load(b.finish([copies[value] for value in wanted])).run(batch)
        self._known |= {value: found[value.name] for value in wanted}

    def _is_live(self, value: Value) -> bool:
        return self._last_read.get(value, -1) >= self._next


def peak_bytes(graph: Graph) -> int:
    """The most that a cursor holds of one run of the graph."""
    made_at, last_read = _lifetimes(graph)
    changes = [0] * (len(graph.nodes) + 1)
    for value, last in last_read.items():
        if not value.is_constant:
            changes[made_at.get(value, 0)] += value.type.nbytes
            changes[last + 1] -= value.type.nbytes
    return max(accumulate(changes))


def _lifetimes(graph: Graph) -> tuple[Mapping[Value, int], Mapping[Value, int]]:
    """For each tensor, the position of the node that makes it, and of the last that reads it."""
    nodes = list(enumerate(graph.nodes))
    return (
        {value: position for position, node in nodes for value in node.outputs},
        {value: position for position, node in nodes for value in node.inputs},
    )
