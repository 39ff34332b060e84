"""A GraphDef as a source graph. It declares no ports, so the user does, or its shape shows them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from requant.formats.graphdef import layers  # noqa: F401 (it enters its readers)
from requant.formats.graphdef.operators import PASSING, READERS, GraphDefCall
from requant.formats.graphdef.parser import (
    Attributes,
    NodeDef,
    parse_nodes,
    split_name,
    tensor_name,
)
from requant.formats.importer import (
    BATCH,
    OPEN,
    DeclinedError,
    Importer,
    InputType,
    SourceGraph,
    fixed_inputs,
    import_model,
    nodes_between,
    probe,
    reading,
)
from requant.ir import Model, Shape, Value
from requant.options import ReadOptions
from requant.support.errors import ModelError

_WITHOUT_RESULTS = ("Assert", "Assign", "AssignVariableOp", "NoOp", "Placeholder", "SaveV2")
_WEIGHTED = ("Conv2D", "DepthwiseConv2dNative", "MatMul")
_FINISHING = ("ArgMax", "FakeQuant", "Resize", "Sigmoid", "Softmax")
_MOST_OUTPUTS = 16
_MOST_CANDIDATES = 8


def read_graphdef(data: bytes, path: str, options: ReadOptions) -> Model:
    options = replace(
        options,
        inputs=tuple(map(tensor_name, options.inputs)),
        outputs=tuple(map(tensor_name, options.outputs)),
        input_shape={tensor_name(name): shape for name, shape in options.input_shape.items()},
    )
    with reading(path):
        nodes = parse_nodes(data, (*options.inputs, *options.outputs))
        return import_model(_GraphDef(path, nodes, options), options)


class _GraphDef(SourceGraph[str, Attributes]):
    def __init__(self, path: str, nodes: list[NodeDef], options: ReadOptions) -> None:
        self._options = options
        self._makers = {name: node for node in nodes for name in node.outputs}
        names = {name: name for name in self._makers}
        inputs = {node.name: node.name for node in nodes if node.kind == "Placeholder"}
        super().__init__(path, nodes, names, inputs, {}, declares_ports=False)

        outputs = [name for name in options.outputs if name in names]
        if not options.outputs:
            outputs = self._ends()
            if not 0 < len(outputs) <= _MOST_OUTPUTS:
                raise ModelError(f"it is unclear what its outputs are. Name them.\n{self.hint()}")
        cuts = self._copied_by_cuts([name for name in options.inputs if name in names])
        self.outputs = {name: cuts.get(name, name) for name in outputs}
        self.nodes = [
            node
            if node.name in cuts
            else replace(node, inputs=tuple(cuts.get(name, name) for name in node.inputs))
            for node in nodes
        ]

    def schedule(self, given: Collection[str], wanted: Iterable[str]) -> list[NodeDef]:
        return nodes_between(self.nodes, given, wanted, in_file_order=False)

    def convert(self, node: NodeDef, importer: Importer[str, Attributes]) -> Mapping[str, Value]:
        read = READERS[node.kind]
        operands = list(map(importer.value, node.inputs))
        results = read(GraphDefCall(node.kind, operands, importer.b, node.raw))
        values = [results] if isinstance(results, Value) else results
        return {tensor_name(f"{node.name}:{index}"): value for index, value in enumerate(values)}

    def input_type(self, port: str, key: str, given: Shape | None) -> InputType:
        node = self._makers[key]
        try:
            dtype = node.raw.result_dtype()
        except DeclinedError:
            raise ModelError(
                f"its input {port} does not hold numbers. Start further on.\n{self.hint()}"
            ) from None
        shape = given or node.raw.declared_shape(split_name(key)[1])
        if shape is None and node.kind != "Placeholder":
            shape = self._inner_shape(key)
        if shape is None:
            return InputType(dtype, None)
        lengths = (n if n >= 0 else OPEN if axis else BATCH for axis, n in enumerate(shape))
        return InputType(dtype, tuple(lengths))

    def hint(self) -> str:
        """Where the network proper may begin and end, between its pre- and postprocessing."""
        ends = self._ends()
        ordered = self.schedule((), ends)
        fed, deep = _downstream(ordered, ("Placeholder",)), _downstream(ordered, _WEIGHTED)
        firsts = [name for node in ordered if node.kind in _WEIGHTED for name in node.inputs[:1]]
        inputs = [name for name in firsts if name in fed and name not in deep]
        last = max((i for i, node in enumerate(ordered) if node.kind in _WEIGHTED), default=0)
        late = [n.name for n in ordered[last:] if n.kind.startswith(_FINISHING) and n.name in deep]
        return (
            f"Candidates for --inputs: {_listed(inputs)}.\n"
            f"Candidates for --outputs: {_listed([*late, *ends])}."
        )

    def _ends(self) -> list[str]:
        """The nodes that nothing reads, of those that the inputs reach."""
        read = {name for node in self.nodes for name in node.inputs}
        unread = (node for node in self.nodes if read.isdisjoint(node.outputs))
        ends = [node.name for node in unread if node.kind not in _WITHOUT_RESULTS]
        fed = _downstream(self.schedule((), ends), ("Placeholder",))
        return [name for name in ends if name in fed]

    def _copied_by_cuts(self, cuts: list[str]) -> dict[str, str]:
        """A cut at a copy serves the original's readers too. By tensor: the cut that it equals."""
        originals = {original: cut for cut in cuts for original in self._copied_from(cut)}
        return originals | {cut: cut for cut in cuts}

    def _copied_from(self, name: str) -> list[str]:
        """`name`, and then the tensors that it merely copies."""
        chain = [name]
        while (node := self._makers[chain[-1]]).kind in PASSING and node.inputs:
            if node.inputs[0] in chain or node.inputs[0] not in self._makers:
                break
            chain.append(node.inputs[0])
        return chain

    def _inner_shape(self, name: str) -> Shape | None:
        """The shape that what comes before a tensor shows, or that a reshape gives it."""
        node = self._makers[self._copied_from(name)[-1]]
        targets = node.inputs[-1:] if node.kind == "Reshape" else ()
        known = probe(self, fixed_inputs(self, self._options), [name, *targets])
        if name in known:
            return known[name].shape
        target = known.get(targets[0]) if targets else None
        return tuple(map(int, target.array.ravel())) if target and target.is_constant else None


def _downstream(ordered: Iterable[NodeDef], kinds: tuple[str, ...]) -> set[str]:
    """The tensors that depend on a node of one of these kinds."""
    reached: set[str] = set()
    for node in ordered:
        if node.kind in kinds or not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def _listed(names: Iterable[str]) -> str:
    return ", ".join(list(dict.fromkeys(names))[:_MOST_CANDIDATES]) or "none found"
