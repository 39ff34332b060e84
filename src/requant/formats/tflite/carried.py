"""What an Opaque operator holds, so that it can be written back as it was."""

from collections.abc import Sequence
from dataclasses import dataclass

from requant.formats.tflite.schema import Table, entry, listed, operator_name

# The fields of options tables that hold a subgraph's index, or a list of them.
_BODY_FIELDS = frozenset(
    {
        "bodySubgraphIndex",
        "branchSubgraphIndices",
        "comparatorSubgraphIndex",
        "condSubgraphIndex",
        "decompositionSubgraphIndex",
        "elseSubgraphIndex",
        "initSubgraphIndex",
        "subgraph",
        "thenSubgraphIndex",
        "updateComputationSubgraphIndex",
    }
)


@dataclass(frozen=True, eq=False)
class Carried:
    """An operator in its file, where its constants, state, intermediates and subgraphs are."""

    file: Table
    subgraph: Table
    operator: Table
    computed: tuple[int, ...]
    """The indices in `subgraph` of the tensors that the node's inputs stand for."""

    @property
    def code(self) -> Table:
        return self.file.operatorCodes[self.operator.opcodeIndex]

    @property
    def kind(self) -> str:
        return str(operator_name(self.code))

    @property
    def kinds(self) -> set[str]:
        """The names of this operator and of all that it runs."""
        operators = [self.operator]
        for body in reachable_bodies(self.file, operators):
            operators += listed(body.operators)
        return {str(operator_name(self.file.operatorCodes[o.opcodeIndex])) for o in operators}


def body_fields(options: Table) -> list[str]:
    return sorted(_BODY_FIELDS.intersection(vars(options))) if options else []


def reachable_bodies(file: Table, operators: Sequence[Table]) -> list[Table]:
    """The subgraphs that some operators run, directly or not, each once."""
    found, pending = dict[int, Table](), list(operators)
    while pending:
        for body in _bodies_of(file, pending.pop()):
            if id(body) not in found:
                found[id(body)] = body
                pending += listed(body.operators)
    return list(found.values())


def _bodies_of(file: Table, operator: Table) -> list[Table]:
    indices: list[int] = []
    for options in (operator.builtinOptions, operator.builtinOptions2):
        for field in body_fields(options):
            stored = getattr(options, field)
            indices += [stored] if isinstance(stored, int) else listed(stored)
    return [entry(file.subgraphs, index, "subgraph") for index in indices]
