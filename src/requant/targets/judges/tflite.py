"""Running a .tflite on LiteRT's reference kernels, and on TFLite Micro."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from requant import ops
from requant.ir import Array, Batch, Graph
from requant.lowering import LITERT_REFERENCE, TFLITE_MICRO, Arithmetic
from requant.support import extras
from requant.support.processes import RuntimeFailedError, call_in_child


class Job(NamedTuple):
    """What a child needs. Inputs and outputs stand in the order of the graph's own."""

    flatbuffer: bytes
    signature: str | None
    outputs: Sequence[str]
    arena_size: int
    may_keep_state: bool


Session = Callable[[Batch], list[Array]]
"""A loaded model, from one sample to its outputs."""


@dataclass(frozen=True)
class TFLiteJudge:
    title: str
    package: str
    arithmetic: Arithmetic
    load: Callable[[Job], Session]
    has_signatures: bool

    @property
    def is_installed(self) -> bool:
        return extras.is_installed(self.package)

    @property
    def name(self) -> str:
        """With the version, as the arithmetic varies by version."""
        from importlib import metadata  # slow to import

        try:
            return f"{self.title} {metadata.version(self.package)}"
        except metadata.PackageNotFoundError:
            return self.title

    def run(
        self, flatbuffer: bytes, graph: Graph, batch: Batch, signature: str | None = None
    ) -> Batch:
        """The outputs of `graph`, which is the file's first or the one behind `signature`."""
        count = len(next(iter(batch.values()))) if batch else 1
        samples = [{port: batch[port][i, ...] for port in graph.inputs} for i in range(count)]
        has_opaque = any(isinstance(node.op, ops.Opaque) for node in graph.nodes)
        job = Job(flatbuffer, signature, list(graph.outputs), _arena_size(graph), has_opaque)
        columns = zip(*call_in_child(_run_samples, self.load, job, samples), strict=True)
        results = dict(zip(graph.outputs, map(np.stack, columns), strict=True))
        for port, value in graph.outputs.items():
            if results[port].size != count * value.type.size:
                shape = list(results[port].shape[1:])
                raise RuntimeFailedError(f"It gives {port} the shape {shape}, not {value.type}.")
            results[port] = results[port].reshape(count, *value.shape)
        return results


def _arena_size(graph: Graph) -> int:
    """Room for every tensor with a 64-bit scratch copy. Pages that stay untouched cost nothing."""
    return min(2**24 + sum(12 * value.type.size + 1024 for value in graph.values()), 2**31 - 1)


def _run_samples(
    load: Callable[[Job], Session], job: Job, samples: Sequence[Batch]
) -> list[list[Array]]:
    """Each sample starts from a fresh state, and only loading again resets every kind."""
    if job.may_keep_state:
        return [load(job)(sample) for sample in samples]
    return list(map(load(job), samples))


def _load_on_litert(job: Job) -> Session:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        model_content=job.flatbuffer,
        num_threads=1,
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
    )
    interpreter.allocate_tensors()

    def run(sample: Batch) -> list[Array]:
        if job.signature is not None:
            named = interpreter.get_signature_runner(job.signature)(**sample)
            return [named[port] for port in job.outputs]
        for details, array in zip(interpreter.get_input_details(), sample.values(), strict=True):
            interpreter.set_tensor(details["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]

    return run


def _load_on_micro(job: Job) -> Session:
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    interpreter = Interpreter.from_bytes(job.flatbuffer, arena_size=job.arena_size)

    def run(sample: Batch) -> list[Array]:
        for index, array in enumerate(sample.values()):
            interpreter.set_input(array, index)
        if interpreter.invoke():
            raise RuntimeError("A kernel failed.")
        return [np.array(interpreter.get_output(index)) for index in range(len(job.outputs))]

    return run


LITERT_JUDGE = TFLiteJudge(
    "LiteRT reference", "ai_edge_litert", LITERT_REFERENCE, _load_on_litert, has_signatures=True
)
MICRO_JUDGE = TFLiteJudge(
    "TFLite Micro", "tflite_micro", TFLITE_MICRO, _load_on_micro, has_signatures=False
)
