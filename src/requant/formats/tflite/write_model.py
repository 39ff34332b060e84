"""From a model to a TFLite file."""

from collections.abc import Mapping

from requant.formats.tflite.container import pack
from requant.formats.tflite.draft import FileDraft, SubgraphDraft
from requant.formats.tflite.schema import Table, tfl
from requant.formats.tflite.write_operators import WRITERS, UnspellableError
from requant.ir import Graph, Model, Rewriter, Signature, Value, apply_rules
from requant.legalize.tflite import SPELLING_RULES, quantize_and_dequantize
from requant.ops import Reshape
from requant.passes.batch import keeping_batch_open, open_shapes
from requant.support.errors import Refusal, UnsupportedError


def write_model(model: Model) -> bytes:
    draft, refusals = FileDraft(), list[Refusal]()
    draft.subgraphs += [None] * len(model.graphs)  # the bodies of control flow come after these
    signed = {signature.graph for signature in model.signatures}
    for index, graph in enumerate(model.graphs):
        spelled = keeping_batch_open(graph, _spell)
        draft.subgraphs[index] = _write_graph(spelled, draft, index in signed, refusals)
    if refusals:
        advice = "Leave them out with --inputs and --outputs, or write another format."
        raise UnsupportedError(
            f"TFLite cannot hold these layers of {model.source}:", refusals, advice
        )
    file = draft.finish(model.metadata)
    file.description = model.description or None
    file.signatureDefs = [_write_signature(each, model, file) for each in model.signatures]
    return pack(file, model.attachments)


def _write_graph(graph: Graph, file: FileDraft, is_signed: bool, refusals: list[Refusal]) -> Table:
    ports = {} if is_signed else {v: p for p, v in (*graph.inputs.items(), *graph.outputs.items())}
    out = SubgraphDraft(file, _tensor_names(graph, ports), open_shapes(graph))
    inputs = list(map(out.index, graph.inputs.values()))
    for node in graph.nodes:
        writer = WRITERS.find(node.op)
        assert writer is not None
        try:
            writer(node, out)
        except UnspellableError as error:
            refusals.append(Refusal(node.layer, node.op.name, str(error)))
    outputs = list(map(out.index, graph.outputs.values()))
    return tfl.SubGraphT(out.tensors, inputs, outputs, out.operators, graph.name)


def _spell(graph: Graph) -> Graph:
    return _with_own_outputs(apply_rules(graph, (*SPELLING_RULES, quantize_and_dequantize)))


def _with_own_outputs(graph: Graph) -> Graph:
    """Runtimes want each output in a tensor of its own, which an operator writes."""
    b, outputs, taken = Rewriter(graph), {}, set()
    b.inputs, b.nodes = dict(graph.inputs), list(graph.nodes)
    for port, value in graph.outputs.items():
        is_own = value.producer and value not in taken
        outputs[port] = value if is_own else b.add(Reshape(value.shape), value, name=port)
        taken.add(value)
    return b.finish(outputs, name=graph.name, open_batch=graph.open_batch)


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
