"""Finding the inputs and outputs that are channels-first pictures, and making them NHWC."""

from collections.abc import Collection

from requant import ops
from requant.ir import Builder, Graph, Node, Value
from requant.passes.layout.permutations import TO_NHWC, Order, inverse, permuted_type, transposed
from requant.passes.layout.propagation import propagate_layout
from requant.passes.layout.tracing import orders_given, orders_wanted
from requant.support import diagnostics


def settle_layout(graph: Graph, *, keep_layout: bool) -> Graph:
    """What a reader does last: move picture ports to NHWC, and remove transposes."""
    inputs, outputs = ((), ()) if keep_layout else picture_ports(graph, TO_NHWC)
    if inputs or outputs:
        graph = transpose_ports(graph, TO_NHWC, inputs, outputs)
        ports = [(port, graph.inputs[port]) for port in inputs]
        ports += [(port, graph.outputs[port]) for port in outputs]
        listed = ", ".join(f"{port} {list(value.shape)}" for port, value in ports)
        diagnostics.note(f"Pictures were read as NHWC: {listed}. --keep-layout leaves them NCHW.")
    return propagate_layout(graph)


def picture_ports(graph: Graph, order: Order) -> tuple[list[str], list[str]]:
    """The inputs and the outputs that `order` turns into the NHWC of the nearest picture layer."""
    given = orders_given(graph, _works_on_pictures)
    outputs = {port: x for port, x in graph.outputs.items() if given.get(x) == order}
    wanted = orders_wanted(graph, _works_on_pictures, dict.fromkeys(outputs.values(), order))
    return [port for port, x in graph.inputs.items() if wanted.get(x) == order], list(outputs)


def transpose_ports(
    graph: Graph, order: Order, inputs: Collection[str], outputs: Collection[str]
) -> Graph:
    """The graph whose named ports hold their tensors transposed by `order`."""
    b = Builder(reserved=graph.by_name)
    new: dict[Value, Value] = {}
    for port, x in graph.inputs.items():
        b.layer = port
        if port in inputs:
            moved = b.input(x.name, permuted_type(x.type, order), port)
            new[x] = transposed(b, moved, inverse(order))
        else:
            new[x] = b.input(x.name, x.type, port)
    new |= {
        x: b.constant(x.array, x.dtype, x.type.quantization, name=x.name)
        for x in graph.values()
        if x.is_constant
    }
    renamed = {graph.outputs[port] for port in outputs}
    for node in graph.nodes:
        b.layer = node.layer
        names = [None if y in renamed else y.name for y in node.outputs]
        like = [y.type for y in node.outputs]
        results = b.add_many(node.op, *(new[x] for x in node.inputs), like=like, names=names)
        new.update(zip(node.outputs, results, strict=True))
    ports = {port: new[x] for port, x in graph.outputs.items()}
    for port in outputs:
        x = graph.outputs[port]
        like_x = permuted_type(x.type, order)
        ports[port] = b.add(ops.Transpose(order), new[x], like=like_x, name=x.name)
    return b.finish(ports, name=graph.name, open_batch=graph.open_batch)


def _works_on_pictures(node: Node) -> bool:
    convolutions = ops.Conv2D | ops.DepthwiseConv2D | ops.TransposeConv2D
    return isinstance(node.op, convolutions | ops.Pool | ops.Resize | ops.DepthShuffle)
