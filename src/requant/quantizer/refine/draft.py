"""What the methods of refinement work on, and what each is given."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeGuard

import numpy as np

from requant import ops
from requant.data import Samples
from requant.ir import Array, Graph, Node, verify
from requant.lowering import ARITHMETICS
from requant.options import QuantizeOptions
from requant.passes import set_io_types
from requant.quantizer.application import apply_solution
from requant.quantizer.layers import layer_name, operand_anchor
from requant.quantizer.problem import Problem
from requant.quantizer.statement import solve_problem
from requant.runtime.runner import Runner
from requant.solver import Anchor, Cluster, Constraint, Salience, Solution


@dataclass(frozen=True, eq=False)
class Trial:
    """One way to quantize a graph."""

    problem: Problem
    codes: Mapping[Anchor, Array] = field(default_factory=dict)
    """Fitted weights and biases, in place of the nearest codes."""

    @cached_property
    def solution(self) -> Solution:
        return solve_problem(self.problem)

    @cached_property
    def integer(self) -> Graph:
        return apply_solution(self.problem, self.solution, self.codes)

    @cached_property
    def finished(self) -> Graph:
        """The integer graph, with the types that were asked for at its ports."""
        options = self.problem.options
        return verify(set_io_types(self.integer, options.input_type, options.output_type))

    @property
    def has_choices(self) -> bool:
        """Whether any grid is left to choose. In a model that was trained on grids, none may be."""
        return any(cluster.deciders and is_open(cluster) for cluster in self.solution.clusters)

    @property
    def untrained_layers(self) -> list[Node[ops.Weighted]]:
        """The layers with integer weights that were not trained on a grid."""
        layers = filter(has_weights, self.problem.graph.nodes)
        untrained = (node for node in layers if node.inputs[1].name not in self.problem.trained)
        return [node for node in untrained if is_open(self.weights(node))]

    def with_facts(self, facts: Sequence[Constraint]) -> "Trial":
        return replace(self, problem=replace(self.problem, facts=(*self.problem.facts, *facts)))

    def weights(self, node: Node) -> Cluster:
        return self.solution[operand_anchor(node, 1)]

    def runtime(self, graph: Graph) -> Runner:
        """What computes `graph` as the target would."""
        arithmetic = ARITHMETICS[self.problem.description.like]
        return Runner(graph, arithmetic, threads=self.problem.options.threads)


@dataclass(frozen=True)
class Refined:
    trial: Trial
    notes: tuple[str, ...] = ()
    """What was kept and what it gained, for the user."""


@dataclass(frozen=True)
class RefinementContext:
    """What a method may learn from, and what it must leave alone."""

    samples: Samples
    options: QuantizeOptions
    shared: frozenset[str]
    """The layers whose weights are stored once for several readers."""

    def free_layers(self, trial: Trial) -> list[Node[ops.Weighted]]:
        """The integer layers whose weights may change."""
        return [node for node in trial.untrained_layers if layer_name(node) not in self.shared]


@dataclass(frozen=True)
class Refinement:
    name: str
    apply: Callable[[Trial, RefinementContext], Trial | None]
    """A trial that may be better, or None where the method has nothing to change."""


NOTHING = Refinement("nothing", lambda trial, context: None)


def has_weights(node: Node) -> TypeGuard[Node[ops.Weighted]]:
    """Whether it is a layer that applies constant float weights to a computed tensor."""
    if not isinstance(node.op, ops.Weighted) or not node.output.type.size:
        return False
    x, *parameters = node.inputs
    return not x.is_constant and all(p.is_constant and p.dtype.is_float for p in parameters)


def shared_layers(graphs: Sequence[Graph]) -> list[frozenset[str]]:
    """For each graph, the layers whose weights another layer of the model has too."""

    def fingerprint(node: Node) -> bytes:
        return hashlib.sha1(np.ascontiguousarray(node.inputs[1].array).data).digest()

    prints = [{n: fingerprint(n) for n in graph.nodes if has_weights(n)} for graph in graphs]
    counts = Counter(each for own in prints for each in own.values())
    return [
        frozenset(layer_name(n) for n, each in own.items() if counts[each] > 1) for own in prints
    ]


def is_open(cluster: Cluster) -> bool:
    """Whether it holds codes, on a grid that neither training, the user nor a kernel decided."""
    return cluster.quantization is not None and cluster.salience <= Salience.PROPOSED
