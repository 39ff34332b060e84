"""Translating nodes in order, and carrying on past those that cannot be, to list them all."""

from collections.abc import Mapping, Sequence

import numpy as np

from requant.formats.folding import FoldingBuilder
from requant.formats.graphdef import layers, operators  # noqa: F401 (they fill READERS)
from requant.formats.graphdef.call import READERS, Call
from requant.formats.graphdef.parser import DeclinedError, SourceNode, nodes_between
from requant.ir import ShapeError, TensorType, Value
from requant.ops import Transpose
from requant.support.errors import ModelError, Refusal


class Translation:
    """`values` holds each tensor that could be worked out, by name."""

    def __init__(
        self,
        nodes: Mapping[str, SourceNode],
        inputs: Mapping[str, TensorType],
        outputs: Sequence[str],
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        """`aliases` are tensors that equal an input, and the input's name."""
        self.b = FoldingBuilder(reserved=nodes)
        self.values = {name: self.b.input(name, type) for name, type in inputs.items()}
        self.values |= {alias: self.values[name] for alias, name in (aliases or {}).items()}
        self.refusals: list[Refusal] = []
        self._named = {value.name for value in self.values.values()}
        for node in nodes_between(nodes, set(self.values), outputs):
            try:
                self._translate(node)
            except DeclinedError as reason:
                self.refusals.append(Refusal(node.name, node.op, str(reason)))

    def _translate(self, node: SourceNode) -> None:
        if node.op not in READERS:
            raise DeclinedError("requant does not know this operator")
        if not all(name in self.values for name in node.inputs):
            if not self.refusals:
                raise DeclinedError("it reads a loop, or a further result that is not supported")
            return
        self.b.layer = node.name
        call = Call(node, [self.values[name] for name in node.inputs], self.b)
        try:
            with np.errstate(all="ignore"):
                results = READERS[node.op](call)
        except (ShapeError, ValueError, IndexError, TypeError, ArithmeticError) as error:
            # All but the first come from NumPy, which computes on whatever constants the file has.
            raise ModelError(
                f"{node.name} ({node.op}): {error}.\nCheck the input shapes, or export it again."
            ) from None
        for index, value in enumerate([results] if isinstance(results, Value) else results):
            self._bind(f"{node.name}:{index}" if index else node.name, value)

    def _bind(self, name: str, value: Value) -> None:
        """The name goes to the value inside a transpose of ours, which outlives it."""
        if name in self.values:
            return
        core = value = self.b.current(value)
        if value.producer and isinstance(value.producer.op, Transpose):
            core = value if value.producer.input.name in self._named else value.producer.input
        if core.name not in self._named:
            core = self.b.rename(core, name)
        self.values[name] = value = self.b.current(value)
        self._named |= {value.name, core.name}
