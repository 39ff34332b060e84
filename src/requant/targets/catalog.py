"""The targets by name. Each is imported when it is first asked for."""

from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from requant import prims
from requant.ir import Model
from requant.support.errors import ModelError, UsageError, suggest
from requant.targets.base import Target

C_SUFFIXES = (".h", ".cc")


class _Entry(NamedTuple):
    module: str
    constant: str
    suffixes: tuple[str, ...]
    """What its files end in, the usual one first. A target that writes a folder has none."""


_ENTRIES = {
    "litert": _Entry("tflite", "LITERT", (".tflite", *C_SUFFIXES)),
    "tflite-micro": _Entry("tflite", "MICRO", (".tflite", *C_SUFFIXES)),
    "ethos-u": _Entry("ethos_u", "ETHOS_U", (".tflite", *C_SUFFIXES)),
    "tosa": _Entry("tosa", "TOSA", (".tosa", ".mlir")),
    "hexagon-nn": _Entry("hexagon", "HEXAGON_NN", ()),
    "qnn": _Entry("qnn", "QNN", (".onnx",)),
}
_BY_SUFFIX = {
    ".tflite": "litert",
    ".h": "tflite-micro",
    ".cc": "tflite-micro",
    ".tosa": "tosa",
    ".mlir": "tosa",
    ".onnx": "qnn",
}

TARGET_NAMES = tuple(_ENTRIES)


def find_target(name: str) -> Target:
    entry = _entry(name)
    target: Target = getattr(import_module(f"requant.targets.{entry.module}"), entry.constant)
    return target


def target_for(output: Path | None, name: str | None) -> str:
    """The target that was named, or else the one that the output's suffix implies."""
    if name is not None:
        suffix_for(output, name)
        return name
    if output is None:
        return "litert"
    if output.suffix.lower() not in _BY_SUFFIX:
        raise UsageError(
            f"{output}: its name does not tell the target. "
            f"End it in {', '.join(_BY_SUFFIX)}, or pass --target."
        )
    return _BY_SUFFIX[output.suffix.lower()]


def suffix_for(output: Path | None, name: str) -> str:
    """Which of a target's spellings to write to `output`."""
    own = _entry(name).suffixes
    suffix = output.suffix.lower() if output else ""
    if suffix in own:
        return suffix
    if suffix in _BY_SUFFIX:
        writes = " or ".join(own) or "a folder"
        raise UsageError(f"{output}: the target {name} writes {writes}. Rename the output.")
    return own[0] if own else ""


def check_source(model: Model, target: str | None = None) -> None:
    """A graph of primitives cannot be quantized again, nor raised back to operators."""
    every_op = (node.op for graph in model.graphs for node in graph.nodes)
    if target != "tosa" and any(
        prims.is_primitive(op) and not isinstance(op, prims.SHARED_WITH_OPERATORS)
        for op in every_op
    ):
        raise ModelError(
            f"{model.source}: a TOSA graph is already lowered, and converts only to TOSA. "
            "Start from the model that it was made from."
        )


def _entry(name: str) -> _Entry:
    if name not in _ENTRIES:
        raise UsageError(f"There is no target {name!r}. {suggest(str(name), _ENTRIES)}")
    return _ENTRIES[name]
