"""From a TFLite file to a model: entry points, ports, cuts and metadata."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from requant.formats.tflite.carried import reachable_bodies
from requant.formats.tflite.container import read_attachments, unpack
from requant.formats.tflite.metadata import read_metadata
from requant.formats.tflite.read_graph import Region, read_graph
from requant.formats.tflite.schema import (
    ABSENT,
    MalformedError,
    Table,
    builtin_code,
    entry,
    listed,
    require,
    text,
    tfl,
)
from requant.formats.tflite.tensors import open_axes, stored_bytes
from requant.ir import Graph, Model, Shape, Signature
from requant.options import ReadOptions
from requant.passes.batch import for_any_batch, with_batch
from requant.support.diagnostics import note, warn
from requant.support.errors import ModelError, Refusal, UnsupportedError, UsageError, suggest


def read_tflite(
    data: bytes, source: str = "the model", options: ReadOptions | None = None
) -> Model:
    """The model in `data`, with its weights as they are stored. Messages call it `source`."""
    options = options or ReadOptions()
    try:
        file = unpack(data)
        _check_indices(file)
        entries = list(_entry_points(file))
        is_cut = bool(options.inputs or options.outputs)
        if is_cut:
            entries = [_cut_entry(entries, options, source)]
        regions = [region for region, _ in entries]
        _refuse_unknown(regions, source)
        _check_shape_names(regions, options, source)
        return Model(
            tuple(_read_region(region, options.input_shape) for region in regions),
            tuple(replace(s, graph=i) for i, (_, s) in enumerate(entries) if s is not None),
            text(file.description),
            read_metadata(file, describes_ports=not (is_cut or options.input_shape)),
            read_attachments(data),
            source,
        )
    except MalformedError as error:
        raise ModelError(f"{source}: {error}.\nCopy or export the model again.") from None


def _check_indices(file: Table) -> None:
    """After this, the indices of tensors, buffers and operator codes can be trusted."""
    require(file.subgraphs, "it holds no graph")
    for subgraph in file.subgraphs:
        indices = listed(subgraph.inputs) + listed(subgraph.outputs)
        for operator in listed(subgraph.operators):
            entry(file.operatorCodes, operator.opcodeIndex, "operator code")
            indices += [index for index in listed(operator.inputs) if index != ABSENT]
            indices += listed(operator.outputs) + listed(operator.intermediates)
        for index in set(indices):
            entry(subgraph.tensors, index, "tensor")
        for tensor in listed(subgraph.tensors):
            stored_bytes(file, tensor)


Entry = tuple[Region, Signature | None]


def _entry_points(file: Table) -> Iterator[Entry]:
    """The first subgraph, which runtimes take by default, and then those that signatures name."""
    definitions = sorted(listed(file.signatureDefs), key=lambda each: each.subgraphIndex != 0)
    if not definitions or definitions[0].subgraphIndex != 0:
        yield _region(file, file.subgraphs[0], {}, {}), None
    for definition in definitions:
        subgraph = entry(file.subgraphs, definition.subgraphIndex, "subgraph")
        inputs, outputs = (
            {text(each.name): each.tensorIndex for each in listed(maps)}
            for maps in (definition.inputs, definition.outputs)
        )
        signature = Signature(text(definition.signatureKey), 0, tuple(inputs), tuple(outputs))
        require(len(set(inputs.values())) == len(inputs), "a signature names an input twice")
        yield _region(file, subgraph, inputs, outputs), signature


def _region(
    file: Table, subgraph: Table, inputs: Mapping[str, int], outputs: Mapping[str, int]
) -> Region:
    region = Region(file, subgraph, {}, listed(subgraph.operators), {})
    return replace(
        region,
        inputs=_ports(region, dict.fromkeys(listed(subgraph.inputs)), inputs),
        outputs=_ports(region, listed(subgraph.outputs), outputs),
    )


def _ports(region: Region, indices: Iterable[int], named: Mapping[str, int]) -> dict[str, int]:
    """The subgraph's ports in its own order, by the signature's names where it gives them."""
    names: dict[int, list[str]] = {}
    for name, index in named.items():
        names.setdefault(index, []).append(name)
    ports: dict[str, int] = {}
    for index in indices:
        if names.get(index):
            ports[names[index].pop(0)] = index
        else:
            name = region.name(index)
            ports[f"{name}_{len(ports)}" if name in ports or name in named else name] = index
    require(
        set(named.values()) <= set(ports.values()), "a signature names a tensor that is no port"
    )
    return ports | dict(named)


def _cut_entry(entries: list[Entry], options: ReadOptions, source: str) -> Entry:
    """The first entry point that has all the named tensors, cut at them."""
    wanted = (*options.inputs, *options.outputs)
    for region, signature in entries:
        if set(wanted) <= _tensor_indices(region).keys():
            cut = _cut(region, options)
            ports = {"inputs": tuple(cut.inputs), "outputs": tuple(cut.outputs)}
            return cut, signature and Signature(signature.key, 0, **ports)
    known = _tensor_indices(entries[0][0])
    name = next(name for name in wanted if name not in known)
    raise UsageError(f"{source} has no tensor {name!r}. {suggest(name, known)}")


def _tensor_indices(region: Region) -> dict[str, int]:
    count = len(listed(region.subgraph.tensors))
    return {**{region.name(i): i for i in range(count)}, **region.outputs, **region.inputs}


def _cut(region: Region, options: ReadOptions) -> Region:
    indices = _tensor_indices(region)
    inputs = {name: indices[name] for name in options.inputs}
    outputs = {name: indices[name] for name in options.outputs} or region.outputs
    given, needed = set(inputs.values()), set(outputs.values())
    operators = _needed_operators(region, given, needed)
    if any(region.tensor(i).type == tfl.TensorType.RESOURCE for i in needed):
        # Variables are set by operators without results, which nothing seems to need.
        operators = _needed_operators(region, given, needed, keep_effects=True)
    others = {port: i for port, i in region.inputs.items() if i in needed - given}
    return replace(region, inputs=inputs | others, operators=operators, outputs=outputs)


def _needed_operators(
    region: Region, given: set[int], needed: set[int], keep_effects: bool = False
) -> list[Table]:
    """The operators that compute `needed`, which grows by the tensors that they read."""
    kept = []
    for operator in reversed(region.operators):
        results = listed(operator.outputs)
        if any(i in needed and i not in given for i in results) or (keep_effects and not results):
            kept.append(operator)
            needed.update(index for index in listed(operator.inputs) if index != ABSENT)
    return kept[::-1]


def _refuse_unknown(regions: list[Region], source: str) -> None:
    file = regions[0].file
    bodies = reachable_bodies(file, [op for region in regions for op in region.operators])
    refusals = [
        Refusal(
            region.layer(operator),
            f"builtin {builtin_code(file.operatorCodes[operator.opcodeIndex])}",
            "the installed LiteRT does not know it",
        )
        for region in regions + [_region(file, body, {}, {}) for body in bodies]
        for operator in region.operators
        if region.kind(operator) is None
    ]
    if refusals:
        advice = "Upgrade ai-edge-litert, or leave them out with --inputs and --outputs."
        raise UnsupportedError(f"{source} has unknown operators:", refusals, advice)


def _check_shape_names(regions: list[Region], options: ReadOptions, source: str) -> None:
    ports = [port for region in regions for port in region.inputs]
    tensors = {region.name(index) for region in regions for index in region.inputs.values()}
    for name in options.input_shape:
        if name not in ports and name not in tensors:
            raise UsageError(f"{source} has no input {name!r}. {suggest(name, ports)}")


def _read_region(region: Region, given: Mapping[str, Shape]) -> Graph:
    shapes, open_ports = {}, []
    for port, index in region.inputs.items():
        shape = given.get(port, given.get(region.name(index)))
        if shape is None:
            shape = _stored_shape(port, region.tensor(index))
            if shape[:1] == (1,) and 0 in open_axes(region.tensor(index)):
                open_ports.append(port)
        else:
            _warn_if_resized(port, region.tensor(index), shape)
        shapes[port] = tuple(shape)

    def read_at(batch: int) -> Graph:
        resized = shapes | {port: with_batch(shapes[port], batch) for port in open_ports}
        return replace(read_graph(region, resized), open_batch=frozenset(open_ports))

    if open_ports:
        return for_any_batch(read_at, sizes=(1, 3))  # 1 is the size that the file vouches for
    return read_graph(region, shapes)


def _warn_if_resized(port: str, tensor: Table, shape: Shape) -> None:
    stored = listed(tensor.shape)
    changed = {
        axis for axis, pair in enumerate(zip(stored, shape, strict=False)) if pair[0] != pair[1]
    }
    if changed - {0, *open_axes(tensor)}:
        warn(
            f"The model was exported for {port} of {stored}. Sizes that it stores, such as those of"
            " resizes, pools and transposed convolutions, do not follow --input-shape."
        )


def _stored_shape(port: str, tensor: Table) -> Shape:
    """Converters store 1 for an open length. That is a fair batch, but a poor height."""
    shape = tuple(listed(tensor.shape))
    axes = [axis for axis in open_axes(tensor) if axis]
    if any(shape[axis] <= 1 for axis in axes):
        pattern = ",".join("N" if axis in axes else str(n) for axis, n in enumerate(shape))
        raise ModelError(
            f"The input {port} has open dimensions beside the batch.\n"
            f"Fix them with --input-shape {port}={pattern}."
        )
    if axes:
        note(f"The open dimensions of {port} are now fixed at {list(shape)}.")
    return shape
