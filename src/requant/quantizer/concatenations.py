"""Concatenations of unlike things, such as a detector's boxes and scores, which need one scale."""

from collections.abc import Iterator
from dataclasses import replace

from requant import ops
from requant.ir import DType, Node, Value
from requant.quantizer.problem import Problem
from requant.quantizer.rules import layer_name
from requant.solver import Anchor, Solution
from requant.support.diagnostics import note, warn

_UNLIKE = 8
"""Parts are unlike if one's range is this many times another's."""

_FEW_STEPS = 32
_JOINING = (ops.Concat, ops.Pad, ops.Select)


def split_outputs(problem: Problem) -> tuple[Problem, dict[str, list[str]]]:
    """Give each part of an output of unlike parts a port. It also says what each port became."""
    graph = problem.graph
    outputs: dict[str, Value] = {}
    successors = {}
    for port, value in graph.outputs.items():
        parts = {port: value}
        if port in graph.free_outputs and _is_unlike(problem, value):
            stem = port
            while any(other.startswith(f"{stem}_") for other in [*graph.outputs, *outputs]):
                stem += "_"
            parts = {f"{stem}_{index}": part for index, part in enumerate(_parts(value))}
            listed = ", ".join(f"{name} {list(part.shape)}" for name, part in parts.items())
            note(f"The output {port} is split into its parts: {listed}.")
        outputs |= parts
        successors[port] = list(parts)
    return replace(problem, graph=graph.with_outputs(outputs)), successors


def has_unlike_outputs(problem: Problem) -> bool:
    """Whether `split_outputs` would split any."""
    return any(_is_unlike(problem, value) for value in problem.graph.free_outputs.values())


def _is_unlike(problem: Problem, output: Value) -> bool:
    return any(_narrow_parts(problem, concat) for concat in _concatenations(output))


def warn_of_lost_parts(problem: Problem, solution: Solution) -> None:
    free = problem.graph.free_outputs.values()
    heads = {node for value in free for node in _concatenations(value)}
    for node in problem.graph.nodes:
        cluster = solution.by_anchor.get(Anchor(layer_name(node)))
        if not isinstance(node.op, _JOINING) or cluster is None or cluster.quantization is None:
            continue
        cures = ["--split-outputs to give each part its own scale"] if node in heads else []
        if cluster.candidate.dtype.bits < 16 and DType.INT16 in problem.description.storage:
            cures.append("--activations int16")
        for part in _narrow_parts(problem, node):
            seen = problem.observed(part)
            if (steps := seen.width / cluster.quantization.scale) < _FEW_STEPS:
                warn(
                    f"{node.layer}: its part {node.inputs.index(part)}, {part.name} ({seen}), "
                    f"loses its resolution. It spans only {steps:.2g} steps of the scale that it "
                    f"must share with the other parts ({problem.observed(node.output)}). "
                    f"Use {', or '.join(cures) or 'a recipe to give the layer a narrower range'}."
                )


def _narrow_parts(problem: Problem, node: Node) -> list[Value]:
    whole = problem.observed(node.output)
    computed = (part for part in node.inputs if not part.is_constant and whole.is_finite)
    return [part for part in computed if 0 < _UNLIKE * problem.observed(part).width < whole.width]


def _concatenation(value: Value) -> Node | None:
    """The concatenation that a tensor is, but for its shape."""
    node = value.producer
    while node and isinstance(node.op, ops.Reshape | ops.Transpose):
        node = node.input.producer
    return node if node and isinstance(node.op, ops.Concat) and value.dtype.is_float else None


def _unfold(value: Value) -> Iterator[tuple[Value, Node | None]]:
    """A tensor and all that it is joined from, in order, each with its own concatenation."""
    pending, seen = [value], set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            yield value, (concat := _concatenation(value))
            pending += reversed(concat.inputs) if concat else ()


def _concatenations(value: Value) -> list[Node]:
    return [concat for _, concat in _unfold(value) if concat]


def _parts(value: Value) -> list[Value]:
    return [part for part, concat in _unfold(value) if concat is None]
