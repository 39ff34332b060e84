"""The targets by name."""

from pathlib import Path

from requant import prims
from requant.formats.c_source import C_SUFFIXES
from requant.formats.provenance import names_a_format
from requant.formats.tflite import recorded_target
from requant.ir import Model
from requant.support.errors import ModelError, UsageError, suggest
from requant.targets.base import Target
from requant.targets.c import C_TARGETS
from requant.targets.ethos_u import ETHOS_U
from requant.targets.hexagon import HEXAGON_NN
from requant.targets.qnn import QNN
from requant.targets.tflite import LITERT, MICRO
from requant.targets.tosa import TOSA

TARGETS = {
    target.name: target for target in (LITERT, MICRO, ETHOS_U, TOSA, HEXAGON_NN, QNN, *C_TARGETS)
}
TARGET_NAMES = tuple(TARGETS)

_BY_SUFFIX = {
    ".tflite": "litert",
    **dict.fromkeys(C_SUFFIXES, "tflite-micro"),
    ".tosa": "tosa",
    ".mlir": "tosa",
    ".onnx": "qnn",
}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise UsageError(f"There is no target {name!r}. {suggest(str(name), TARGETS)}")
    return TARGETS[name]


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


def target_of(model: Model) -> Target:
    """The target that a model's file records, or else the one that its name implies."""
    implied = _BY_SUFFIX.get(Path(model.source).suffix.lower(), LITERT.name)
    return TARGETS.get(recorded_target(model) or implied, LITERT)


def suffix_for(output: Path | None, name: str) -> str:
    """Which of a target's formats to write to `output`."""
    own = find_target(name).suffixes
    suffix = output.suffix.lower() if output else ""
    if suffix in own:
        return suffix
    if names_a_format(suffix):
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
