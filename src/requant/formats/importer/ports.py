"""From a source graph to a model: where it begins and ends, and at which shapes."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from requant.formats.erf import recover_operators
from requant.formats.importer.call import MalformedError
from requant.formats.importer.graph import (
    BATCH,
    Dimensions,
    Importer,
    Key,
    Raw,
    SourceGraph,
    unreadable,
)
from requant.ir import Graph, Model, Signature, TensorType, Value
from requant.options import ReadOptions
from requant.passes.batch import close_mixed_batch, for_any_batch
from requant.passes.layout import settle_layout
from requant.passes.states import pair_states
from requant.support.errors import ModelError, UnsupportedError, UsageError, suggest


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Within this, an error about a model names its file."""
    try:
        yield
    except UnsupportedError:
        raise
    except MalformedError as error:
        raise ModelError(f"{path}: {error}.\nCopy or export the model again.") from None
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def import_model(source: SourceGraph[Key, Raw], options: ReadOptions) -> Model:
    """A training framework's graph, with what its exporter spelled out found again, and NHWC."""
    (graph,) = import_graphs([source], options, finish=recover_operators)
    graph = settle_layout(pair_states(graph, options.state), keep_layout=options.keep_layout)
    signature = Signature("serving_default", 0, tuple(graph.inputs), tuple(graph.outputs))
    return Model((graph,), (signature,), source=source.path)


def import_graphs(
    sources: Sequence[SourceGraph[Key, Raw]],
    options: ReadOptions,
    finish: Callable[[Graph], Graph] = lambda graph: graph,
) -> tuple[Graph, ...]:
    """The entry points of one file. `finish` is a pass that may take their shapes to be fixed."""
    path, inputs = sources[0].path, list[str]()
    for source in sources:
        tensors = source.tensors
        _check_names("--inputs", options.inputs, path, "tensor", tensors)
        _check_names("--outputs", options.outputs, path, "tensor", tensors)
        ports = {**source.inputs, **{name: tensors[name] for name in options.inputs}}
        inputs += [*ports, *(source.names[key] for key in ports.values())]
    _check_names("--input-shape", options.input_shape, path, "input", dict.fromkeys(inputs))
    return tuple(_import_graph(source, options, finish) for source in sources)


def _import_graph(
    source: SourceGraph[Key, Raw], options: ReadOptions, finish: Callable[[Graph], Graph]
) -> Graph:
    inputs, outputs = _cut(source, options)
    types = {port: _OpenType(source, port, key, options) for port, key in inputs.items()}
    _check_fixed(source, {port: type.shape for port, type in types.items()})
    open_batch = [port for port, type in types.items() if any(map(is_open, type.shape))]
    states = [s for s in source.states if s.input in inputs and s.output in outputs]

    def at_batch(size: int) -> Graph:
        importer = Importer(source)
        for port, key in inputs.items():
            importer.add_input(port, key, types[port].at_batch(size))
        values = importer.compute(list(outputs.values()))
        if importer.refusals:
            raise unreadable(source.path, importer.refusals, source.hint())
        results = {port: values[key] for port, key in outputs.items()}
        graph = importer.b.finish(results, name=source.name, open_batch=open_batch, states=states)
        return finish(graph)

    if open_batch and source.trial_batches:
        return close_mixed_batch(for_any_batch(at_batch, source.trial_batches))
    return at_batch(1)


def _check_names(
    option: str, names: Iterable[str], path: str, role: str, known: Collection[str]
) -> None:
    for name in names:
        if name not in known:
            raise UsageError(f"{option}: {path} has no {role} {name!r}. {suggest(name, known)}")


def _cut(
    source: SourceGraph[Key, Raw], options: ReadOptions
) -> tuple[Mapping[str, Key], Mapping[str, Key]]:
    """The inputs and outputs. A graph that is cut keeps those of its own inputs that it reads."""
    if source.declares_ports and not options.inputs and not options.outputs:
        return source.inputs, source.outputs
    tensors = source.tensors
    inputs = {name: tensors[name] for name in options.inputs}
    variables = {state.output: source.inputs[state.input] for state in source.states}
    outputs = {name: tensors[name] for name in options.outputs}
    outputs = outputs or {port: y for port, y in source.outputs.items() if port not in variables}
    given = set(inputs.values())
    while True:  # A variable that is read must be kept up to date, which may take others.
        nodes = source.schedule(given, outputs.values())
        read = set(outputs.values()).union(*(node.inputs for node in nodes))
        kept = {port: source.outputs[port] for port, x in variables.items() if x in read - given}
        if kept.keys() <= outputs.keys():
            break
        outputs |= kept
    for name, key in inputs.items():
        if key not in read:
            raise UsageError(f"--inputs: no output depends on {name!r}. Leave it out.")
    inputs |= {port: key for port, key in source.inputs.items() if key in read and key not in given}
    if not inputs and not source.declares_ports:
        raise _port_error(source, "no input leads to its outputs. Name them with --outputs.")
    return inputs, outputs


class _OpenType:
    """An input's type, with the shape that the user gives, or else the one that the file does."""

    def __init__(
        self, source: SourceGraph[Key, Raw], port: str, key: Key, options: ReadOptions
    ) -> None:
        given = options.input_shape.get(port, options.input_shape.get(source.names[key]))
        self.dtype, declared, self.quantization = source.input_type(port, key, given)
        shape = declared if given is None else tuple(given)
        if shape is None:
            cause = f"the shape of {port} is not known. Give --input-shape {port}=..."
            raise _port_error(source, cause)
        self.shape: Dimensions = shape

    def at_batch(self, size: int) -> TensorType:
        shape = tuple(size if isinstance(length, str) else length for length in self.shape)
        return TensorType(self.dtype, shape, self.quantization)


def _check_fixed(source: SourceGraph[Key, Raw], shapes: Mapping[str, Dimensions]) -> None:
    """Only a batch may stay open. A vector has one if the file, or another input, says so."""
    batches = {BATCH, *(shape[0] for shape in shapes.values() if len(shape) > 1)}

    def must_be_fixed(shape: Dimensions) -> Dimensions:
        return shape[1:] if source.trial_batches and shape and shape[0] in batches else shape

    unfixed = {port: s for port, s in shapes.items() if any(map(is_open, must_be_fixed(s)))}
    if unfixed:
        found = ", ".join(f"{port} {show_shape(shape)}" for port, shape in unfixed.items())
        port, shape = next(iter(unfixed.items()))
        example = [1 if len(shape) > 1 and is_open(shape[0]) else shape[0], *shape[1:]]
        raise _port_error(
            source,
            f"some input lengths are open: {found}.\n"
            f"Fix them with --input-shape {port}={','.join(map(str, example))}, "
            "putting a number for each that is open.",
        )


def _port_error(source: SourceGraph[Key, Raw], message: str) -> ModelError:
    return ModelError(f"{message}\n{source.hint()}".strip())


def fixed_inputs(source: SourceGraph[Key, Raw], options: ReadOptions) -> dict[str, TensorType]:
    """Those of a graph's own inputs that can be read, at a batch of 1."""
    types = {}
    for port, key in source.inputs.items():
        with suppress(ModelError):  # It may be just what the user is cutting off.
            type = _OpenType(source, port, key, options)
            if not any(map(is_open, type.shape[1:])):
                types[port] = type.at_batch(1)
    return types


def probe(
    source: SourceGraph[Key, Raw], inputs: Mapping[str, TensorType], keys: Collection[Key]
) -> dict[Key, Value]:
    """Those of some inner tensors that reading up to them shows, for a cut that needs types."""
    importer = Importer(source, may_guess=False)
    for port, type in inputs.items():
        importer.add_input(port, source.inputs[port], type)
    return importer.compute(keys)


def is_open(length: int | str) -> bool:
    return isinstance(length, str)


def show_shape(shape: Dimensions) -> str:
    return f"[{', '.join(map(str, shape))}]"
