"""A whole model: its graphs, and what a file holds beside them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from requant.errors import UsageError, suggest
from requant.ir.graph import Graph


@dataclass(frozen=True)
class Signature:
    """A named way into a graph. It lists the graph's ports in an order of its own."""

    key: str
    graph: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Model:
    """`graphs` are the entry points; the bodies of control flow travel inside their operators."""

    graphs: tuple[Graph, ...]
    signatures: tuple[Signature, ...] = ()
    description: str = ""
    metadata: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    attachments: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """Files packed with the model, such as labels."""
    source: str = "the model"
    """What messages call it: its path, if it came from a file."""

    def graph(self, signature: str | None = None) -> Graph:
        """The graph behind a signature; by default the first graph."""
        if signature is None:
            return self.graphs[0]
        keys = {each.key: each.graph for each in self.signatures}
        if signature not in keys:
            hint = suggest(signature, keys) if keys else "It has none: leave the option out."
            raise UsageError(f"{self.source} has no signature {signature!r}. {hint}")
        return self.graphs[keys[signature]]

    def map(self, transform: Callable[[Graph], Graph]) -> Self:
        """This model with a pass applied to each graph."""
        return replace(self, graphs=tuple(map(transform, self.graphs)))
