"""Nodes that stand for a function: one of the model's own, or the standard's definition of them."""

from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto

from requant.support.errors import ModelError
from requant.support.limits import MAX_NODES

FunctionKey = tuple[str, str, str]

_DEEPEST_NESTING = 32


def callee(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def own_functions(model: ModelProto) -> dict[FunctionKey, FunctionProto]:
    """A model's functions, having checked that the graph stays within limits with them inlined."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    calls = {key: [callee(node) for node in _nested(f.node)] for key, f in functions.items()}
    sizes: dict[FunctionKey, int] = {}
    depths: dict[FunctionKey, int] = {}
    try:
        for key in TopologicalSorter(calls).static_order():
            sizes[key] = 1 + sum(sizes[each] for each in calls.get(key, ()))
            depths[key] = 1 + max((depths[each] for each in calls.get(key, ())), default=0)
    except CycleError:
        raise ModelError("its functions call each other without end. Export it again.") from None
    if sum(sizes.get(callee(node), 1) for node in _nested(model.graph.node)) > MAX_NODES:
        raise ModelError(f"it is over the limit of {MAX_NODES:,} operators. Split it.")
    if max(depths.values(), default=0) > _DEEPEST_NESTING:
        raise ModelError(
            f"its functions nest over {_DEEPEST_NESTING} deep. Export it without them."
        )
    return functions


def instantiate(
    function: FunctionProto, node: NodeProto, layer: str, defaults: Iterable[AttributeProto]
) -> GraphProto:
    """The function's body with the node's operands, attributes and results in it."""
    names = dict.fromkeys(["", *function.input], "")
    names |= zip(function.input, node.input, strict=False)
    names |= {own: name for own, name in zip(function.output, node.output, strict=False) if name}
    stem = "/".join([*node.output, node.op_type])
    attributes = {each.name: each for each in (*defaults, *node.attribute)}

    def renamed(name: str) -> str:
        return names.get(name, f"{stem}/{name}")

    body = GraphProto(node=function.node, output=[ValueInfoProto(name=n) for n in node.output])
    for inner in list(_nested(body.node)):
        inner.name = f"{layer}/{inner.name}" if inner.name else layer
        inner.input[:] = map(renamed, list(inner.input))
        inner.output[:] = map(renamed, list(inner.output))
        for attribute in inner.attribute:
            for tensor in attribute.g.initializer:
                tensor.name = renamed(tensor.name)
            for output in attribute.g.output:
                output.name = renamed(output.name)
        _bind_attributes(inner, attributes)
    return body


def _bind_attributes(node: NodeProto, given: Mapping[str, AttributeProto]) -> None:
    for attribute in [each for each in node.attribute if each.ref_attr_name]:
        name, value = attribute.name, given.get(attribute.ref_attr_name)
        if value is None:
            node.attribute.remove(attribute)
        else:
            attribute.CopyFrom(value)
            attribute.name = name


def _nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _nested(attribute.g.node)
