"""A TFLite model as an array in C, with all that firmware needs to run it on TFLite Micro."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from requant.backends.c.interface import CPort, Legend, checksum, render
from requant.formats.c_source import C_HEADERS, c_bytes, c_identifier
from requant.formats.tflite import operator_names
from requant.formats.tflite.micro import MICRO_OPERATORS
from requant.formats.tflite.variables import resource_variables
from requant.ir import Array, Batch, Graph

_MOST_PROBES = 32
_TOLERANCE = 0.02
"""As a share of an output's largest value, how far another library's float kernels may move it."""


@dataclass(frozen=True)
class MicroArena:
    measured: int
    """On a 64-bit computer with the reference kernels. A 32-bit core's bookkeeping is smaller."""
    margin: int
    """The most that CMSIS-NN's kernels need besides."""
    bytes: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "bytes", self.measured + self.margin)


class _Probes(NamedTuple):
    """Every so many values of an output, and how near to them a result must come."""

    step: int
    values: list[float]
    tolerance: float

    @staticmethod
    def of(output: Array) -> "_Probes":
        values = np.nan_to_num(output.astype(np.float32).ravel())
        step = max(-(-len(values) // _MOST_PROBES), 1)
        least = 1e-6 if output.dtype.kind == "f" else 1
        tolerance = max(_TOLERANCE * float(np.abs(values).max(initial=0)), least)
        return _Probes(step, values[::step].tolist(), tolerance)


@dataclass(frozen=True, eq=False)
class CArray:
    flatbuffer: bytes
    graph: Graph
    legend: Legend
    arena: MicroArena | None = None
    known_output: Batch | None = None
    """What the model gives for `known_input`."""
    is_exact: bool = True
    """Whether every device gives just that, as it does unless layers compute in float."""

    def text(self, path: Path) -> str:
        """The file that holds the array: a header that stands alone, or C or C++ source."""
        is_header = path.suffix.lower() in C_HEADERS
        facts = dict(self._facts(path), data=c_bytes(self.flatbuffer))
        return render("array.h" if is_header else "array.c", facts)

    def header(self, source: Path) -> str:
        """The one that goes with a source file."""
        return render("array.h", dict(self._facts(source), data=None))

    def _facts(self, path: Path) -> dict[str, object]:
        name, operators = c_identifier(path.stem).lower(), sorted(operator_names(self.flatbuffer))
        sides = {"input": self.graph.public_inputs, "output": self.graph.public_outputs}
        answers = [self.known_output[port] for port in sides["output"]] if self.known_output else []
        return {
            "name": name,
            "NAME": name.upper(),
            "is_c": path.suffix.lower() == ".c",
            "size": len(self.flatbuffer),
            "arena": self.arena,
            "legend": self.legend,
            "roles": {role: [CPort(*port) for port in sides[role].items()] for role in sides},
            "operators": operators,
            "variables": len(resource_variables(self.graph)),
            "methods": MICRO_OPERATORS,
            "checksum": checksum(answers) if answers and self.is_exact else None,
            "probes": [] if self.is_exact else list(map(_Probes.of, answers)),
        }
