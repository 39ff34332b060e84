"""Where a graph begins and ends: a GraphDef does not say, so the user does, or its shape shows."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from requant.formats.graphdef.operators import PASSING
from requant.formats.graphdef.parser import (
    OPEN,
    DeclinedError,
    SourceNode,
    nodes_between,
    split_name,
    tensor_name,
)
from requant.formats.graphdef.translation import Translation
from requant.ir import DType, Shape, TensorType
from requant.options import ReadOptions
from requant.passes.batch import with_batch
from requant.support.errors import ModelError, UsageError, suggest

_WITHOUT_RESULTS = ("Assert", "Assign", "AssignVariableOp", "NoOp", "Placeholder", "SaveV2")
_WEIGHTED = ("Conv2D", "DepthwiseConv2dNative", "MatMul")
_FINISHING = ("ArgMax", "FakeQuant", "Resize", "Sigmoid", "Softmax")
_MOST_OUTPUTS = 16
_MOST_CANDIDATES = 8


class Interface:
    def __init__(self, nodes: Mapping[str, SourceNode], options: ReadOptions) -> None:
        self._nodes = nodes
        self._given = {tensor_name(name): shape for name, shape in options.input_shape.items()}
        cuts = self._known("--inputs", options.inputs)
        self.outputs = self._known("--outputs", options.outputs) or self._plain_outputs()
        self.aliases = {alias: name for name in cuts for alias in self._passed_from(name)}

        needed = nodes_between(nodes, {*cuts, *self.aliases}, self.outputs)
        read = {name for node in needed for name in node.inputs}.union(self.outputs)
        for name in cuts:
            if name not in read:
                raise UsageError(f"--inputs: no output depends on {name!r}. Leave it out.")
        used = {node.name for node in needed}
        names = cuts + [n for n, node in nodes.items() if node.op == "Placeholder" and n in used]
        if not names:
            raise ModelError(f"no input leads to its outputs.\n{self.candidates()}")
        for name in self._given.keys() - set(names):
            raise UsageError(f"--input-shape: {name!r} is no input. {suggest(name, names)}")
        self._inputs = {name: self._input_type(name) for name in names}
        self.open_batch = frozenset(n for n, (_, shape) in self._inputs.items() if OPEN in shape)

    def input_types(self, batch: int) -> dict[str, TensorType]:
        return {
            name: TensorType(dtype, with_batch(shape, batch) if OPEN in shape else shape)
            for name, (dtype, shape) in self._inputs.items()
        }

    def candidates(self) -> str:
        """Where the network proper may begin and end, between its pre- and postprocessing."""
        ordered = nodes_between(self._nodes, (), self._ends())
        fed, deep = _downstream(ordered, ("Placeholder",)), _downstream(ordered, _WEIGHTED)
        firsts = [name for node in ordered if node.op in _WEIGHTED for name in node.inputs[:1]]
        inputs = [name for name in dict.fromkeys(firsts) if name in fed and name not in deep]
        last = max((i for i, node in enumerate(ordered) if node.op in _WEIGHTED), default=0)
        late = [n.name for n in ordered[last:] if n.op.startswith(_FINISHING) and n.name in deep]
        return (
            f"Candidates for --inputs: {_listed(inputs)}.\n"
            f"Candidates for --outputs: {_listed([*late, *self._ends()])}."
        )

    def _known(self, option: str, references: Iterable[str]) -> list[str]:
        names = list(dict.fromkeys(map(tensor_name, references)))
        for name in names:
            if split_name(name)[0] not in self._nodes:
                raise UsageError(f"{option}: there is no {name!r}. {suggest(name, self._nodes)}")
        return names

    def _ends(self) -> list[str]:
        """The nodes that nothing reads, of those that the inputs reach."""
        read = {split_name(name)[0] for node in self._nodes.values() for name in node.inputs}
        unread = (node for node in self._nodes.values() if node.name not in read)
        ends = [node.name for node in unread if node.op not in _WITHOUT_RESULTS]
        fed = _downstream(nodes_between(self._nodes, (), ends), ("Placeholder",))
        return [name for name in ends if name in fed]

    def _plain_outputs(self) -> list[str]:
        ends = self._ends()
        if not 0 < len(ends) <= _MOST_OUTPUTS:
            raise ModelError(f"it is unclear what its outputs are. Name them.\n{self.candidates()}")
        return ends

    def _passed_from(self, name: str) -> list[str]:
        """The tensors that `name` merely copies. A cut at it serves their readers too."""
        chain = [name]
        while (node := self._nodes[split_name(chain[-1])[0]]).op in PASSING and node.inputs:
            if node.inputs[0] in chain or split_name(node.inputs[0])[0] not in self._nodes:
                break
            chain.append(node.inputs[0])
        return chain[1:]

    def _input_type(self, name: str) -> tuple[DType, Shape]:
        node_name, index = split_name(name)
        node = self._nodes[node_name]
        key = next((key for key in ("dtype", "DstT", "out_type") if key in node.attributes), "T")
        try:
            dtype = node.dtype(key)
        except DeclinedError:
            raise ModelError(
                f"its input {name} does not hold numbers. Start further on.\n{self.candidates()}"
            ) from None
        shape = self._given.get(name) or node.declared_shape(index)
        if shape is None and node.op != "Placeholder":
            shape = self._inner_shape(name)
        if shape is None or OPEN in shape[1:]:
            shown = "unknown" if shape is None else str(list(shape)).replace("-1", "?")
            raise ModelError(
                f"the shape of {name} is {shown}. Give it with --input-shape {name}=..., or "
                f"start further on.\n{self.candidates()}"
            )
        return dtype, shape

    def _inner_shape(self, name: str) -> Shape | None:
        """The shape of a tensor inside the graph, as far as what comes before it shows."""
        before = nodes_between(self._nodes, (), [name])
        inputs = {}
        for node in before:
            shape = node.declared_shape() if node.op == "Placeholder" else None
            if shape is not None and OPEN not in shape[1:]:
                with suppress(DeclinedError):
                    inputs[node.name] = TensorType(node.dtype("dtype"), tuple(map(abs, shape)))
        known = Translation(self._nodes, inputs, [name]).values
        if name in known:
            return known[name].shape
        node = self._nodes[split_name([name, *self._passed_from(name)][-1])[0]]
        target = known.get(node.inputs[-1]) if node.op == "Reshape" and node.inputs else None
        return tuple(map(int, target.array.ravel())) if target and target.is_constant else None


def _downstream(ordered: Iterable[SourceNode], sources: tuple[str, ...]) -> set[str]:
    reached: set[str] = set()
    for node in ordered:
        if node.op in sources or any(split_name(name)[0] in reached for name in node.inputs):
            reached.add(node.name)
    return reached


def _listed(names: Iterable[str]) -> str:
    return ", ".join(list(dict.fromkeys(names))[:_MOST_CANDIDATES]) or "none found"
