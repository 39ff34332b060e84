"""From a model to a TFLite file."""

from collections.abc import Mapping

from requant import ops
from requant.formats.tflite.builder import FileBuilder, SubgraphBuilder, integers
from requant.formats.tflite.container import pack
from requant.formats.tflite.limits import FORMAT_LIMITS, with_own_outputs
from requant.formats.tflite.schema import ABSENT, Table, tfl
from requant.formats.tflite.variables import VariableWriter, write_initializer
from requant.formats.tflite.write_operators import WRITERS
from requant.ir import Builder, DType, Graph, Model, Node, Signature, TensorType, Value
from requant.passes.batch import open_shapes
from requant.passes.loops import inline
from requant.support.errors import UnsupportedError


def write_tflite(model: Model) -> bytes:
    """Legalize for the format alone, whether or not a runtime has the kernels, and serialize."""
    legal = model.map(lambda graph: with_own_outputs(FORMAT_LIMITS.legalize(graph)))
    if refusals := [each for graph in legal.graphs for each in FORMAT_LIMITS.refusals(graph)]:
        headline = f"TFLite cannot hold these layers of {model.source}:"
        advice = "Leave them out with --inputs and --outputs, or write another format."
        raise UnsupportedError(headline, refusals, advice)
    return serialize_tflite(legal)


def serialize_tflite(model: Model) -> bytes:
    """For graphs that are within `FORMAT_LIMITS`, and have outputs of their own."""
    builder = FileBuilder()
    builder.subgraphs += [None] * len(model.graphs)  # the bodies of control flow come after these
    signed = {signature.graph for signature in model.signatures}
    initializer = write_initializer(model.graphs, builder)
    for index, graph in enumerate(model.graphs):
        builder.subgraphs[index] = _write_graph(graph, builder, index in signed, initializer)
    file = builder.finish(model.metadata)
    file.description = model.description or None
    file.signatureDefs = [_write_signature(each, model, file) for each in model.signatures]
    return pack(file, model.attachments)


def _write_graph(
    graph: Graph, file: FileBuilder, is_signed: bool, initializer: int = ABSENT
) -> Table:
    public = (*graph.public_inputs.items(), *graph.public_outputs.items())
    ports = {} if is_signed else {value: port for port, value in public}
    out = SubgraphBuilder(file, _tensor_names(graph, ports), open_shapes(graph))
    inputs = list(map(out.index, graph.public_inputs.values()))
    variables = VariableWriter(graph, out, initializer)
    for node in graph.nodes:
        writer = WRITERS.find(node.op)
        assert writer is not None
        variables.read(node.inputs)
        writer(node, out)
        variables.assign(node.outputs)
    variables.assign()
    outputs = list(map(out.index, graph.public_outputs.values()))
    return tfl.SubGraphT(out.tensors, inputs, outputs, out.operators, graph.name)


@WRITERS.register(ops.Scan)
def _write_loop(node: Node[ops.Scan], out: SubgraphBuilder) -> None:
    """A WHILE that counts its steps. The limits have left it nothing but carries."""
    indices = []
    for graph in _counting(node.op):
        indices.append(len(out.file.subgraphs))
        out.file.subgraphs.append(None)
        out.file.subgraphs[indices[-1]] = _write_graph(graph, out.file, is_signed=True)
    options = tfl.WhileOptionsT(*indices)
    out.add("WHILE", [0, *node.inputs], [integers(()), *node.outputs], options)


def _counting(loop: ops.Scan) -> tuple[Graph, Graph]:
    """The condition and the body, which take a counter before the carries."""
    b = Builder(reserved=loop.body.by_name)
    counter = b.input("step", TensorType(DType.INT32, ()))
    carried = {x: b.input(x.name, x.type) for x in loop.body.inputs.values()}
    goes_on = b.add(ops.Compare(ops.Relation.LESS), counter, b.constant(loop.steps, DType.INT32))
    results = inline(b, loop.body, carried, list(loop.body.outputs.values()))
    body = ops.finish_body(b, [b.add(ops.Add(), counter, b.constant(1, DType.INT32)), *results])
    return b.finish([goes_on], name="condition"), with_own_outputs(body)


def _tensor_names(graph: Graph, ports: Mapping[Value, str]) -> dict[Value, str]:
    """Without a signature, ports go by their tensors' names, so those take the ports'."""
    taken, names = set(ports.values()), dict(ports)
    for value in graph.values():
        if value not in names:
            names[value] = f"{value.name}/inner" if value.name in taken else value.name
    return names


def _write_signature(signature: Signature, model: Model, file: Table) -> Table:
    graph, subgraph = model.graphs[signature.graph], file.subgraphs[signature.graph]
    inputs = dict(zip(graph.public_inputs, subgraph.inputs, strict=True))
    outputs = dict(zip(graph.public_outputs, subgraph.outputs, strict=True))
    return tfl.SignatureDefT(
        inputs=[tfl.TensorMapT(port, inputs[port]) for port in signature.inputs if port in inputs],
        outputs=[
            tfl.TensorMapT(port, outputs[port]) for port in signature.outputs if port in outputs
        ],
        signatureKey=signature.key,
        subgraphIndex=signature.graph,
    )
