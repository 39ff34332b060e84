"""Sums of squares: the power of a spectrum, the energy of a channel, a squared distance.

A square spans twice as many decibels as its operand. In 8 bits it is zero wherever the operand is
under a twentieth of its peak, and all the quiet passages of a signal are. The square of an 8-bit
value fits in 16, and such layers do little of a model's work.
"""

from collections.abc import Iterator

from requant import ops
from requant.ir import DType, Graph, Node, Value
from requant.quantizer.assignment import can_compute
from requant.quantizer.problem import Problem
from requant.quantizer.recipe import Entries, Entry
from requant.quantizer.recipe.matching import follow_entries, layers_matching
from requant.quantizer.rules import LayerTypes, layer_name, port_anchor
from requant.quantizer.statement import solve_problem
from requant.quantizer.variances import is_square
from requant.solver import Anchor
from requant.support.diagnostics import note
from requant.support.wording import some

_FEWEST_STEPS = 4
"""An energy is faint if it falls to fewer steps of int8."""
_GATHERING = (ops.Add, ops.Sum, ops.Mean, ops.AveragePool, ops.Reshape, ops.Transpose, ops.Clamp)
"""What these make of energies is an energy too."""


def widen_energies(problem: Problem, demanded: Entries) -> Entries:
    """int16 for each sum of squares that is faint at times, from the squares to its readers."""
    graph, options = problem.graph, problem.options
    if options.names("activations") or options.activations is not DType.INT8:
        return ()
    wide = _making_faint_energies(problem)
    wide |= {reader for node in wide for reader in graph.users[node.output]}
    named = layers_matching(graph, [entry for entry in demanded if entry.activations])
    free = (node for node in graph.nodes if node in wide and layer_name(node) not in named)
    nodes = [node for node in free if can_compute(problem, node, LayerTypes(DType.INT16))]
    if not nodes:
        return ()
    layers = some(dict.fromkeys(node.layer for node in nodes))
    note(f"Sums of squares compute in int16, as int8 would lose the small ones: {layers}.")
    entries = (
        Entry(tuple(map(layer_name, nodes)), activations=DType.INT16),
        Entry(tuple(_narrow_ports(follow_entries(problem, demanded))), port_type=DType.INT8),
    )
    return tuple(entry for entry in entries if entry.match)


def _making_faint_energies(problem: Problem) -> set[Node]:
    """Those of a normalization, which an Rsqrt reads, are left to its own cures."""
    graph, energies = problem.graph, _energies(problem.graph)
    found, normalizing = set[Node](), {n for n in graph.nodes if isinstance(n.op, ops.Rsqrt)}
    for value, node in reversed(energies.items()):
        if not normalizing.isdisjoint(graph.users[value]):
            normalizing.add(node)
        elif not found.isdisjoint(graph.users[value]) or (
            not is_square(node) and _is_faint(problem, value)
        ):
            found.add(node)
    return found


def _energies(graph: Graph) -> dict[Value, Node]:
    """Squares and their sums, in order."""
    energies: dict[Value, Node] = {}
    for node in graph.nodes:
        carries_on = isinstance(node.op, _GATHERING) and all(
            x in energies or x.is_constant for x in node.inputs
        )
        if carries_on or is_square(node):
            energies[node.output] = node
    return energies


def _is_faint(problem: Problem, value: Value) -> bool:
    seen, int8 = problem.observed(value), problem.candidates[DType.INT8]
    return seen.is_finite and 0 <= seen.low < _FEWEST_STEPS * int8.scale_for(seen)


def _narrow_ports(problem: Problem) -> Iterator[str]:
    """Those that have 8 bits unasked. They are not to follow the squares."""
    graph, options, solution = problem.graph, problem.options, solve_problem(problem)
    anchors = []
    if options.input_type is None:
        anchors += [Anchor(graph.inputs[port].name) for port in graph.signals]
    if options.output_type is None:
        anchors += [port_anchor(port, y.name) for port, y in graph.free_outputs.items()]
    for anchor in anchors:
        if (cluster := solution.by_anchor.get(anchor)) and cluster.candidate.dtype.bits == 8:
            yield anchor.tensor
