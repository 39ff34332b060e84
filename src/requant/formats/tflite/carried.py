"""What an Opaque operator holds, so that it can be written back as it was."""

from dataclasses import dataclass

from requant.formats.tflite.schema import Table, entry, listed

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


def body_fields(options: Table) -> list[str]:
    return sorted(_BODY_FIELDS.intersection(vars(options))) if options else []


def bodies_of(file: Table, operator: Table) -> list[Table]:
    """The subgraphs that a control-flow operator runs."""
    indices: list[int] = []
    for options in (operator.builtinOptions, operator.builtinOptions2):
        for field in body_fields(options):
            stored = getattr(options, field)
            indices += [stored] if isinstance(stored, int) else listed(stored)
    return [entry(file.subgraphs, index, "subgraph") for index in indices]
