"""A graph on disk: graph.json holds the nodes, blobs.npz the constants, and model.c both."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from requant.formats.c_source import c_bytes, c_string
from requant.ir import Array, DType, Quantization, ShapeError, TensorType, expect
from requant.support.errors import ModelError
from requant.support.files import read_file
from requant.support.limits import MAX_FILE_BYTES
from requant.targets.hexagon.graph import (
    OP_IDS,
    RANK,
    Const,
    HexagonGraph,
    Operation,
    PaddingMode,
    Ref,
    as_4d,
)

GRAPH_FILE, BLOBS_FILE = "graph.json", "blobs.npz"
FORMAT_VERSION = 1

Json = dict[str, Any]


def folder_files(graph: HexagonGraph) -> dict[str, bytes]:
    return {GRAPH_FILE: _graph_json(graph).encode(), BLOBS_FILE: _blobs_npz(graph)}


def _graph_json(graph: HexagonGraph) -> str:
    """An entry to a line, so that people can read it and compare two."""
    lists = {
        "inputs": [_port_json(*port) for port in graph.inputs.items()],
        "outputs": [_port_json(*port) for port in graph.outputs.items()],
        "nodes": [_node_json(node) for node in graph.nodes],
    }
    fields = [f'"version": {FORMAT_VERSION}']
    for key, entries in lists.items():
        lines = ",\n".join(f"  {json.dumps(entry)}" for entry in entries)
        fields.append(f'"{key}": [\n{lines}\n]')
    return "{\n" + ",\n".join(fields) + "\n}\n"


def _type_json(type: TensorType) -> Json:
    return {"shape": type.shape, "dtype": str(type.dtype)}


def _port_json(name: str, type: TensorType) -> Json:
    entry = {"name": name, **_type_json(type)}
    if type.quantization:
        entry |= {"scale": type.quantization.scale, "zero_point": type.quantization.zero_point}
    return entry


def _node_json(node: Const | Operation) -> Json:
    if isinstance(node, Const):
        return {"id": node.id, "op": "Const", "blob": _blob_name(node)}
    return {
        "id": node.id,
        "op": node.op,
        "padding": node.padding.name,
        "inputs": node.inputs,
        "outputs": [_type_json(type) for type in node.outputs],
        "layer": node.layer,
    }


def _blob_name(node: Const) -> str:
    return f"c{node.id}"


def _blobs_npz(graph: HexagonGraph) -> bytes:
    """What np.savez writes, less the time of day."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for node in graph.constants:
            with archive.open(zipfile.ZipInfo(f"{_blob_name(node)}.npy"), "w") as member:
                np.save(member, node.data)
    return buffer.getvalue()


def read_folder(folder: Path) -> HexagonGraph:
    """Only `nodes` is required. Ports that are not listed are numbered, and have no scale."""
    path = folder / GRAPH_FILE
    text, blobs = read_file(path), _read_blobs(folder / BLOBS_FILE)
    with blaming(str(path)):
        document = json.loads(text)
        expect(isinstance(document, dict), "it must hold a JSON object")
        version = document.get("version", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise ModelError(
                f"{path}: its format is version {version!r}, and this requant reads version "
                f"{FORMAT_VERSION}. Write the folder again, or upgrade requant."
            )
        return _read_graph(document, blobs, path)


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Report what goes wrong with a folder's contents as a fault of that place in it."""
    try:
        yield
    except (
        ShapeError,
        ArithmeticError,
        AttributeError,
        EOFError,
        LookupError,
        MemoryError,
        RuntimeError,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
        zlib.error,
    ) as failure:
        cause = f"{failure} is missing or unknown" if isinstance(failure, KeyError) else failure
        advice = "Write the folder again with --target hexagon-nn."
        raise ModelError(f"{place}: {str(cause).rstrip('.')}.\n{advice}") from None


def _read_blobs(path: Path) -> dict[str, Array]:
    data = read_file(path)
    with blaming(str(path)), zipfile.ZipFile(io.BytesIO(data)) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        expect(unpacked <= MAX_FILE_BYTES, "its arrays are over the limit of 2 GB")
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            return dict(arrays)


def _read_graph(document: Json, blobs: Mapping[str, Array], path: Path) -> HexagonGraph:
    nodes: list[Const | Operation] = []
    types: dict[Ref, TensorType] = {}
    ids = set()
    for position, entry in enumerate(document["nodes"]):
        with blaming(f"{path}, entry {position} of nodes"):
            node = _read_node(entry, blobs)
            expect(node.id > 0 and node.id not in ids, f"the id {node.id} is reserved or taken")
            if isinstance(node, Const):
                types[Ref(node.id)] = TensorType(DType.of(node.data), node.data.shape)
            else:
                for ref in node.inputs:
                    expect(ref in types, f"it reads {list(ref)}, which no earlier node gives")
                types |= {Ref(node.id, i): type for i, type in enumerate(node.outputs)}
        nodes.append(node)
        ids.add(node.id)
    inputs = list(_only("INPUT", nodes).outputs)
    outputs = [types[ref] for ref in _only("OUTPUT", nodes).inputs]
    return HexagonGraph(
        tuple(nodes),
        _read_ports(document, "input", inputs),
        _read_ports(document, "output", outputs),
    )


def _read_node(entry: Json, blobs: Mapping[str, Array]) -> Const | Operation:
    if entry["op"] == "Const":
        data = blobs[entry["blob"]]
        expect(data.ndim == RANK, f"the blob {entry['blob']} must have {RANK} dimensions")
        return Const(_integer(entry["id"]), data)
    outputs = tuple(map(_read_type, entry.get("outputs", ())))
    expect(all(len(type.shape) == RANK for type in outputs), f"shapes must have {RANK} lengths")
    return Operation(
        _integer(entry["id"]),
        str(entry["op"]),
        PaddingMode[entry.get("padding", "NA")],
        tuple(Ref(_integer(node), _integer(result)) for node, result in entry.get("inputs", ())),
        outputs,
        str(entry.get("layer", "")),
    )


def _only(op: str, nodes: list[Const | Operation]) -> Operation:
    found = [node for node in nodes if isinstance(node, Operation) and node.op == op]
    expect(len(found) == 1, f"it needs one {op} node, and has {len(found)}")
    return found[0]


def _read_ports(document: Json, role: str, tensors: list[TensorType]) -> dict[str, TensorType]:
    expect(tensors, f"the graph has no {role}")
    if f"{role}s" not in document:
        return {f"{role}_{index}": type for index, type in enumerate(tensors)}
    ports = {str(entry["name"]): _read_type(entry) for entry in document[f"{role}s"]}
    listed = [(type.dtype, type.size) for type in ports.values()]
    fit = listed == [(type.dtype, type.size) for type in tensors]
    expect(fit, f"its {role}s do not fit its {role.upper()} node")
    return ports


def _read_type(entry: Json) -> TensorType:
    quantization = None
    if "scale" in entry:
        expect(entry["scale"] > 0, "a scale must be positive")
        quantization = Quantization.per_tensor(entry["scale"], _integer(entry["zero_point"]))
    type = TensorType(DType(entry["dtype"]), tuple(map(_integer, entry["shape"])), quantization)
    expect(type.flaw() is None, f"a tensor is impossible: {type.flaw()}")
    return type


def _integer(value: object) -> int:
    if not isinstance(value, int):
        raise ShapeError(f"{value!r} stands where an integer must")
    return value


def c_files(graph: HexagonGraph) -> dict[str, bytes]:
    """C99 that builds, runs and tears down a graph through the hexagon_nn API."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(literal=c_string, braces=_braces, bytes=_bytes)
    roles = {"input": graph.inputs, "output": graph.outputs}
    facts = {"graph": graph, "roles": roles, "op_ids": OP_IDS, "as_4d": as_4d}
    return {
        name: environment.get_template(f"{name}.jinja").render(facts).encode()
        for name in ("model.c", "model.h")
    }


def _braces(numbers: Iterable[int]) -> str:
    return "{" + ", ".join(map(str, numbers)) + "}"


def _bytes(array: Array) -> str:
    """The DSP is little-endian."""
    return c_bytes(array.astype(array.dtype.newbyteorder("<")).tobytes())
