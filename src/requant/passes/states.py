"""Pairing a graph's outputs with the inputs that they feed at the next step."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from difflib import SequenceMatcher

from requant.ir import Graph, Model, State, TensorType, Value
from requant.support.errors import UsageError, suggest


def with_states(model: Model, pairs: Mapping[str, str]) -> Model:
    """`pairs` gives an output for some inputs. Each holds for the entry points with that input."""
    known = [name for graph in model.graphs for name in _ports_by_name(graph.inputs)]
    for name in pairs:
        if name not in known:
            hint = suggest(name, known)
            if any(name in graph.outputs for graph in model.graphs):
                hint = f"It is an output: write --state {pairs[name]}={name}."
            raise UsageError(f"--state: {model.source} has no input {name!r}. {hint}")
    return model.map(lambda graph: pair_states(graph, pairs)) if pairs else model


def pair_states(graph: Graph, pairs: Mapping[str, str]) -> Graph:
    """With those of the pairs whose input it has."""
    inputs, outputs = _ports_by_name(graph.public_inputs), _ports_by_name(graph.public_outputs)
    states = {state.input: state for state in graph.states}
    for given, taken in pairs.items():
        if given not in inputs:
            continue
        if taken not in outputs:
            hint = suggest(taken, outputs)
            raise UsageError(f"--state {given}={taken}: there is no output {taken!r}. {hint}")
        port, source = inputs[given], outputs[taken]
        x, y = graph.inputs[port].type, graph.outputs[source].type
        if x != y:
            likely = flags({port: feeders(graph, port)})
            raise UsageError(
                f"--state {given}={taken}: {port} is {x}, but {source} is {y}, so it cannot be fed "
                f"back as it is. {_cure(x, y, likely)}"
            )
        states[port] = replace(states.get(port, State(port, source)), output=source)
    paired = replace(graph, states=tuple(states.values()))
    if states and not paired.signals:
        raise UsageError("--state: it leaves no input for the samples. Leave one pair out.")
    return paired


def _cure(x: TensorType, y: TensorType, likely: str) -> str:
    if likely:
        return f"Perhaps you mean {likely}."
    if x.shape == y.shape and x.quantization and y.quantization:
        return "Quantize the float model with --state, which gives them one scale."
    return "No output is like that input: check --input-shape, or export the model with one."


def _ports_by_name(ports: Mapping[str, Value]) -> dict[str, str]:
    """A port also goes by its tensor's name."""
    return {x.name: port for port, x in ports.items()} | {port: port for port in ports}


def feedback_tensors(graph: Graph) -> set[str]:
    """The names of the states, and of all that lies between their inputs and their outputs."""
    reached = {graph.inputs[state.input] for state in graph.states}
    for node in graph.with_outputs({}).nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return {value.name for value in reached}


def feeders(graph: Graph, port: str) -> list[str]:
    """The outputs that could feed an input: those of its type, in any layout, that are free."""
    x = graph.inputs[port].type
    free = {name: y.type for name, y in graph.free_outputs.items()}

    def in_any_layout(type: TensorType) -> TensorType:
        return replace(type, shape=tuple(sorted(type.shape))) if len(type.shape) == 4 else type

    alike = [name for name, y in free.items() if in_any_layout(y) == in_any_layout(x)]
    return [name for name in alike if free[name] == x] or alike


def infer_pairs(graph: Graph, unfed: Collection[str]) -> dict[str, str] | None:
    """The output for each of these inputs, if there is just one way, which leaves a result."""
    choices = {port: feeders(graph, port) for port in unfed}
    pairs = {port: outputs[0] for port, outputs in choices.items() if len(outputs) == 1}
    is_settled = len(set(pairs.values())) == len(unfed)
    return pairs if is_settled and graph.results.keys() - pairs.values() else None


def flags(choices: Mapping[str, Iterable[str]]) -> str:
    """The likeliest flags, given the outputs that could feed each input; empty if one has none."""
    pairs: dict[str, str] = {}
    for port, outputs in choices.items():
        free = [name for name in outputs if name not in pairs.values()]
        if not free:
            return ""
        pairs[port] = max(free, key=lambda name: SequenceMatcher(None, port, name).ratio())
    return " ".join(f"--state {port}={output}" for port, output in pairs.items())
