"""From a model to a TFLite file."""

from collections.abc import Mapping

from requant.formats.tflite.builder import FileBuilder, SubgraphBuilder
from requant.formats.tflite.container import pack
from requant.formats.tflite.limits import FORMAT_LIMITS, with_own_outputs
from requant.formats.tflite.schema import Table, tfl
from requant.formats.tflite.write_operators import WRITERS
from requant.ir import Graph, Model, Signature, Value
from requant.passes.batch import open_shapes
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
    for index, graph in enumerate(model.graphs):
        builder.subgraphs[index] = _write_graph(graph, builder, index in signed)
    file = builder.finish(model.metadata)
    file.description = model.description or None
    file.signatureDefs = [_write_signature(each, model, file) for each in model.signatures]
    return pack(file, model.attachments)


def _write_graph(graph: Graph, file: FileBuilder, is_signed: bool) -> Table:
    ports = {} if is_signed else {v: p for p, v in (*graph.inputs.items(), *graph.outputs.items())}
    out = SubgraphBuilder(file, _tensor_names(graph, ports), open_shapes(graph))
    inputs = list(map(out.index, graph.inputs.values()))
    for node in graph.nodes:
        writer = WRITERS.find(node.op)
        assert writer is not None
        writer(node, out)
    outputs = list(map(out.index, graph.outputs.values()))
    return tfl.SubGraphT(out.tensors, inputs, outputs, out.operators, graph.name)


def _tensor_names(graph: Graph, ports: Mapping[Value, str]) -> dict[Value, str]:
    """Without a signature, ports go by their tensors' names, so those take the ports'."""
    taken, names = set(ports.values()), dict(ports)
    for value in graph.values():
        if value not in names:
            names[value] = f"{value.name}/inner" if value.name in taken else value.name
    return names


def _write_signature(signature: Signature, model: Model, file: Table) -> Table:
    graph, subgraph = model.graphs[signature.graph], file.subgraphs[signature.graph]
    inputs = dict(zip(graph.inputs, subgraph.inputs, strict=True))
    outputs = dict(zip(graph.outputs, subgraph.outputs, strict=True))
    return tfl.SignatureDefT(
        inputs=[tfl.TensorMapT(port, inputs[port]) for port in signature.inputs],
        outputs=[tfl.TensorMapT(port, outputs[port]) for port in signature.outputs],
        signatureKey=signature.key,
        subgraphIndex=signature.graph,
    )
