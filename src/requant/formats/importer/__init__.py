"""What reading any format takes. A format adds a `SourceGraph` and an `OperatorTable`.

ports.py   cuts the graph and settles its inputs' shapes, as the user asked
graph.py   goes through the nodes, binds their results' names, and gathers the refusals
call.py    is what the reader of one operator works with; it folds constants as it goes
"""

from requant.formats.importer.call import (
    Call,
    DeclinedError,
    ElementType,
    ImportBuilder,
    MalformedError,
    OperatorTable,
    Results,
    from_front,
    require,
)
from requant.formats.importer.graph import (
    BATCH,
    OPEN,
    Dimensions,
    Importer,
    InputType,
    SourceGraph,
    SourceNode,
    nodes_between,
    unreadable,
)
from requant.formats.importer.ports import (
    fixed_inputs,
    import_graphs,
    import_model,
    is_open,
    probe,
    reading,
    show_shape,
)

__all__ = [
    "BATCH",
    "OPEN",
    "Call",
    "DeclinedError",
    "Dimensions",
    "ElementType",
    "ImportBuilder",
    "Importer",
    "InputType",
    "MalformedError",
    "OperatorTable",
    "Results",
    "SourceGraph",
    "SourceNode",
    "fixed_inputs",
    "from_front",
    "import_graphs",
    "import_model",
    "is_open",
    "nodes_between",
    "probe",
    "reading",
    "require",
    "show_shape",
    "unreadable",
]
