"""Running a .tflite on LiteRT as it comes, on its reference kernels, and on TFLite Micro."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np

from requant import ops
from requant.ir import Array, Graph
from requant.lowering import LITERT, LITERT_REFERENCE, TFLITE_MICRO, Arithmetic
from requant.runtime.base import Runtime
from requant.runtime.external import ExternalRuntime, Rows, with_version
from requant.runtime.litert import Interpreter, Resolver
from requant.support import extras, host

_Invoke = Callable[[Sequence[Array]], list[Array]]
"""A loaded model, from one sample's inputs to its outputs."""


class _Job(NamedTuple):
    """What a child needs. Inputs and outputs stand in the order of the graph's own."""

    start: "Callable[[_Job], _Invoke]"
    flatbuffer: bytes
    signature: str | None
    inputs: Sequence[str]
    outputs: Sequence[str]
    arena_size: int
    reloads: bool


@dataclass(frozen=True)
class TFLiteLibrary:
    """A real interpreter of .tflite files, and the arithmetic that predicts it."""

    title: str
    package: str
    arithmetic: Arithmetic
    start: Callable[[_Job], _Invoke]
    has_signatures: bool

    @property
    def is_installed(self) -> bool:
        return extras.is_installed(self.package)

    @property
    def absence(self) -> str:
        advice = 'In a clone of requant, run: pip install ".[micro]"'
        if (sys.platform, host.architecture()) != ("linux", "x86_64"):
            advice = "It is made only for Linux on x86-64, so check there, or with --target litert."
        return f"the package {self.package} is not installed. {advice}"

    @property
    def name(self) -> str:
        return with_version(self.title, self.package)

    def load(
        self, flatbuffer: bytes, graph: Graph, signature: str | None = None, arena: int = 0
    ) -> Runtime:
        """`graph` is the file's first, or the one behind `signature`. A batch is one stream."""
        has_opaque = any(isinstance(node.op, ops.Opaque) for node in graph.nodes)
        reloads = has_opaque and not any(state.is_variable for state in graph.states)
        inputs, outputs = graph.public_types
        ports = list(inputs), list(outputs)
        job = _Job(self.start, flatbuffer, signature, *ports, arena or ample_arena(graph), reloads)
        return ExternalRuntime(_evaluate, job, inputs, outputs)


def ample_arena(graph: Graph) -> int:
    """Room for every tensor with a 64-bit scratch copy. Pages that stay untouched cost nothing."""
    values = (value for each in ops.nested_graphs(graph) for value in each.values())
    return min(2**24 + sum(12 * value.type.size + 1024 for value in values), 2**31 - 1)


def _evaluate(job: _Job, samples: Rows) -> Rows:
    """Only loading again clears whatever a custom operator may keep from sample to sample."""
    if job.reloads:
        return [job.start(job)(sample) for sample in samples]
    return list(map(job.start(job), samples))


def _start_litert(resolver: Resolver, job: _Job) -> _Invoke:
    interpreter = Interpreter(job.flatbuffer, resolver)

    def invoke(sample: Sequence[Array]) -> list[Array]:
        if job.signature is None:
            interpreter.invoke(sample)
            return interpreter.copy_outputs()
        inputs = dict(zip(job.inputs, sample, strict=True))
        results = interpreter.invoke_signature(job.signature, inputs)
        return [results[port] for port in job.outputs]

    return invoke


def _start_micro(job: _Job) -> _Invoke:
    from tflite_micro.python.tflite_micro.runtime import Interpreter as Micro

    interpreter = Micro.from_bytes(job.flatbuffer, arena_size=job.arena_size)

    def invoke(sample: Sequence[Array]) -> list[Array]:
        for index, array in enumerate(sample):
            interpreter.set_input(array, index)
        if interpreter.invoke():
            raise RuntimeError("A kernel failed.")
        return [np.array(interpreter.get_output(index)) for index in range(len(job.outputs))]

    return invoke


def micro_arena_used(flatbuffer: bytes, arena: int) -> int:
    """For a child process: Micro tells this only to standard error."""
    from tflite_micro.python.tflite_micro.runtime import Interpreter as Micro

    interpreter = Micro.from_bytes(flatbuffer, arena_size=arena)
    with TemporaryFile() as log, os.fdopen(os.dup(2), "wb") as standard_error:
        os.dup2(log.fileno(), 2)
        interpreter.print_allocations()
        os.dup2(standard_error.fileno(), 2)
        log.seek(0)
        if total := re.search(rb"Arena allocation total (\d+)", log.read()):
            return int(total[1])
    raise RuntimeError("It does not tell how much of the arena it uses.")


DEFAULT_LITERT_LIBRARY = TFLiteLibrary(
    "LiteRT",
    "ai_edge_litert",
    LITERT,
    partial(_start_litert, Resolver.DELEGATED),
    has_signatures=True,
)
LITERT_LIBRARY = TFLiteLibrary(
    "LiteRT reference",
    "ai_edge_litert",
    LITERT_REFERENCE,
    partial(_start_litert, Resolver.REFERENCE),
    has_signatures=True,
)
MICRO_LIBRARY = TFLiteLibrary(
    "TFLite Micro", "tflite_micro", TFLITE_MICRO, _start_micro, has_signatures=False
)
