"""A graph as a file has it, and the walk that turns its nodes into ours."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from requant import ops
from requant.formats.importer.call import DeclinedError, ImportBuilder, MalformedError
from requant.ir import DType, Quantization, Shape, ShapeError, State, TensorType, Value
from requant.support.errors import ModelError, Refusal, UnsupportedError

Key = TypeVar("Key", bound=Hashable)
"""What a format refers to a tensor by, such as a name or an index."""
Raw = TypeVar("Raw")
"""A node in the format's own terms."""

Dimensions = tuple[int | str, ...]
"""A shape as a file declares it. An open length is `BATCH`, `OPEN`, or the file's name for it."""
BATCH, OPEN = "(batch)", "?"

# NumPy computes on whatever constants a file has, so its errors are the file's too.
_FAULTS = (MalformedError, ShapeError, ValueError, IndexError, TypeError, ArithmeticError)


class InputType(NamedTuple):
    dtype: DType
    shape: Dimensions | None
    quantization: Quantization | None = None


@dataclass(frozen=True, eq=False)
class SourceNode(Generic[Key, Raw]):
    """`inputs` are all that it reads, in its bodies too. Omitted operands are not listed."""

    name: str
    kind: str
    inputs: tuple[Key, ...]
    outputs: tuple[Key, ...]
    raw: Raw


@dataclass(eq=False)
class SourceGraph(ABC, Generic[Key, Raw]):
    """A parsed graph. It may be imported several times over, for several batch sizes."""

    path: str
    """What messages call the file."""
    nodes: Sequence[SourceNode[Key, Raw]]
    names: Mapping[Key, str]
    """Of every tensor."""
    inputs: Mapping[str, Key]
    outputs: Mapping[str, Key]
    name: str = "main"
    declares_ports: bool = True
    """If not, `inputs` are only candidates, and those that no output needs are dropped."""
    trial_batches: tuple[int, int] | None = (2, 3)
    """The sizes at which to try an open batch (see `for_any_batch`), if it may stay open."""
    states: Sequence[State] = ()
    """The file's variables, whose ports are among `inputs` and `outputs`."""

    @abstractmethod
    def input_type(self, port: str, key: Key, given: Shape | None) -> InputType:
        """The type of a tensor that is to be an input. A `given` shape will replace its own."""

    @abstractmethod
    def convert(
        self, node: SourceNode[Key, Raw], importer: "Importer[Key, Raw]"
    ) -> Mapping[Key, Value]:
        """Build a node's results, or raise `DeclinedError`.

        Look the operator up before its operands, so that it is judged even if they are unknown.
        """

    def stored(self, key: Key, b: ImportBuilder) -> Value | None:
        """The constant that a tensor is, if the file stores it apart from the nodes."""
        return None

    def schedule(self, given: Collection[Key], wanted: Iterable[Key]) -> list[SourceNode[Key, Raw]]:
        """The nodes to convert, in order."""
        return nodes_between(self.nodes, given, wanted)

    def guess(self, operand: Value) -> TensorType | None:
        """A likely type for a declined node's results, so that the nodes below are judged too."""
        return None

    def hint(self) -> str:
        """Further advice, for a graph that cannot be read whole."""
        return ""

    @property
    def tensors(self) -> dict[str, Key]:
        """By each name that a user may give: a tensor's own, or a port's."""
        return {**{name: key for key, name in self.names.items()}, **self.outputs, **self.inputs}


class _UnknownError(Exception):
    """A node reads what a declined node would have made, and nothing says what that is."""


class Importer(Generic[Key, Raw]):
    """One walk over a graph. It carries on past the nodes that it declines, to list them all."""

    def __init__(self, source: SourceGraph[Key, Raw], *, may_guess: bool = True) -> None:
        self.source = source
        self.b = ImportBuilder(reserved=source.names.values())
        self.values: dict[Key, Value] = {}
        self.read: set[Key] = set()
        """The tensors that something needs."""
        self.refusals: list[Refusal] = []
        self._may_guess = may_guess
        self.inputs: set[Key] = set()
        self._outputs: set[Key] = set()
        self._unknown = set(source.inputs.values())
        self._named: set[str] = set()

    def add_input(self, port: str, key: Key, type: TensorType) -> None:
        self.define(key, self.b.input(self.source.names[key], type, port))
        self.inputs.add(key)
        self._unknown.discard(key)

    def add_constant(self, key: Key, value: Value) -> None:
        """Let an input be a constant of another graph."""
        grid, name = value.type.quantization, self.source.names[key]
        self.define(key, self.b.constant(value.array, value.dtype, grid, name=name))
        self.inputs.add(key)
        self._unknown.discard(key)

    def compute(self, outputs: Collection[Key]) -> dict[Key, Value]:
        """The values of those of `outputs` that can be worked out."""
        self._outputs = set(outputs)
        self._convert_all(self.source.schedule(self.inputs, outputs), outputs)
        return {key: value for key in outputs if (value := self._output(key))}

    def inline(self, body: Sequence[SourceNode[Key, Raw]], outputs: Collection[Key]) -> None:
        """Convert the nodes that another stands for, as a function's or a settled branch's."""
        self._convert_all(nodes_between(body, self.inputs, outputs), outputs)

    def value(self, key: Key) -> Value:
        if key in self._unknown:
            raise _UnknownError
        if key not in self.values:
            stored = self.source.stored(key, self.b)
            if stored is None:
                name = self.source.names.get(key, key)
                raise MalformedError(f"nothing computes {name!r} before it is read")
            self.define(key, stored)
        return self.b.current(self.values[key])

    def define(self, key: Key, value: Value) -> None:
        """Let a tensor be a value that has its name already."""
        self.values[key] = value
        self._named.add(value.name)

    def _convert_all(self, nodes: list[SourceNode[Key, Raw]], outputs: Iterable[Key]) -> None:
        self.read.update(outputs, *(node.inputs for node in nodes))
        for node in nodes:
            try:
                self._convert(node)
            except DeclinedError as reason:
                self.refusals.append(Refusal(node.name, node.kind, str(reason)))
                self._stand_in(node)
            except _UnknownError:
                self._give_up(node)
            except ModelError:
                if not self.refusals:
                    raise
                self._give_up(node)  # A stand-in's guessed type may be the cause.

    def _convert(self, node: SourceNode[Key, Raw]) -> None:
        self.b.layer = node.name
        try:
            with np.errstate(all="ignore"):
                results = self.source.convert(node, self)
        except _FAULTS as error:
            raise ModelError(
                f"{node.name} ({node.kind}): {error}.\n"
                "Check the input shapes, or export the model again."
            ) from None
        for key in self._results_of(node):
            if key in self.read and key not in results:
                name = self.source.names.get(key, key)
                raise DeclinedError(f"its further output {name} is not supported")
        for key, value in results.items():
            if key not in self.inputs:
                self._bind(key, value)

    def _bind(self, key: Key, value: Value) -> None:
        """Except at a port, the name goes inside any transposes of ours, which will not last."""
        self.values[key] = core = self.b.current(value)
        while (node := core.producer) and isinstance(node.op, ops.Transpose | ops.Quantize):
            if node.input.name in self._named or key in self._outputs:
                break
            self._named.add(core.name)
            core = node.input
        if core.name not in self._named:
            self._named.add(self.b.rename(core, self.source.names.get(key, str(key))).name)

    def _output(self, key: Key) -> Value | None:
        try:
            return self.value(key)
        except DeclinedError as reason:
            self.refusals.append(Refusal(self.source.names[key], "output", str(reason)))
            return None
        except _UnknownError:
            return None

    def _stand_in(self, node: SourceNode[Key, Raw]) -> None:
        first = self.values.get(node.inputs[0]) if node.inputs and self._may_guess else None
        type = self.source.guess(first) if first else None
        if type is None:
            self._give_up(node)
            return
        for key in self._results_of(node):
            self.define(key, Value(str(key), type))

    def _give_up(self, node: SourceNode[Key, Raw]) -> None:
        self._unknown.update(self._results_of(node))

    def _results_of(self, node: SourceNode[Key, Raw]) -> list[Key]:
        """A cut may have made some of them inputs."""
        return [key for key in node.outputs if key not in self.inputs]


def unreadable(path: str, refusals: Iterable[Refusal], hint: str = "") -> UnsupportedError:
    advice = f"Cut them off with --inputs or --outputs, or export the model without them.\n{hint}"
    return UnsupportedError(f"{path} has nodes that cannot be read:", refusals, advice.strip())


def nodes_between(
    nodes: Sequence[SourceNode[Key, Raw]],
    given: Collection[Key],
    wanted: Iterable[Key],
    *,
    in_file_order: bool = True,
) -> list[SourceNode[Key, Raw]]:
    """The nodes that compute `wanted` from `given`, each after those whose results it reads.

    A cycle shows later, as a missing tensor.
    """
    makers = {key: i for i, node in enumerate(nodes) for key in node.outputs if key not in given}
    needs = [[makers[key] for key in node.inputs if key in makers] for node in nodes]
    roots = [makers[key] for key in wanted if key in makers]
    order = _depth_first(roots, needs)
    if in_file_order:
        order = _depth_first(sorted(order), needs)
    return [nodes[index] for index in order]


def _depth_first(roots: Sequence[int], needs: Sequence[Sequence[int]]) -> list[int]:
    seen: set[int] = set()
    ordered = []
    stack = [(index, False) for index in reversed(roots)]
    while stack:
        index, is_ready = stack.pop()
        if is_ready:
            ordered.append(index)
        elif index not in seen:
            seen.add(index)
            stack += [(index, True), *((each, False) for each in reversed(needs[index]))]
    return ordered
