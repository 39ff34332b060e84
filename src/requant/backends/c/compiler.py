"""From primitives to C functions, within the budgets for RAM and flash."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

from requant import ops, prims
from requant.backends.c.cores import CKernel, Core
from requant.backends.c.function import CFunction
from requant.backends.c.portable import portable_kernel
from requant.backends.c.source import ConstantPool
from requant.ir import Graph, Node, Value, is_a
from requant.plan.cascades import Cascade, Needs
from requant.plan.fusion import Group
from requant.plan.memory import Memory
from requant.plan.planner import Plan, make_plan, simplify
from requant.support.errors import ModelError

# Thumb-2 at -O2, fitted to what gcc makes of the portable kernels.
_BYTES_PER_TOKEN = 0.9
_BYTES_OF_INTERFACE = 100


@dataclass(frozen=True)
class LayerCost:
    layer: str
    ram: int
    """The bytes of the arena that are in use while it runs."""
    flash: int
    cycles: int


@dataclass(frozen=True)
class Footprint:
    """`ram`, the arena, and `constants` are exact. The code in `flash`, and `cycles`, are not."""

    ram: int
    flash: int
    constants: int
    cycles: int
    layers: tuple[LayerCost, ...]


@dataclass(frozen=True, eq=False)
class Compiled:
    core: Core
    plan: Plan
    memory: Memory
    kernels: Mapping[Group, CKernel]
    functions: Mapping[Group, CFunction]
    constants: ConstantPool
    costs: Mapping[Group, LayerCost]
    footprint: Footprint

    def offset(self, port: Value) -> int:
        view = self.plan.views[port]
        return self.memory.arena.offsets[view.buffer] + view.offset * port.dtype.numpy.itemsize


def compile_graph(
    graph: Graph, core: Core, ram: int | None = None, flash: int | None = None
) -> Compiled:
    """The core's own kernels give way to portable ones where a budget demands it."""
    plan = make_plan(_with_stored_outputs(simplify(graph, channel_multiple=core.channel_multiple)))
    portable = {group: portable_kernel(group, core.timing) for group in plan.groups}
    kernels = {group: core.kernel(group, plan.bounds) or portable[group] for group in plan.groups}

    def generate(kernels: Mapping[Group, CKernel]) -> Compiled:
        return _generate(core, plan, *_within_ram(plan, kernels, portable, ram))

    fastest = generate(kernels)
    if ram is not None and fastest.memory.arena.nbytes > ram:
        raise ModelError(_over_ram(fastest.memory, ram))
    if flash is None or fastest.footprint.flash <= flash:
        return fastest
    tried, plain = [fastest], generate(portable)
    while tried[-1].footprint.flash > flash and (groups := _least_missed(tried[-1], plain, flash)):
        tried.append(generate({**tried[-1].kernels, **{each: portable[each] for each in groups}}))
    possible = [each for each in (*tried, plain) if ram is None or each.memory.arena.nbytes <= ram]
    best = min(possible, key=lambda each: max(each.footprint.flash, flash))
    if best.footprint.flash > flash:
        raise ModelError(_over_flash(best.footprint, flash))
    return best


def _least_missed(tuned: Compiled, plain: Compiled, flash: int) -> list[Group]:
    """Enough of the groups that lose the fewest cycles for each byte that they would save."""
    savings = {
        group: cost.flash - plain.costs[group].flash
        for group, cost in tuned.costs.items()
        if cost.flash > plain.costs[group].flash
        and tuned.kernels[group] is not plain.kernels[group]
    }

    def price(group: Group) -> float:
        return (plain.costs[group].cycles - tuned.costs[group].cycles) / savings[group]

    order = sorted(savings, key=price)
    saved = list(accumulate(savings[group] for group in order))
    return order[: bisect_left(saved, tuned.footprint.flash - flash) + 1]


def _with_stored_outputs(graph: Graph) -> Graph:
    """An output must outlast the run in the arena. A view of a constant or a state is copied."""
    nodes, outputs = list(graph.nodes), dict(graph.outputs)
    states = {graph.inputs[state.input] for state in graph.states}
    for port, value in graph.outputs.items():
        source = value
        while is_a(source.producer, ops.Movement):
            source = source.producer.input
        may_be_view = source.is_constant or (source in states and not _is_joined(value))
        if may_be_view and value.type.size:
            result = [(f"{value.name}/copy", value.type)]
            nodes.append(Node.producing(prims.Convert(value.dtype), [value], result, port))
            outputs[port] = nodes[-1].output
    return replace(graph, nodes=tuple(nodes), outputs=outputs)


def _is_joined(value: Value) -> bool:
    """Whether it comes of a concatenation of several parts, which has a buffer of its own."""
    while is_a(node := value.producer, ops.Movement):
        parts = sum(part.type.size > 0 for part in node.inputs)
        if isinstance(node.op, ops.Concat) and parts > 1:
            return True
        value = node.input
    return False


def _within_ram(
    plan: Plan, kernels: Mapping[Group, CKernel], portable: Mapping[Group, CKernel], ram: int | None
) -> tuple[Mapping[Group, CKernel], Memory]:
    """The first choice that fits, or else the smallest, which need not be all portable.

    Planning is slow, so twice as many kernels give way in each round.
    """
    tried = []
    while True:
        memory = plan.memory({group: kernel.needs for group, kernel in kernels.items()}, ram)
        if ram is None or memory.arena.nbytes <= ram:
            return kernels, memory
        tried.append((kernels, memory))
        fullest_first = sorted(memory.stages, key=lambda stage: -stage.live_bytes)
        groups = (group for stage in fullest_first for group in stage.cascade.groups)
        needy = [group for group in groups if kernels[group].needs != Needs()]
        if not needy:
            return min(tried, key=lambda each: each[1].arena.nbytes)
        kernels = {**kernels, **{group: portable[group] for group in needy[: 2 ** len(tried) // 2]}}


def _generate(core: Core, plan: Plan, kernels: Mapping[Group, CKernel], memory: Memory) -> Compiled:
    constants, functions, costs = ConstantPool(), {}, {}
    for stage in memory.stages:
        for group in stage.cascade.groups:
            before = constants.nbytes + constants.routine_bytes
            f = functions[group] = CFunction(group, plan, stage.cascade, memory.arena, constants)
            kernels[group].write(f)
            flash = constants.nbytes + constants.routine_bytes - before
            flash += _code_bytes(f, stage.cascade)
            costs[group] = LayerCost(group.layer, stage.live_bytes, flash, kernels[group].cycles)
    footprint = Footprint(
        ram=max(memory.arena.nbytes, 1),  # C has no empty arrays
        flash=_BYTES_OF_INTERFACE + sum(cost.flash for cost in costs.values()),
        constants=constants.nbytes,
        cycles=sum(cost.cycles for cost in costs.values()),
        layers=_by_layer(costs.values()),
    )
    return Compiled(core, plan, memory, kernels, functions, constants, costs, footprint)


def _code_bytes(f: CFunction, cascade: Cascade) -> int:
    tokens = len(re.findall(r"\w+|[^\w\s]", "".join(f.declarations + f.lines)))
    turns = sum(step.group is f.group for step in cascade.steps) if cascade.line_buffers else 0
    return round(tokens * _BYTES_PER_TOKEN) + turns


def _by_layer(costs: Iterable[LayerCost]) -> tuple[LayerCost, ...]:
    """A layer such as softmax takes several kernels."""
    layers: dict[str, LayerCost] = {}
    for new in costs:
        old = layers.get(new.layer, LayerCost(new.layer, 0, 0, 0))
        totals = max(old.ram, new.ram), old.flash + new.flash, old.cycles + new.cycles
        layers[new.layer] = LayerCost(new.layer, *totals)
    return tuple(layers.values())


def _over_ram(memory: Memory, budget: int) -> str:
    least, peak = memory.arena.nbytes, memory.peak
    place = f"the layer {peak.cascade.groups[-1].layer}" if peak else "its ports"
    return (
        f"The model does not fit in {budget:,} bytes of RAM. The least possible is {least:,}, "
        f"with the peak at {place}. Pass --ram {least}, or make the tensors there smaller."
    )


def _over_flash(footprint: Footprint, budget: int) -> str:
    largest = max(footprint.layers, key=lambda cost: cost.flash, default=None)
    share = f", and the layer {largest.layer} takes most: {largest.flash:,}" if largest else ""
    return (
        f"The model does not fit in {budget:,} bytes of flash. The least possible is about "
        f"{footprint.flash:,}{share}. Pass --flash {footprint.flash}, or make the model "
        "smaller. From a float model and samples, `quantize --flash` tries int4 weights too."
    )
