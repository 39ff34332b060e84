"""Reading frozen TensorFlow graphs, with protobuf alone."""

from collections.abc import Mapping

from requant.formats.erf import recover_operators
from requant.formats.graphdef.interface import Interface
from requant.formats.graphdef.parser import SourceNode, parse_nodes
from requant.formats.graphdef.translation import Translation
from requant.ir import Graph, Model, Signature
from requant.options import ReadOptions
from requant.passes.batch import for_any_batch
from requant.passes.layout import settle_layout
from requant.support.errors import ModelError, UnsupportedError


def read_graphdef(data: bytes, source: str, options: ReadOptions) -> Model:
    try:
        graph = _read_graph(parse_nodes(data), source, options)
    except UnsupportedError:
        raise
    except ModelError as error:
        raise ModelError(f"{source}: {error}") from None
    graph = settle_layout(graph, keep_layout=options.keep_layout)
    signature = Signature("serving_default", 0, tuple(graph.inputs), tuple(graph.outputs))
    return Model((graph,), (signature,), source=source)


def _read_graph(nodes: Mapping[str, SourceNode], source: str, options: ReadOptions) -> Graph:
    interface = Interface(nodes, options)

    def at_batch(size: int) -> Graph:
        done = Translation(nodes, interface.input_types(size), interface.outputs, interface.aliases)
        if done.refusals:
            headline = f"{source} has nodes that cannot be read:"
            raise UnsupportedError(
                headline, done.refusals, f"Cut them off.\n{interface.candidates()}"
            )
        for name in set(interface.outputs) - done.values.keys():
            raise ModelError(f"{name} is a further result that is not supported. Leave it out.")
        outputs = {name: done.values[name] for name in interface.outputs}
        return recover_operators(done.b.finish(outputs, open_batch=interface.open_batch))

    return for_any_batch(at_batch) if interface.open_batch else at_batch(1)
