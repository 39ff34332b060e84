"""Functions that a model defines for itself, which are replaced by their bodies."""

from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from onnx import ModelProto, NodeProto, checker, inliner

from requant.errors import ModelError
from requant.limits import MAX_NODES

_Key = tuple[str, str, str]


def inline_functions(model: ModelProto, path: Path) -> ModelProto:
    if not model.functions:
        return model
    try:
        if _inlined_size(model) > MAX_NODES:
            raise ModelError(f"{path}: its functions hold over {MAX_NODES:,} operators. Split it.")
        return inliner.inline_local_functions(model)
    except (CycleError, RuntimeError, ValueError, checker.ValidationError) as error:
        raise ModelError(
            f"{path}: its functions cannot be inlined ({error.args[0]}). Export it without them."
        ) from None


def _inlined_size(model: ModelProto) -> int:
    bodies: dict[_Key, list[_Key]] = {}
    for function in model.functions:
        key = (function.domain, function.name, function.overload)
        bodies.setdefault(key, []).extend(_calls(function.node))
    sizes: dict[_Key, int] = {}
    for key in TopologicalSorter(bodies).static_order():
        sizes[key] = 1 + sum(sizes[callee] for callee in bodies.get(key, ()))
    return sum(sizes.get(key, 1) for key in _calls(model.graph.node))


def _calls(nodes: Iterable[NodeProto]) -> Iterator[_Key]:
    for node in nodes:
        yield node.domain, node.op_type, node.overload
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _calls(graph.node)
