"""Propagation to a fixed point."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)

_SPARE_VISITS = 16


def propagate(
    sources: Mapping[Node, Iterable[Node]], update: Callable[[Node], bool]
) -> Node | None:
    """Update each node, and again whenever one of its `sources` has changed, until none does.

    `update` says whether it changed its node. The result is a node that will not settle, if a
    cycle feeds one. With sources listed before their dependants, each node is visited once.
    """
    dependants: dict[Node, list[Node]] = {}
    for node, its_sources in sources.items():
        for source in its_sources:
            dependants.setdefault(source, []).append(node)
    queue, dirty = deque(sources), set(sources)
    visits: Counter[Node] = Counter()
    while queue:
        node = queue.popleft()
        dirty.remove(node)
        visits[node] += 1
        if visits[node] > len(sources) + _SPARE_VISITS:
            return node
        if update(node):
            stale = [each for each in dict.fromkeys(dependants.get(node, ())) if each not in dirty]
            queue += stale
            dirty.update(stale)
    return None
