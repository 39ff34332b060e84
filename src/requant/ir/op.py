"""What every operator provides, and tables that dispatch on operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from requant.numerics.dtypes import Array, DType, Shape


class ShapeError(Exception):
    """Operands do not fit an operator. Whoever knows the layer's name adds it."""


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise ShapeError(complaint)


@dataclass(frozen=True)
class Op:
    """An operator. Its fields are its attributes; its operands are a node's inputs.

    A subclass defines `shape` and `evaluate`, each with a parameter per operand. One with several
    results overrides `shapes` instead, and `evaluate` returns a sequence.
    """

    shape: ClassVar[Callable[..., Shape]]
    evaluate: ClassVar[Callable[..., Any]]

    has_effects: ClassVar[bool] = False
    """Whether the node must stay even though nothing reads its results."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def shapes(self, *operands: Shape) -> tuple[Shape, ...]:
        return (self.shape(*operands),)

    def dtype(self, *operands: DType) -> DType | None:
        """The results' element type, or None where they are like the first operand."""
        return None

    def results(self, *operands: Array) -> Sequence[Array]:
        """`evaluate`, always as a sequence."""
        values = self.evaluate(*operands)
        return values if isinstance(values, list | tuple) else (values,)


Entry = TypeVar("Entry")


class Registry(Generic[Entry]):
    """What one stage thinks of each operator. A class without an entry takes its family's."""

    def __init__(self, parent: "Registry[Entry] | None" = None) -> None:
        self._entries: dict[type[Op], Entry] = {}
        self._parent = parent

    def register(self, *classes: type[Op]) -> Callable[[Entry], Entry]:
        def enter(entry: Entry) -> Entry:
            assert self._entries.keys().isdisjoint(classes), f"registered twice: {classes}"
            self._entries.update(dict.fromkeys(classes, entry))
            return entry

        return enter

    def find(self, op: Op | type[Op]) -> Entry | None:
        for family in (op if isinstance(op, type) else type(op)).__mro__:
            if family in self._entries:
                return self._entries[family]
        return self._parent.find(op) if self._parent else None
