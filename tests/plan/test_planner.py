"""The plan, as a back end that knows no vectors would use it. The C back end's tests run it."""

import numpy as np
import pytest

from requant import ops
from requant.plan.cascades import Needs, cascade
from requant.plan.planner import make_plan, simplify
from tests.helpers.c_programs import resnet8
from tests.helpers.engines import Layers

PICTURE = 32 * 32 * 16


def planned(graph, budget=None, needs=None):
    plan = make_plan(simplify(graph))
    return plan.memory(dict.fromkeys(plan.groups, needs or Needs()), budget)


def test_with_room_to_spare_every_tensor_is_whole_and_apart():
    memory = planned(resnet8(), budget=10**6)
    assert memory.arena.nbytes == 3 * PICTURE
    assert [(len(x.cascade.groups), x.overwrites) for x in memory.stages] == [(1, None)] * 9


@pytest.mark.parametrize("needs", [Needs(), Needs(scratch=2000, stripe=2)])
def test_resnet8_needs_little_more_than_one_of_its_pictures(needs):
    assert planned(resnet8(), needs=needs).arena.nbytes <= 24_000


def test_a_budget_is_met_with_no_more_cascading_than_it_takes():
    plans = {budget: planned(resnet8(), budget) for budget in (40_000, 24_000, 17_000)}
    assert all(memory.arena.nbytes <= budget for budget, memory in plans.items())
    roomy, tight, tightest = (len(memory.stages) for memory in plans.values())
    assert roomy > tight > tightest


@pytest.mark.parametrize(("stripe", "rows"), [(1, 3), (2, 6), (4, 12)])
def test_a_line_buffer_holds_the_rows_under_a_stripe_of_windows(stripe, rows):
    b = Layers()
    plan = make_plan(b.finish([b.depthwise(b.conv(b.picture(20, 4, 2), 8))]))
    found = cascade(plan.groups, plan.views, dict.fromkeys(plan.groups, Needs(stripe=stripe)))
    assert list(found.line_buffers.values()) == [rows]


def test_a_window_trails_its_input_and_a_pointwise_layer_takes_its_place():
    b = Layers()
    row = 8 * 8
    assert planned(b.finish([b.depthwise(b.picture(20, 8, 8))])).arena.nbytes == (20 + 2) * row
    b = Layers()
    assert planned(b.finish([b.rescale(b.picture(20, 8, 8), 0.5)])).arena.nbytes == 20 * row


def test_only_movement_that_reorders_takes_a_kernel():
    b = Layers()
    rows = b.add(ops.Slice((ops.Span(), ops.Span(1, 3), ops.Span())), b.picture(4, 6))
    graph = b.finish([b.add(ops.Transpose((1, 0)), b.add(ops.Reshape((3, 4)), rows))])
    assert [type(group.anchor.op) for group in make_plan(graph).groups] == [ops.Transpose]


def test_channels_are_pruned_to_the_back_ends_multiple():
    b = Layers()
    x = b.conv(b.picture(5, 5, 8), 40)
    graph = b.finish([b.sums(x, b.weights(8, 1, 1, 40) * (np.arange(40) < 13))])
    left = [simplify(graph, channel_multiple=n).nodes[0].output.shape[3] for n in (1, 4, 8, 64)]
    assert left == [13, 16, 16, 40]
