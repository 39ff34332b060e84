"""The importer's frame, through the smallest format that could be built on it."""

import pytest

from requant import ops
from requant.formats.importer import (
    BATCH,
    Call,
    InputType,
    OperatorTable,
    SourceGraph,
    SourceNode,
    import_model,
)
from requant.ir import DType
from requant.options import ReadOptions
from requant.support.errors import ModelError, UnsupportedError, UsageError

READERS = OperatorTable(
    neg=lambda call: call.emit(ops.Neg(), call.x),
    add=lambda call: call.emit(ops.Add(), call.x, call.operand(1)),
)


class Lines(SourceGraph):
    """A line is a result, an operator and its operands. `x` and `z` come in, and `y` goes out."""

    def __init__(self, lines):
        rows = [line.split() for line in lines]
        nodes = [SourceNode(y, kind, tuple(xs), (y,), None) for y, kind, *xs in rows]
        names = {name: name for name in ("x", "z", *(node.name for node in nodes))}
        super().__init__("toy", nodes, names, {"x": "x", "z": "z"}, {"y": "y"})

    def input_type(self, port, key, given):
        return InputType(DType.FLOAT32, (BATCH, 3))

    def stored(self, key, b):
        return b.constant(float(key)) if key.isdecimal() else None

    def convert(self, node, importer):
        reader = READERS[node.kind]
        call = Call(node.kind, list(map(importer.value, node.inputs)), importer.b)
        return {node.name: reader(call)}


def read(*lines, **options):
    return import_model(Lines(lines), ReadOptions(**options)).graph()


def test_nodes_are_ordered_named_and_folded_and_the_batch_stays_open():
    graph = read("y add x c", "c neg 2")
    (node,) = graph.nodes
    assert (node.output.name, node.inputs[1].name, node.inputs[1].array) == ("y", "c", -2)
    assert (graph.inputs["x"].shape, graph.open_batch) == ((1, 3), {"x", "z"})


def test_a_cut_keeps_only_the_inputs_that_it_reads():
    graph = read("a sinh x", "y add a z", inputs=("a",), input_shape={"a": (4, 3), "z": (1, 3)})
    assert {port: x.shape for port, x in graph.inputs.items()} == {"a": (4, 3), "z": (1, 3)}
    with pytest.raises(UsageError, match="no output depends on 'a'"):
        read("a neg x", "y neg x", inputs=("a",))


def test_refusals_below_a_refusal_are_listed_too():
    with pytest.raises(UnsupportedError) as caught:
        read("a sinh x", "b neg a", "y cosh b")
    assert [each.layer for each in caught.value.refusals] == ["a", "y"]


def test_a_fault_names_its_node():
    with pytest.raises(ModelError, match=r"y \(add\): it lacks operand 1"):
        read("y add x")
