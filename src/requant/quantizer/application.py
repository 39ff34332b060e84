"""Applying a solution: the float graph becomes an integer one. Nothing is decided here."""

from collections.abc import Mapping

import numpy as np

from requant import ops
from requant.ir import (
    Array,
    Builder,
    DType,
    Graph,
    Node,
    TensorType,
    Value,
    is_a,
    keep_output_names,
)
from requant.ops.pointwise import activation_of
from requant.quantizer.domains import domain_in_steps
from requant.quantizer.problem import Problem
from requant.quantizer.rules import layer_name, operand_anchor, port_anchor
from requant.quantizer.trained import span, trained_grid
from requant.quantizer.weights import bias_room
from requant.solver import FLOAT, Anchor, Solution


def apply_solution(
    problem: Problem, solution: Solution, codes: Mapping[Anchor, Array] | None = None
) -> Graph:
    """The integer graph. Constants round to nearest, except those whose `codes` are given.

    Tensors keep their names. Every layer with integer weights gets a bias.
    """
    return _Application(problem, solution, codes or {}).graph()


class _Application:
    def __init__(self, problem: Problem, solution: Solution, codes: Mapping[Anchor, Array]) -> None:
        self._problem, self._solution, self._codes = problem, solution, codes
        self._b = Builder(reserved=problem.graph.by_name)
        self._mapped: dict[Value, Value] = {}
        self._copies: dict[tuple[Value, TensorType], Value] = {}

    def graph(self) -> Graph:
        source, b = self._problem.graph, self._b
        for port, value in source.inputs.items():
            self._mapped[value] = b.input(value.name, self._type(value), port)
        for node in source.nodes:
            b.layer = node.layer
            results = (self._snap(node),) if trained_grid(node) else self._layer(node)
            self._mapped.update(zip(node.outputs, results, strict=True))
        outputs = {port: self._output(port, value) for port, value in source.outputs.items()}
        graph = b.finish_as(source, outputs)
        return keep_output_names(graph, source)

    def _layer(self, node: Node) -> tuple[Value, ...]:
        operands = [self._operand(node, index) for index in range(len(node.inputs))]
        if is_a(node, ops.Weighted) and node.input.dtype.is_float and operands[0].is_quantized:
            operands[2:] = [self._bias(node, *operands[:2])]
        like = [self._type(value) for value in node.outputs]
        names = [value.name for value in node.outputs]
        op = node.op
        if any(each.is_quantized for each in operands):
            op = self._problem.loops.get(layer_name(node), op)
        return self._b.add_many(op, *operands, like=like, names=names)

    def _bias(self, node: Node[ops.Weighted], x: Value, weights: Value) -> Value:
        anchor, zeros = operand_anchor(node, 2), np.zeros(node.output.shape[-1], np.float32)
        absent = Value(anchor.tensor, TensorType(DType.FLOAT32, zeros.shape), data=zeros)
        bias = self._constant(node.inputs[2] if len(node.inputs) > 2 else absent, anchor)
        if node.inputs[1].name in self._problem.trained:
            # A trained bias may come a little too near to the end of the accumulator.
            room = bias_room(self._problem, node.op, x.dtype, weights.array)
            if (np.abs(bias.array, dtype=np.int64) > room).any():
                codes = np.clip(bias.array, -room, room)
                return self._b.constant(codes, bias.dtype, bias.quantization)
        return bias

    def _snap(self, node: Node) -> Value:
        """A trained grid is the type of its tensor, and a clamp where the type holds more."""
        value = self._convert(self._operand(node, 0), self._type(node.output))
        if not isinstance(node.op, ops.FakeQuant):
            return value
        ends = value.quantization.quantize(np.array(span(node.op)), value.dtype).astype(int)
        if (value.scale,) != node.op.grid.scales:  # on another grid, the ends are a code uncertain
            limits = np.array([value.dtype.lowest, value.dtype.highest])
            ends = np.where(abs(ends - limits) <= 1, limits, ends)
        return self._confine(value, *ends)

    def _operand(self, node: Node, index: int) -> Value:
        value, anchor = node.inputs[index], operand_anchor(node, index)
        if value.is_constant:
            return self._constant(value, anchor)
        source, type = self._mapped[value], self._type(value, anchor)
        domain = domain_in_steps(self._problem, node, index)
        # A float kernel is no safer, if what it reads has been rounded to zero on its way.
        coded = self._convert(source, type) if type.quantization else source
        if domain != ops.UNCLAMPED and coded.is_quantized:
            ends = np.array([domain.low, domain.high]) + coded.zero_point
            coded = self._confine(coded, *np.clip(ends, coded.dtype.lowest, coded.dtype.highest))
        return self._convert(coded, type)

    def _confine(self, value: Value, lowest: int, highest: int) -> Value:
        """Clamp to a run of codes, at each end where the type and the producer do not already."""
        clamp = activation_of(value.producer) if value.producer else ops.UNCLAMPED
        reach = value.quantization.quantize(np.array([clamp.low, clamp.high]), value.dtype)
        ends = (
            (ops.Maximum(), lowest, reach[0] < lowest),
            (ops.Minimum(), highest, reach[1] > highest),
        )
        for op, code, is_needed in ends:
            if is_needed:
                limit = self._b.constant(code, value.dtype, value.quantization)
                value = self._b.add(op, value, limit)
        return value

    def _constant(self, value: Value, anchor: Anchor) -> Value:
        type = self._type(value, anchor)
        if anchor in self._codes:
            codes = self._codes[anchor]
            return self._b.constant(codes, type.dtype, type.quantization, name=value.name)
        if (value, type) not in self._copies:
            data = value.array
            if value.dtype.is_float and type.quantization:
                lowest = self._solution[anchor].candidate.lowest
                data = np.maximum(type.quantization.quantize(data, type.dtype), lowest)
            copy = self._b.constant(data, type.dtype, type.quantization, name=value.name)
            self._copies[value, type] = copy
        return self._copies[value, type]

    def _convert(self, value: Value, type: TensorType) -> Value:
        if value.type == type:
            return value
        if (value, type) not in self._copies:
            op = ops.Quantize() if type.quantization else ops.Dequantize()
            self._copies[value, type] = self._b.add(op, value, like=type)
        return self._copies[value, type]

    def _output(self, port: str, value: Value) -> Value:
        anchor = port_anchor(port, value.name)
        if value.is_constant:
            return self._constant(value, anchor)
        self._b.layer = value.producer.layer if value.producer else value.name
        return self._convert(self._mapped[value], self._type(value, anchor))

    def _type(self, value: Value, anchor: Anchor | None = None) -> TensorType:
        cluster = self._solution.by_anchor.get(anchor or Anchor(value.name))
        if cluster is None or cluster.candidate == FLOAT:
            return value.type
        return TensorType(cluster.candidate.dtype, value.shape, cluster.quantization)
