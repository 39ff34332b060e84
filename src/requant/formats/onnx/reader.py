"""The steps from an ONNX file to a model."""

from dataclasses import replace
from pathlib import Path

from requant.formats.erf import recover_operators
from requant.formats.onnx.interface import Interface
from requant.formats.onnx.source import Source
from requant.formats.onnx.translation import Translation
from requant.ir import Graph, Model, Signature
from requant.options import ReadOptions
from requant.passes.batch import for_any_batch
from requant.passes.layout import settle_layout
from requant.support.errors import ModelError, UnsupportedError
from requant.support.files import read_file


def read_onnx(path: Path, options: ReadOptions) -> Model:
    """The model in `path`, with its constants folded and its pictures NHWC."""
    data = read_file(path)
    try:
        source = Source.parse(data, path)
        graph = settle_layout(_read_graph(source, options), keep_layout=options.keep_layout)
    except UnsupportedError:
        raise
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    signature = Signature("serving_default", 0, tuple(graph.inputs), tuple(graph.outputs))
    return Model((graph,), (signature,), source=str(path))


def _read_graph(source: Source, options: ReadOptions) -> Graph:
    interface = Interface(source, options)

    def at_batch(size: int) -> Graph:
        graph = Translation(source, interface.input_types(size)).graph(interface.outputs)
        graph = recover_operators(graph)
        return replace(graph, open_batch=interface.open_batch)

    if not interface.open_batch:
        return at_batch(1)
    return for_any_batch(at_batch, (1, 2)) if source.minds_lengths_of_1 else for_any_batch(at_batch)
