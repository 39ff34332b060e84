"""From a TFLite file to a model: its entry points, and each subgraph as a source graph."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from requant.formats.importer import (
    BATCH,
    OPEN,
    DeclinedError,
    ImportBuilder,
    Importer,
    InputType,
    MalformedError,
    SourceGraph,
    SourceNode,
    import_graphs,
    nodes_between,
    reading,
    require,
)
from requant.formats.tflite.call import TfliteCall
from requant.formats.tflite.carried import Carried, reachable_bodies, result_types
from requant.formats.tflite.container import read_attachments, read_metadata, unpack
from requant.formats.tflite.control_flow import read_between
from requant.formats.tflite.read_operators import READERS
from requant.formats.tflite.recurrent import FUSED_LAYERS
from requant.formats.tflite.schema import (
    ABSENT,
    Table,
    builtin_code,
    entry,
    listed,
    operator_name,
    text,
)
from requant.formats.tflite.tensors import open_axes, read_contents, read_type, stored_bytes
from requant.formats.tflite.variables import LiftedSubgraph
from requant.ir import Array, DType, Graph, Model, Node, Shape, Signature, TensorType, Value
from requant.ops import Dequantize, FakeQuant, Opaque
from requant.options import ReadOptions
from requant.passes.loops import tidy_loops
from requant.support.diagnostics import note, warn
from requant.support.errors import ModelError
from requant.support.limits import MAX_RANK

_SEVERAL_RESULTS = (*FUSED_LAYERS, "IF", "SPLIT", "SPLIT_V", "TOPK_V2", "UNPACK", "WHILE")
_DEEPEST_NESTING = 3

_Operator = SourceNode[int, Table]
_Importer = Importer[int, Table]


def read_tflite(
    data: bytes, source: str = "the model", options: ReadOptions | None = None
) -> Model:
    """The model in `data`, with its weights as they are stored. Messages call it `source`."""
    options = options or ReadOptions()
    cuts = {*options.inputs, *options.outputs}
    with reading(source):
        file = unpack(data)
        _refuse_compiled(file)
        _check_indices(file)
        entries = [
            _Subgraph(source, file, each.subgraphIndex if each else 0, each, is_cut=bool(cuts))
            for each in _entry_points(file)
        ]
        if cuts:  # They are of the first entry point that has them all.
            entries = [next((each for each in entries if cuts <= each.tensors.keys()), entries[0])]
        graphs, signatures = import_graphs(entries, options, finish=tidy_loops), []
        for index, (graph, subgraph) in enumerate(zip(graphs, entries, strict=True)):
            if signature := subgraph.signature:
                if cuts:
                    ports = tuple(graph.public_inputs), tuple(graph.public_outputs)
                    signature = Signature(signature.key, 0, *ports)
                signatures.append(replace(signature, graph=index))
        return Model(
            graphs,
            tuple(signatures),
            text(file.description),
            read_metadata(file, describes_ports=not (cuts or options.input_shape)),
            read_attachments(data),
            source,
        )


def _refuse_compiled(file: Table) -> None:
    if "ethos-u" in map(operator_name, listed(file.operatorCodes)):
        raise ModelError(
            "Vela has compiled it, so its layers are commands that only an Ethos-U can run. "
            "Name the .tflite file that Vela was given."
        )


def _check_indices(file: Table) -> None:
    """After this, the indices of tensors, buffers and operator codes can be trusted."""
    require(file.subgraphs, "it holds no graph")
    for subgraph in file.subgraphs:
        indices = listed(subgraph.inputs) + listed(subgraph.outputs)
        for operator in listed(subgraph.operators):
            entry(file.operatorCodes, operator.opcodeIndex, "operator code")
            indices += [index for index in listed(operator.inputs) if index != ABSENT]
            indices += listed(operator.outputs) + listed(operator.intermediates)
        for index in set(indices):
            entry(subgraph.tensors, index, "tensor")
        for tensor in listed(subgraph.tensors):
            stored_bytes(file, tensor)


def _entry_points(file: Table) -> list[Table | None]:
    """The signatures, led by the first subgraph's, or by None: runtimes take that by default."""
    definitions = sorted(listed(file.signatureDefs), key=lambda each: each.subgraphIndex != 0)
    is_signed = definitions and definitions[0].subgraphIndex == 0
    return definitions if is_signed else [None, *definitions]


class _Subgraph(SourceGraph[int, Table]):
    """Tensors go by their indices, since their names may repeat."""

    def __init__(
        self,
        path: str,
        file: Table,
        index: int,
        definition: Table | None = None,
        *,
        is_cut: bool,
        depth: int = 0,
    ) -> None:
        self._file, self._is_cut, self._depth = file, is_cut, depth
        self._lifted = lifted = LiftedSubgraph(file, index)
        self._table = table = lifted.table
        self._types: dict[int, TensorType] = {}
        inputs, outputs = (
            {text(each.name): each.tensorIndex for each in listed(maps)}
            for maps in ((definition.inputs, definition.outputs) if definition else (None, None))
        )
        require(len(set(inputs.values())) == len(inputs), "a signature names an input twice")
        self.signature = None
        if definition:
            self.signature = Signature(text(definition.signatureKey), 0, (*inputs,), (*outputs,))

        names = {i: text(t.name) or f"tensor_{i}" for i, t in enumerate(listed(table.tensors))}
        super().__init__(
            path,
            [_source_node(file, operator, names) for operator in listed(table.operators)],
            names,
            _ports(names, dict.fromkeys(listed(table.inputs)), inputs) | lifted.inputs,
            lifted.current(_ports(names, listed(table.outputs), outputs)) | lifted.outputs,
            name=text(table.name) or "main",
            trial_batches=(1, 3),  # 1 is the size that the file vouches for
            states=lifted.states,
        )

    def schedule(self, given: Collection[int], wanted: Iterable[int]) -> list[_Operator]:
        return nodes_between(self.nodes, given, wanted) if self._is_cut else list(self.nodes)

    def input_type(self, port: str, key: int, given: Shape | None) -> InputType:
        """Converters store 1 for an open length. That is a fair batch, but a poor height."""
        type, axes = self._type(key), open_axes(self._table.tensors[key])
        shape: list[int | str] = list(type.shape)
        others = [axis for axis in axes if axis]
        if given is not None:
            _warn_if_resized(port, type.shape, given, axes)
        elif any(type.shape[axis] <= 1 for axis in others):
            shape = [OPEN if axis in others else length for axis, length in enumerate(shape)]
        elif others:
            note(f"The open dimensions of {port} are now fixed at {shape}.")
        if 0 in axes and shape[0] == 1:
            shape[0] = BATCH
        return InputType(type.dtype, tuple(shape), type.quantization)

    def stored(self, key: int, b: ImportBuilder) -> Value | None:
        type, stored = self._type(key), self._stored_bytes(key)
        if stored is None and type.size:
            return None
        with self._naming(key):
            require(type.dtype is not DType.FOREIGN, "requant cannot hold its type")
            stored = np.zeros(0, np.uint8) if stored is None else stored
            data = read_contents(self._table.tensors[key], type, stored)
        return b.constant(data, type.dtype, type.quantization, name=self.names[key])

    def convert(self, node: _Operator, importer: _Importer) -> Mapping[int, Value]:
        try:
            results = self._translate(node, importer)
        except DeclinedError:  # Any steps that its reader took are dead, and drop out of the graph.
            results = self._carry(node, importer)
        return dict(zip(node.outputs, results, strict=True))

    def _translate(self, node: _Operator, importer: _Importer) -> Sequence[Value]:
        read, b = READERS[node.kind], importer.b
        if not all(self._is_ordinary(index, importer) for index in node.inputs + node.outputs):
            raise DeclinedError("it has a type that requant lacks")
        if not node.outputs or (len(node.outputs) > 1 and node.kind not in _SEVERAL_RESULTS):
            raise DeclinedError("it does not have one result")
        operands = [None if i == ABSENT else importer.value(i) for i in listed(node.raw.inputs)]
        names, types = [self.names[i] for i in node.outputs], list(map(self._type, node.outputs))
        intermediates = list(map(self._type, listed(node.raw.intermediates)))
        first = len(b.nodes)
        call = TfliteCall(node.kind, operands, b, node.raw, names, types, intermediates, self._body)
        results = read(call)
        if len(results) != len(node.outputs):
            raise MalformedError(f"it gives {len(results)} results")
        b.fold_from(first, _may_compute_shapes)  # Shapes are attributes here.
        return results

    def _body(self, index: int) -> "_Subgraph":
        if self._depth >= _DEEPEST_NESTING:
            raise DeclinedError("its subgraphs nest too deeply")
        return _Subgraph(self.path, self._file, index, is_cut=True, depth=self._depth + 1)

    def _as_graphs(self, bodies: Sequence[Table]) -> Iterator[Graph]:
        """Those that can be read, each apart from the subgraphs that it runs in turn."""
        for table in bodies if self._depth < _DEEPEST_NESTING else ():
            index = self._file.subgraphs.index(table)
            with suppress(DeclinedError, ModelError):
                body = _Subgraph(self.path, self._file, index, is_cut=False, depth=_DEEPEST_NESTING)
                given = {key: body._type(key) for key in body.inputs.values()}
                yield read_between(body, given, body.outputs.values())

    def _is_ordinary(self, index: int, importer: _Importer) -> bool:
        type = importer.values[index].type if index in importer.values else self._type(index)
        return type.dtype is not DType.FOREIGN

    def _carry(self, node: _Operator, importer: _Importer) -> Sequence[Value]:
        """What no operator of ours means is carried along as it is, if LiteRT knows it."""
        bodies = reachable_bodies(self._file, [node.raw])
        for operator in (node.raw, *(each for body in bodies for each in listed(body.operators))):
            code = self._file.operatorCodes[operator.opcodeIndex]
            if operator_name(code) is None:
                raise DeclinedError(
                    f"the installed LiteRT lacks builtin {builtin_code(code)}; "
                    "upgrade ai-edge-litert"
                )
        computed = tuple(index for index in node.inputs if not self._is_own(index, importer))
        operands = list(map(importer.value, computed))
        carried = Carried(self._file, self._table, node.raw, computed)
        updates = tuple(map(computed.index, self._lifted.updated_by(node.raw)))
        types = result_types(carried, operands, node.name)
        shapes = tuple(value.shape for value in operands), tuple(type.shape for type in types)
        names = [self.names[index] for index in node.outputs]
        op = Opaque(node.kind, *shapes, carried, tuple(self._as_graphs(bodies)), updates)
        return importer.b.add_many(op, *operands, like=types, names=names)

    def _is_own(self, index: int, importer: _Importer) -> bool:
        """Whether an operand travels inside its operator, being stored in the file."""
        return index not in importer.inputs and self._stored_bytes(index) is not None

    def _type(self, index: int) -> TensorType:
        if index not in self._types:
            with self._naming(index):
                self._types[index] = read_type(self._table.tensors[index])
        return self._types[index]

    def _stored_bytes(self, index: int) -> Array | None:
        return stored_bytes(self._file, self._table.tensors[index])

    @contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except MalformedError as error:
            raise MalformedError(f"{self.names[index]}: {error}") from None


def _source_node(file: Table, operator: Table, names: Mapping[int, str]) -> _Operator:
    """TFLite's operators have no names, so they go by their first result's."""
    code = file.operatorCodes[operator.opcodeIndex]
    kind = operator_name(code) or f"builtin {builtin_code(code)}"
    inputs = tuple(index for index in listed(operator.inputs) if index != ABSENT)
    outputs = tuple(listed(operator.outputs))
    name = names[outputs[0]] if outputs else kind.lower()
    return SourceNode(name, kind, inputs, outputs, operator)


def _ports(
    names: Mapping[int, str], indices: Iterable[int], signed: Mapping[str, int]
) -> dict[str, int]:
    """A subgraph's ports in its own order, by the signature's names where it gives them."""
    unused: dict[int, list[str]] = {}
    for name, index in signed.items():
        unused.setdefault(index, []).append(name)
    ports: dict[str, int] = {}
    for index in indices:
        if unused.get(index):
            ports[unused[index].pop(0)] = index
        else:
            name = names[index]
            ports[f"{name}_{len(ports)}" if name in ports or name in signed else name] = index
    are_ports = set(signed.values()) <= set(ports.values())
    require(are_ports, "a signature names a tensor that is no port")
    return ports | dict(signed)


def _warn_if_resized(port: str, stored: Shape, given: Shape, free: Collection[int]) -> None:
    lengths = enumerate(zip(stored, given, strict=False))
    if any(old != new and axis and axis not in free for axis, (old, new) in lengths):
        warn(
            f"The model was exported for {port} of {list(stored)}. Sizes that it stores, such as "
            "those of resizes, pools and transposed convolutions, do not follow --input-shape."
        )


def _may_compute_shapes(node: Node) -> bool:
    """Lengths are few, and may pass through floats to be scaled. Stored weights stay as stored."""
    are_few = all(y.type.size <= 2 * MAX_RANK and not y.is_quantized for y in node.outputs)
    return are_few and not isinstance(node.op, Dequantize | FakeQuant)
