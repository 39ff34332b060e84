"""Reading an IF whose condition is constant, and a WHILE whose length is known.

A loop's counters are the integers that start as constants and depend only on each other. Running
them gives its length, and the index of each step's accesses to sequences.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from requant import ops
from requant.formats.importer import Importer, SourceNode, require
from requant.formats.tflite.call import Subgraph, TfliteCall, only_if
from requant.formats.tflite.read_operators import reads
from requant.formats.tflite.schema import Table
from requant.ir import Array, DType, Graph, TensorType, Value, is_a
from requant.passes.loops import inline

_MOST_STEPS = 2**15
_MOST_UNROLLED_NODES = 2**15

_Given = Mapping[int, Value | TensorType]
"""By tensor: a constant, or the type of an input."""


def read_between(source: Subgraph, given: _Given, wanted: Iterable[int]) -> Graph:
    """The part of a subgraph that follows from `given`. Its ports are the tensors' indices."""
    importer = Importer(source)
    for key, each in given.items():
        if isinstance(each, Value):
            importer.add_constant(key, each)
        else:
            importer.add_input(str(key), key, each)
    found = importer.compute(list(wanted))
    only_if(not importer.refusals)
    return importer.b.finish({str(key): value for key, value in found.items()}, name=source.name)


def _known(x: Value) -> Value | TensorType:
    return x if x.is_constant else x.type


def _ports(source: Subgraph, count: int) -> tuple[list[int], list[int]]:
    inputs, outputs = list(source.inputs.values()), list(source.outputs.values())
    require(len(inputs) == count, "its subgraph takes other operands")
    return inputs, outputs


def _inlinable(source: Subgraph, operands: Sequence[Value]) -> Graph:
    inputs, outputs = _ports(source, len(operands))
    graph = read_between(source, dict(zip(inputs, map(_known, operands), strict=True)), outputs)
    has_effects = not all(node.outputs for node in source.nodes)
    only_if(not has_effects and all(x.dtype is not DType.FOREIGN for x in graph.values()))
    return graph


def _inlined(
    call: TfliteCall, source: Subgraph, graph: Graph, operands: Sequence[Value]
) -> list[Value]:
    keys = map(str, source.inputs.values())
    known = {graph.inputs[k]: x for k, x in zip(keys, operands, strict=True) if k in graph.inputs}
    return inline(call.b, graph, known, [graph.outputs[str(k)] for k in source.outputs.values()])


@reads("IF")
def _settled_branch(call: TfliteCall) -> Sequence[Value]:
    options, operands = call.options("If"), call.all_operands[1:]
    holds = call.constant(0).item()
    branch = call.subgraph(options.thenSubgraphIndex if holds else options.elseSubgraphIndex)
    return _inlined(call, branch, _inlinable(branch, operands), operands)


@reads("WHILE")
def _counted_loop(call: TfliteCall) -> Sequence[Value]:
    loop = _CountedLoop(call)
    if not loop.steps:
        return call.all_operands
    return loop.as_scan() or loop.unrolled()


class _CountedLoop:
    """A slot is a place among the operands, and so among the results and the body's ports."""

    def __init__(self, call: TfliteCall) -> None:
        options = call.options("While")
        self._call, self._operands = call, call.all_operands
        self._body = call.subgraph(options.bodySubgraphIndex)
        self._inputs, self._outputs = _ports(self._body, len(self._operands))
        require(len(self._outputs) == len(self._inputs), "its body gives other results")
        only_if(all(node.outputs for node in self._body.nodes))
        self._counters = [slot for slot, x in enumerate(self._operands) if _may_count(x)]
        while len(counted := self._counted_slots()) < len(self._counters):
            self._counters = counted
        condition = call.subgraph(options.condSubgraphIndex)
        self._history = list(islice(self._count(condition), _MOST_STEPS + 1))
        only_if(len(self._history) <= _MOST_STEPS)
        self.steps = len(self._history)

    def _of_counters(self, source: Subgraph, wanted: Iterable[int]) -> Graph:
        inputs, _ = _ports(source, len(self._operands))
        return read_between(
            source, {inputs[i]: self._operands[i].type for i in self._counters}, wanted
        )

    def _counted_slots(self) -> list[int]:
        graph = self._of_counters(self._body, (self._outputs[slot] for slot in self._counters))
        return [slot for slot in self._counters if str(self._outputs[slot]) in graph.outputs]

    def _count(self, condition: Subgraph) -> Iterator[list[Array]]:
        """The counters at each step."""
        terms = _conjuncts(condition)
        tests = self._of_counters(condition, terms)
        advance = self._of_counters(self._body, (self._outputs[slot] for slot in self._counters))
        only_if(len(tests.outputs) == len(terms) and _is_plain(tests) and _is_plain(advance))
        values = [self._operands[slot].array for slot in self._counters]
        while all(holds.all() for holds in _evaluate(tests, values).values()):
            yield values
            found = _evaluate(advance, values)
            values = [found[str(self._outputs[slot])] for slot in self._counters]

    def _over_time(self, key: int) -> Array | None:
        """A tensor of the body at each step, if the counters decide it."""
        graph = self._of_counters(self._body, [key])
        if not graph.outputs or not _is_plain(graph):
            return None
        return np.stack([_evaluate(graph, values)[str(key)] for values in self._history])

    def _sequences_read(self) -> dict[int, Value]:
        """For each gather of rows from an operand that never changes: the rows of all steps."""
        slots = zip(self._inputs, self._outputs, self._operands, strict=True)
        fixed = {before: x for before, after, x in slots if before == after}
        sequences = {}
        for node in self._body.nodes:
            is_gather = node.kind == "GATHER" and len(node.inputs) == 2 and _is_on_first_axis(node)
            if is_gather and (x := fixed.get(node.inputs[0])):
                rows = self._over_time(node.inputs[1])
                if rows is not None:
                    is_whole = np.array_equal(rows, np.arange(x.shape[0]))
                    sequences[node.outputs[0]] = x if is_whole else self._call.pick(x, 0, rows)
        return sequences

    def _row_written(self, slot: int) -> int | None:
        """The tensor that each step lays over its own row of a slot, if that is all it does."""
        makers = {key: node for node in self._body.nodes for key in node.outputs}
        node, before, x = makers.get(self._outputs[slot]), self._inputs[slot], self._operands[slot]
        if node is None or len(node.inputs) != 3 or x.shape[:1] != (self.steps,):
            return None

        def runs(key: int, first: int, others: int) -> bool:
            """Whether it has an entry for each axis, the first of which counts the steps."""
            rows = [(first + step, *[others] * (x.rank - 1)) for step in range(self.steps)]
            found = self._over_time(key)
            return found is not None and np.array_equal(found, rows)

        if node.kind == "DYNAMIC_UPDATE_SLICE":
            whole, row, corner = node.inputs
            return row if whole == before and runs(corner, 0, 0) else None
        match node.kind, makers.get(node.inputs[0]), makers.get(node.inputs[2]):
            case (
                "CONCATENATION",
                SourceNode(kind="SLICE", inputs=(head, _, size)),
                SourceNode(kind="SLICE", inputs=(tail, start, _)),
            ) if head == tail == before and runs(size, 0, -1) and runs(start, 1, 0):
                return node.inputs[1]
        return None

    def as_scan(self) -> Sequence[Value] | None:
        """None if the body has an operator that requant cannot read without knowing the step."""
        slots, inputs, outputs = range(len(self._operands)), self._inputs, self._outputs
        sequences = self._sequences_read()
        written = {slot: key for slot in slots if (key := self._row_written(slot)) is not None}
        constant = [s for s in slots if inputs[s] == outputs[s] and self._operands[s].is_constant]
        carried = [slot for slot in slots if slot not in written and slot not in constant]
        given: dict[int, Value | TensorType] = {inputs[s]: self._operands[s].type for s in carried}
        given |= {key: replace(x.type, shape=x.shape[1:]) for key, x in sequences.items()}
        given |= {inputs[slot]: self._operands[slot] for slot in constant}
        wanted = [*(outputs[slot] for slot in carried), *written.values()]
        graph = read_between(self._body, given, wanted)
        if len(graph.outputs) < len(set(wanted)) or not _is_plain(graph):
            return None
        results = {f"result_{i}": graph.outputs[str(key)] for i, key in enumerate(wanted)}
        loop = ops.Scan(replace(graph, outputs=results), self.steps, len(carried))
        changed = [self._operands[slot] for slot in (*carried, *written)]
        keeps_types = loop.operand_types[: len(carried)] == loop.result_types[: len(carried)]
        keeps_sizes = [y.size for y in loop.result_types] == [x.type.size for x in changed]
        if not (keeps_types and keeps_sizes):
            return None
        found = loop.apply(self._call.b, *changed[: len(carried)], *sequences.values())
        last = dict(zip((*carried, *written), found, strict=True))
        return [
            x if inputs[slot] == outputs[slot] else self._call.reshape(last[slot], x.shape)
            for slot, x in enumerate(self._operands)
        ]

    def unrolled(self) -> Sequence[Value]:
        only_if(self.steps * len(self._body.nodes) <= _MOST_UNROLLED_NODES)
        graphs, values = [], self._operands
        for _ in range(self.steps):  # Nothing is built until every step has proved readable.
            graphs.append(_inlinable(self._body, values))
            values = [graphs[-1].outputs[str(key)] for key in self._outputs]
        values = self._operands
        for graph in graphs:
            values = _inlined(self._call, self._body, graph, values)
        return values


def _may_count(x: Value) -> bool:
    return x.is_constant and x.dtype.is_integer and not x.is_quantized and x.type.size == 1


def _is_on_first_axis(node: SourceNode[int, Table]) -> bool:
    return not any(getattr(node.raw.builtinOptions, name, 0) for name in ("axis", "batchDims"))


def _is_plain(graph: Graph) -> bool:
    return not any(is_a(node, ops.Opaque) for node in graph.nodes)


def _evaluate(graph: Graph, values: Sequence[Array]) -> dict[str, Array]:
    return ops.evaluate(graph, dict(zip(graph.inputs, values, strict=True)))


def _conjuncts(condition: Subgraph) -> set[int]:
    """The tensors that must all hold."""
    terms = set(condition.outputs.values())
    for node in reversed(condition.nodes):
        if node.kind == "LOGICAL_AND" and terms.issuperset(node.outputs):
            terms = terms.difference(node.outputs).union(node.inputs)
    return terms
