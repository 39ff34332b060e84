"""Which primitives share a kernel.

A group ends in one value, which is stored. It has at most one anchor, a primitive that needs loops
of its own, such as a convolution. Its epilogue is the elementwise primitives that nothing outside
it reads. Data movement is an anchor that takes no epilogue.
"""

from dataclasses import dataclass, field

from requant import ops, prims
from requant.ir import Graph, Node, Value

_MOST_NODES = 64  # bounds the time that one kernel takes to compile
_ANCHORS = (prims.Product, prims.Reduce, prims.WindowAverage, prims.WindowMax, ops.Gather)


@dataclass(eq=False)
class Group:
    result: Value
    anchor: Node | None = None
    epilogue: list[Node] = field(default_factory=list)

    @property
    def operands(self) -> list[Value]:
        """What it reads from memory."""
        nodes = [self.anchor, *self.epilogue] if self.anchor else self.epilogue
        own = {node.output for node in nodes}
        return list(dict.fromkeys(x for node in nodes for x in node.inputs if x not in own))

    @property
    def epilogue_operands(self) -> list[Value]:
        read = {x for node in self.epilogue for x in node.inputs}
        return [x for x in self.operands if x in read]

    @property
    def layer(self) -> str:
        return (self.anchor or self.epilogue[-1]).layer


def fuse(graph: Graph) -> list[Group]:
    """The groups, in an order of execution. They grow from the outputs backwards."""
    results = set(graph.outputs.values())
    anchor_behind = _narrowing_chains(graph, results)
    groups: list[Group] = []
    group_of: dict[Node, Group] = {}
    for node in reversed(graph.nodes):
        if not isinstance(node.op, (prims.Elementwise, ops.Select, *_ANCHORS)):
            groups.append(Group(node.output, anchor=node))
            continue
        anchor = anchor_behind.get(node)
        readers = {group_of.get(user) for user in graph.users[node.output]}
        group = readers.pop() if len(readers) == 1 and node.output not in results else None
        if group is None or not _can_join(group, node, anchor, graph):
            group = Group(node.output)
            groups.append(group)
        group_of[node] = group
        group.anchor = group.anchor or anchor
        if node is not anchor:
            group.epilogue.insert(0, node)
    for group in groups:
        if group.anchor and group_of.get(group.anchor, group) is not group:
            group.anchor = None
    return groups[::-1]


def _can_join(group: Group, node: Node, anchor: Node | None, graph: Graph) -> bool:
    return (
        node.output.shape == group.result.shape
        and len(group.epilogue) < _MOST_NODES
        and group.anchor not in graph.users[node.output]
        and (anchor is None or group.anchor in (None, anchor))
    )


def _narrowing_chains(graph: Graph, results: set[Value]) -> dict[Node, Node]:
    """Each anchor, and the primitives that bring its sums down to codes, mapped to that anchor.

    Where two convolutions meet in an addition, one must be stored: as codes, and not as sums.
    """
    anchor_behind = {}
    for anchor in graph.nodes:
        if not isinstance(anchor.op, _ANCHORS):
            continue
        anchor_behind[anchor], value = anchor, anchor.output
        while len(graph.users[value]) == 1 and value not in results:
            (user,) = graph.users[value]
            if not isinstance(user.op, prims.Rescale if value.dtype.bits > 16 else prims.Clip):
                break
            anchor_behind[user], value = anchor, user.output
    return anchor_behind
