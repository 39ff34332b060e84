"""The plan, as a back end that knows no vectors would use it."""

import numpy as np
import pytest

from requant import ops, prims
from requant.ir import DType
from requant.plan.planner import make_plan, simplify
from requant.runtime.oracle import NumPyRuntime
from tests.helpers.engines import Layers, assert_same
from tests.helpers.primitive_graphs import random_graph, random_samples


def interpret(plan, sample):
    """The least back end: each group reads its operands from the arena, and writes its result."""
    arena = np.full(plan.arena.nbytes, 0x5A, np.uint8)

    def memory(value):
        view, size = plan.views[value], value.type.size
        if view.buffer.is_constant:
            elements = view.buffer.array.ravel()[view.offset : view.offset + size]
        else:
            start = plan.arena.offsets[view.buffer] + view.offset * value.dtype.numpy.itemsize
            elements = np.frombuffer(arena, value.dtype.numpy, size, start)
        return elements.reshape(value.shape)

    for port, value in plan.graph.inputs.items():
        memory(value)[...] = sample[port][0]
    for group in plan.groups:
        known = {value: memory(value) for value in group.operands}
        for node in filter(None, [group.anchor, *group.epilogue]):
            result = node.op.evaluate(*(known[value] for value in node.inputs))
            known[node.output] = np.asarray(result, node.output.dtype.numpy)
        assert not any(np.shares_memory(memory(group.result), known[x]) for x in group.operands)
        memory(group.result)[...] = known[group.result]
    return {port: memory(value)[None] for port, value in plan.graph.outputs.items()}


def checked(graph):
    plan, sample = make_plan(simplify(graph)), random_samples(graph, count=1)
    assert_same(interpret(plan, sample), NumPyRuntime(graph, threads=1).run(sample))
    return plan


@pytest.mark.parametrize("seed", range(60))
def test_a_plan_computes_what_its_graph_does(seed):
    checked(random_graph(seed, layers=6))


def test_resnet8_needs_no_more_than_three_of_its_largest_tensors():
    b = Layers()
    x = b.conv(b.picture(32, 32, 3), 16, 3)
    for channels, stride in ((16, 1), (32, 2), (64, 2)):
        branch = b.conv(b.conv(x, channels, 3, stride=stride), channels, 3, zero=0)
        shortcut = x if stride == 1 else b.conv(x, channels, stride=stride, zero=0)
        wide = [b.add(prims.Convert(DType.INT32), each) for each in (shortcut, branch)]
        x = b.rescale(b.add(prims.Combine(prims.Function.ADD), *wide), 0.5, zero=-128)
    plan = checked(b.finish([x]))
    assert plan.arena.nbytes == 3 * 32 * 32 * 16
    assert [type(group.anchor.op) for group in plan.groups] == [prims.Conv] * 9


def test_only_movement_that_reorders_takes_a_kernel():
    b = Layers()
    rows = b.add(ops.Slice((ops.Span(), ops.Span(1, 3), ops.Span())), b.picture(4, 6))
    plan = checked(b.finish([b.add(ops.Transpose((1, 0)), b.add(ops.Reshape((3, 4)), rows))]))
    assert [type(group.anchor.op) for group in plan.groups] == [ops.Transpose]


def test_channels_are_pruned_to_the_back_ends_multiple():
    b = Layers()
    x = b.conv(b.picture(5, 5, 8), 40)
    graph = b.finish([b.sums(x, b.weights(8, 1, 1, 40) * (np.arange(40) < 13))])
    left = [simplify(graph, channel_multiple=n).nodes[0].output.shape[3] for n in (1, 4, 8, 64)]
    assert left == [13, 16, 16, 40]
