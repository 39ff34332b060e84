"""A trial quantization, which the methods of refinement work on, and how it is scored."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple, TypeGuard

import numpy as np

from requant import ops
from requant.data import Samples
from requant.ir import Array, Batch, DType, Graph, Node, Value, verify
from requant.lowering import ARITHMETICS
from requant.options import QuantizeOptions
from requant.passes import set_io_types
from requant.quantizer.application import apply_solution
from requant.quantizer.costs import count_macs
from requant.quantizer.problem import Problem
from requant.quantizer.refine.coverage import measure_support
from requant.quantizer.refine.observations import Observations
from requant.quantizer.rules import layer_name, operand_anchor
from requant.quantizer.statement import solve_problem
from requant.runtime.base import Runtime
from requant.runtime.fidelity import EXACT_DB, deviations
from requant.runtime.graph import GraphRuntime
from requant.runtime.litert import LiteRTRuntime
from requant.runtime.observers import merged
from requant.runtime.streams import for_results, real_outputs, streamed
from requant.solver import Anchor, Cluster, Constraint, Salience, Solution

_KEPT_BYTES = 2**26
_FEWEST_SAMPLES = 8
_MACS_FOR_A_KERNEL = 2**18
"""On a trial's samples, so many in 16 bits take LiteRT as long as a kernel takes to compile."""
_HEADS = (ops.Softmax, ops.LogSoftmax, ops.ArgExtreme)


@dataclass(frozen=True, eq=False)
class Trial:
    """One way to quantize a graph."""

    problem: Problem
    codes: Mapping[Anchor, Array] = field(default_factory=dict)
    """Fitted weights and biases, in place of the nearest codes."""
    is_filled: bool = False
    """Whether even channels that seldom fire were scaled up, so that the ranges need a reserve."""

    @cached_property
    def solution(self) -> Solution:
        return solve_problem(self.problem)

    @cached_property
    def integer(self) -> Graph:
        return apply_solution(self.problem, self.solution, self.codes)

    @cached_property
    def finished(self) -> Graph:
        """The integer graph as it is written: on the fast path, with the ports' own types."""
        options = self.problem.options
        graph = self.problem.description.on_fast_path(self.integer, options)
        return verify(set_io_types(graph, options.input_type, options.output_type))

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

    def with_codes(self, codes: Mapping[Anchor, Array]) -> "Trial":
        fitted = replace(self, codes=codes)
        vars(fitted)["solution"] = self.solution  # It is dear, and no code changes it.
        return fitted

    def weights(self, node: Node) -> Cluster:
        return self.solution[operand_anchor(node, 1)]

    def runtime(self, graph: Graph) -> Runtime:
        """What computes `graph` as the target would."""
        description, threads = self.problem.description, self.problem.options.threads
        graph = description.on_fast_path(graph, self.problem.options)
        # LiteRT spares us generating code, but it is slow to multiply in 16 bits.
        wide = (node for node in graph.nodes if any(x.dtype is DType.INT16 for x in node.inputs))
        is_wide = sum(map(count_macs, wide)) > _MACS_FOR_A_KERNEL * len(graph.nodes)
        if description.runs_in_litert and not is_wide:
            return LiteRTRuntime(graph, threads)
        return GraphRuntime(graph, ARITHMETICS[description.like], threads=threads)


@dataclass(frozen=True)
class Refined:
    trial: Trial
    notes: tuple[str, ...] = ()
    """What was kept and what it gained, for the user."""


@dataclass(frozen=True)
class RefinementContext:
    """What a method may learn from, and what it must leave alone."""

    seen: Observations
    options: QuantizeOptions
    shared: frozenset[str]
    """The layers whose weights are stored once for several readers."""
    daring: float = 1.0
    """How many times as far as usual the samples are trusted."""

    def support(self, problem: Problem) -> float:
        """The share of each correction that the samples support."""
        return min(self.daring * measure_support(problem.graph, self.seen.channels(problem)), 1)

    def effective_samples(self, problem: Problem) -> float:
        """How many samples that all differ would tell as much."""
        return 1 + self.support(problem) ** 2 * (len(self.seen.samples) - 1)

    def read(self, most: int) -> Batch:
        """At most so many samples and mixtures, in their proportion, and shuffled."""
        samples, mixtures = self.seen.samples, self.seen.mixtures
        mixtures = mixtures.spread(round(most * len(mixtures) / (len(mixtures) + len(samples))))
        parts = samples.spread(most - len(mixtures)).read(), mixtures.read()
        batch = {port: np.concatenate([part[port] for part in parts]) for port in parts[0]}
        return {k: x[np.random.default_rng(0).permutation(len(x))] for k, x in batch.items()}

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


class Score(NamedTuple):
    sqnrs_db: Array
    """One for each result."""

    @property
    def worst_db(self) -> float:
        return float(self.sqnrs_db.min())

    @property
    def merit(self) -> float:
        """A figure in dB that every result counts towards, and the worst one most."""
        return (self.worst_db + float(self.sqnrs_db.mean())) / 2

    @property
    def noise(self) -> float:
        """The sum of the results' shares of noise. Independent errors add up in it."""
        return float(np.sum(10 ** (-self.sqnrs_db / 10)))


class Evaluator:
    """Scores runtimes against a float graph, on a fixed set of samples."""

    def __init__(self, graph: Graph, samples: Samples, threads: int | None) -> None:
        """It keeps the float results, so it uses fewer samples where those are large."""
        size = sum(value.type.nbytes for value in graph.results.values())
        self.samples = samples.spread(max(_KEPT_BYTES // max(size, 1), _FEWEST_SAMPLES))
        self._states = graph.states
        self._expected = list(self._run(LiteRTRuntime(graph, threads)))

    def score(self, runtime: Runtime) -> Score:
        """`runtime` has the float graph's ports, in any types."""
        errors = merged(chain.from_iterable(map(deviations, self._expected, self._run(runtime))))
        # A result that is zero throughout has no ratio to speak of.
        figures = [each.energy.sqnr_db for each in errors.values() if each.energy.signal]
        return Score(np.array(figures or [EXACT_DB]))

    def _run(self, runtime: Runtime) -> Iterator[Batch]:
        return real_outputs(for_results(streamed(runtime, self._states)), self.samples)


def without_heads(graph: Graph) -> Graph:
    """The graph up to its logits. A softmax hides most of a few samples' error, and argmax all."""
    return graph.with_outputs({port: _logits(y) for port, y in graph.free_outputs.items()})


def _logits(output: Value) -> Value:
    found, node = output, output.producer
    while node is not None and isinstance(node.op, (*_HEADS, ops.Reshape, ops.Conversion)):
        if isinstance(node.op, _HEADS):
            found = node.input
        node = node.input.producer
    return found
