"""Layers with a state. They take it as operands, and give its last values as further results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from requant.ir import Array, Builder, Graph, Node, Op, Shape, State, Value, expect
from requant.ops.binary import Add, Mul, Sub
from requant.ops.evaluation import evaluate, real_values
from requant.ops.linear import FullyConnected
from requant.ops.loops import Scan, finish_body
from requant.ops.movement import Broadcast, Reshape, Slice, Span, Split, Transpose
from requant.ops.opaque import Opaque
from requant.ops.pointwise import UNCLAMPED, Clamp, Logistic, Pointwise, Tanh


@dataclass(frozen=True)
class Stateful(Op):
    """The operands after the first are the states, and so are the results after the first."""

    in_place: bool = field(default=False, kw_only=True)
    """Whether it is TFLite's fused layer, which updates its states where they lie."""

    states: ClassVar[int] = 1


def held_states(node: Node) -> dict[Value, Value]:
    """For each operand that a node updates in place, the result that it becomes."""
    match node.op:
        case Stateful(in_place=True, states=count):
            before = node.inputs[1 : 1 + count]
        case Opaque(updates=places) if places:
            before = tuple(node.inputs[place] for place in places)
        case _:
            return {}
    return dict(zip(before, node.outputs[-len(before) :], strict=True))


def held_variables(graph: Graph) -> list[State]:
    """The variables that one node alone reads and updates, from zero: TFLite's variable tensors."""

    def is_held(x: Value, y: Value) -> bool:
        return [held_states(node).get(x) for node in graph.users[x]] == [y] and x.type == y.type

    variables = (each for each in graph.states if each.is_variable and each.initial is None)
    return [s for s in variables if is_held(graph.inputs[s.input], graph.outputs[s.output])]


@dataclass(frozen=True)
class Recurrent(Stateful):
    """From [batch, time, inputs] to the hidden state at each time, [batch, time, units].

    A state is [batch, units]; at first, one row may serve for all. After the states come constants:
    the weights on the input, [gates * units, inputs]; those on the hidden state; and the biases.
    """

    reverse: bool = field(default=False, kw_only=True)
    """Whether it starts at the last time. Results stay at the times of their inputs."""

    gates: ClassVar[int]
    biases: ClassVar[int] = 1

    def step(self, b: Builder, *operands: Value) -> Sequence[Value]:
        """The next states, from the operands with one time's input first."""
        raise NotImplementedError

    def shapes(self, *operands: Shape) -> tuple[Shape, ...]:
        x, states = operands[0], operands[1 : 1 + self.states]
        expect(len(x) == 3 and min(x) >= 1, "the input must be a batch of sequences")
        batch, steps, inputs = x
        units = states[0][-1] if states and states[0] else 0
        allowed = {(batch, units)} if self.in_place else {(batch, units), (1, units)}
        expect(units and set(states) <= allowed, "the states do not fit the input")
        rows = self.gates * units
        parameters = (rows, inputs), (rows, units), *[(rows,)] * self.biases
        expect(operands[1 + self.states :] == parameters, "the weights do not fit")
        return (batch, steps, units), *[(batch, units)] * self.states

    def evaluate(self, *operands: Array) -> list[Array]:
        b = Builder()
        return list(evaluate(b.finish(self.as_scan(b, *map(b.constant, operands))), {}).values())

    def as_scan(
        self,
        b: Builder,
        x: Value,
        *others: Value,
        vary: Callable[[Graph], Graph] = lambda step: step,
    ) -> Sequence[Value]:
        """The results, from a loop over `step`, or over what `vary` makes of it."""
        batch, steps, inputs = x.shape
        states = [
            each if each.shape[0] == batch else b.add(Broadcast((batch, 1)), each)
            for each in others[: self.states]
        ]
        inner = Builder()
        inner.layer = b.layer
        before = [inner.input(f"{b.layer}/state", each.type) for each in states]
        now = inner.input(f"{b.layer}/input", replace(x.type, shape=(batch, inputs)))
        parameters = (inner.constant(real_values(v), name=v.name) for v in others[self.states :])
        after = self.step(inner, now, *before, *parameters)
        loop = Scan(vary(finish_body(inner, [*after, after[0]])), steps, self.states)
        *last, sequence = loop.apply(b, *states, self._in_order(b, _swapped(b, x)))
        return [_swapped(b, self._in_order(b, sequence)), *last]

    def _in_order(self, b: Builder, x: Value) -> Value:
        return b.add(Slice((Span(step=-1), Span(), Span())), x) if self.reverse else x


def _swapped(b: Builder, x: Value) -> Value:
    """Between the batch first and the time first."""
    first, second, last = x.shape
    return b.add(
        Reshape((second, first, last)) if 1 in (first, second) else Transpose((1, 0, 2)), x
    )


def _summed(b: Builder, x: Value, hidden: Value, *parameters: Value) -> Value:
    weights, recurrent, bias = parameters
    given, recalled = (
        b.add(FullyConnected(), x, weights, bias),
        b.add(FullyConnected(), hidden, recurrent),
    )
    return b.add(Add(), given, recalled)


@dataclass(frozen=True)
class Rnn(Recurrent):
    """Elman's plain layer."""

    activation: Pointwise = field(default_factory=Tanh)

    gates = 1

    def step(self, b: Builder, *operands: Value) -> Sequence[Value]:
        return [b.add(self.activation, _summed(b, *operands))]


@dataclass(frozen=True)
class Lstm(Recurrent):
    """Its states are the hidden one and the cell; its gates input, forget, cell and output."""

    cell_clip: Clamp = UNCLAMPED

    gates = 4
    states = 2

    def step(self, b: Builder, *operands: Value) -> Sequence[Value]:
        x, hidden, cell, *parameters = operands
        sums = b.add_many(Split(1, (cell.shape[1],) * 4), _summed(b, x, hidden, *parameters))
        admit, keep, new, show = map(b.add, (Logistic(), Logistic(), Tanh(), Logistic()), sums)
        cell = b.add(Add(self.cell_clip), b.add(Mul(), keep, cell), b.add(Mul(), admit, new))
        return b.add(Mul(), show, b.add(Tanh(), cell)), cell


@dataclass(frozen=True)
class Gru(Recurrent):
    """Its gates are update, reset and new. The input and the hidden state have a bias each."""

    reset_after: bool = True
    """Whether the reset gate applies after the weights, as in PyTorch and Keras, or before them."""

    gates = 3
    biases = 2

    def step(self, b: Builder, *operands: Value) -> Sequence[Value]:
        x, hidden, weights, recurrent, bias, recurrent_bias = operands
        units = hidden.shape[1]
        gates, last = slice(2 * units), slice(2 * units, None)

        def dense(x: Value, rows: slice, *parameters: Value) -> Value:
            return b.add(
                FullyConnected(), x, *(b.constant(each.array[rows]) for each in parameters)
            )

        given, recalled = (
            dense(x, gates, weights, bias),
            dense(hidden, gates, recurrent, recurrent_bias),
        )
        keep, reset = b.add_many(
            Split(1, (units, units)), b.add(Logistic(), b.add(Add(), given, recalled))
        )
        if self.reset_after:
            recalled = b.add(Mul(), reset, dense(hidden, last, recurrent, recurrent_bias))
        else:
            recalled = dense(b.add(Mul(), reset, hidden), last, recurrent, recurrent_bias)
        new = b.add(Tanh(), b.add(Add(), dense(x, last, weights, bias), recalled))
        return [b.add(Add(), new, b.add(Mul(), keep, b.add(Sub(), hidden, new)))]


@dataclass(frozen=True)
class Svdf(Stateful):
    """One step of filters over features and then over time. A unit sums `rank` of them.

    Operands are [batch, inputs]; the memory, [batch, filters * taps] with the latest tap last; the
    weights on features, [filters, inputs]; those on time, [filters, taps]; and the bias.
    """

    rank: int
    activation: Clamp = UNCLAMPED

    def shapes(self, *operands: Shape) -> tuple[Shape, ...]:
        x, memory, features, times, bias = operands
        expect(len(x) == len(times) == 2 and min(*x, *times, self.rank) >= 1, "it needs matrices")
        (batch, inputs), (filters, taps) = x, times
        units, rest = divmod(filters, self.rank)
        wanted = (batch, filters * taps), (filters, inputs), (units,)
        expect(not rest and (memory, features, bias) == wanted, "the weights do not fit")
        return (batch, units), memory

    def evaluate(self, x: Array, memory: Array, *parameters: Array) -> list[Array]:
        features, times, bias = parameters
        older = memory.reshape(len(x), *times.shape)[..., 1:]
        taps = np.concatenate([older, (x @ features.T)[..., None]], -1)
        total = (taps * times).reshape(len(x), len(bias), -1).sum(-1) + bias
        return [self.activation.evaluate(total), taps.reshape(memory.shape)]
