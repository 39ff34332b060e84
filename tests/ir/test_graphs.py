import pickle
from dataclasses import replace

import numpy as np
import pytest

from requant import ops
from requant.ir import (
    Builder,
    DType,
    Node,
    Quantization,
    Registry,
    TensorType,
    apply_rules,
    format_graph,
    rewrite,
    verify,
)
from requant.support.errors import ModelError


def start(*shape):
    b = Builder()
    return b, b.input("x", TensorType(DType.FLOAT32, shape))


@rewrite(ops.Clamp)
def fuse(node, b):
    match node.input.producer:
        case Node(op=ops.Add(activation=ops.UNCLAMPED)) as add if b.is_used_once(node.input):
            return b.add(ops.Add(node.op), *add.inputs)
    return None


@rewrite(ops.Square)
def expand(node, b):
    return b.add(ops.Abs(), b.add(ops.Mul(), node.input, node.input))


def test_a_replacement_takes_over_users_and_name():
    b, x = start(1, 2)
    y = b.add(ops.RELU, b.add(ops.Add(), x, b.constant([1.0, 2.0]), name="sum"), name="relu")
    graph = apply_rules(b.finish({"out": b.add(ops.Neg(), y, name="neg")}), [fuse])
    assert format_graph(verify(graph)).splitlines() == [
        "input %x: float32[1, 2]",
        "%relu = Add<activation=Clamp<low=0>>(%x, float32[2] [1, 2]): float32[1, 2]",
        "%neg = Neg(%relu): float32[1, 2]",
        "output out = %neg",
    ]


def test_a_value_that_is_also_an_output_is_not_used_once():
    b, x = start(2)
    total = b.add(ops.Add(), x, x)
    graph = b.finish([total, b.add(ops.RELU, total)])
    assert format_graph(apply_rules(graph, [fuse])) == format_graph(graph)


def test_new_nodes_keep_the_source_layer():
    b, x = start(2)
    b.layer = "block/square"
    graph = apply_rules(b.finish([b.add(ops.Square(), x, name="y")]), [expand])
    found = [(node.layer, node.output.name) for node in graph.nodes]
    assert found == [("block/square", "block/square/mul"), ("block/square", "y")]


def test_a_rule_may_not_change_a_type():
    b, x = start(2)
    graph = b.finish([b.add(ops.Neg(), x, name="y")])
    flatten = rewrite(ops.Neg)(lambda node, b: b.add(ops.Reshape((1, 2)), node.input))
    with pytest.raises(AssertionError, match=r"at y turned float32\[2\] into float32\[1, 2\]"):
        apply_rules(graph, [flatten])


def test_the_verifier_shows_the_node_at_fault():
    b, x = start(2)
    graph = b.finish([b.add(ops.Abs(), b.add(ops.Neg(), x, name="a"), name="b")])
    with pytest.raises(AssertionError, match=r"%b = Abs.*\n  \^ a is read before it is computed"):
        verify(replace(graph, nodes=graph.nodes[::-1]))


def test_operands_that_do_not_fit_are_reported_at_their_layer():
    b, x = start(2, 3)
    b.layer = "head/add"
    with pytest.raises(ModelError, match=r"head/add: Add of float32\[2, 3\], float32\[2\]"):
        b.add(ops.Add(), x, b.constant(np.ones(2)))


@pytest.mark.parametrize(
    ("type", "flaw"),
    [
        (TensorType(DType.INT8, (2**15, 2**15)), "over the limit"),
        (TensorType(DType.INT8, (1,) * 9), "rank of 9"),
        (TensorType(DType.INT8, (3,), Quantization.per_channel([1, 2], 0)), "2 scales"),
        (TensorType(DType.INT8, (3,), Quantization.per_tensor(np.nan)), "not finite"),
        (TensorType(DType.INT8, (3,), Quantization.per_tensor(1, 128)), "zero point"),
    ],
)
def test_impossible_types_are_refused(type, flaw):
    with pytest.raises(ModelError, match=flaw):
        Builder().input("x", type)


def test_a_deep_graph_pickles():
    b, x = start(2)
    for _ in range(3000):
        x = b.add(ops.Add(), x, b.constant([1.0, 2.0]))
    graph = b.finish({"y": x}, open_batch=["x"])
    copy = verify(pickle.loads(pickle.dumps(graph)))
    assert (format_graph(copy), copy.open_batch) == (format_graph(graph), {"x"})


def test_a_registry_falls_back_to_the_family_and_then_the_parent():
    parent = Registry()
    parent.register(ops.Add)("parent")
    registry = Registry(parent)
    registry.register(ops.Pointwise)("family")
    registry.register(ops.Exp)("own")
    found = [registry.find(op) for op in (ops.Exp(), ops.Log(), ops.Add(), ops.Mul())]
    assert found == ["own", "family", "parent", None]
