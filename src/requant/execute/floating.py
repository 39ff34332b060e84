"""Running graphs on LiteRT, which is how requant computes in float."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from requant import ops
from requant.errors import ModelError, RequantError, SamplesError
from requant.execute.batches import Spares, count_samples, empty_batch, spread, thread_count
from requant.formats.tflite import write_tflite
from requant.ir import Array, Batch, Graph, Model

_STDERR = 2
_stderr_lock = threading.Lock()


class FloatRunner:
    """Runs a graph on LiteRT's fastest kernels, or with `reference` on its plain ones if it can.

    Each sample starts from a fresh state. Several threads may call it at once.
    """

    def __init__(self, graph: Graph, threads: int | None = None, *, reference: bool = False):
        self._graph = graph
        self._threads = thread_count(threads)
        self._reference = reference
        self._computed = {value.name: value for value in graph.outputs.values() if value.producer}
        self._opaque = [node for node in graph.nodes if isinstance(node.op, ops.Opaque)]
        # LiteRT resets recurrent state on request, but not resource variables.
        self._has_variables = any("VARIABLE" in node.op.kind.upper() for node in self._opaque)
        self._interpreters = Spares(self._load)
        if self._computed:
            written = replace(graph, outputs=self._computed, open_batch=frozenset())
            self._flatbuffer = write_tflite(Model((written,)))
            with self._interpreters.borrow():
                pass  # refuse the model now, rather than at the first sample

    def run(self, batch: Batch, first: int = 0) -> Batch:
        """The outputs for each sample. Messages number the samples from `first`."""
        count = count_samples(batch, self._graph.inputs)
        inputs = [batch[port] for port in self._graph.inputs]
        known = empty_batch(self._computed, count)
        outputs = list(known.values())
        if outputs:
            spread(lambda share: self._work(inputs, outputs, share, first), count, self._threads)
        known |= {value.name: batch[port] for port, value in self._graph.inputs.items()}
        return {
            port: value.array[None].repeat(count, 0) if value.is_constant else known[value.name]
            for port, value in self._graph.outputs.items()
        }

    def _work(self, inputs: list[Array], outputs: list[Array], share: range, first: int) -> None:
        with self._interpreters.borrow() as session:
            for i in share:
                if self._opaque:
                    session = self._load() if self._has_variables else session.reset()
                try:
                    session.run([each[i, ...] for each in inputs], [o[i, ...] for o in outputs])
                except (RuntimeError, ValueError) as failure:
                    raise self._explain(failure, first + i) from None

    def _load(self) -> "_Session":
        if self._reference:
            # Some custom operators exist only in the default delegate.
            with suppress(RuntimeError, ValueError):
                return _Session(self._flatbuffer, reference=True)
        try:
            return _Session(self._flatbuffer, reference=False)
        except (RuntimeError, ValueError) as failure:
            raise self._explain(failure) from None

    def _explain(self, failure: Exception, sample: int | None = None) -> RequantError:
        cause = " ".join(re.sub(r"See instructions: \S+", "", str(failure)).split())
        if sample is not None and "index out of bounds" in cause:
            return SamplesError(
                f"Sample {sample} makes the model gather at an index that is out of range. "
                "Check the sample's values."
            )
        named = [node for node in self._opaque if node.op.kind in cause]
        subject = ", ".join(f"{node.layer} ({node.op.kind})" for node in named) or "the model"
        occasion = "" if sample is None else f" on sample {sample}"
        return ModelError(
            f"LiteRT cannot execute {subject}{occasion}: {cause}\n"
            "Cut the graph before that layer with --outputs."
        )


class _Session:
    """One interpreter, on one thread."""

    def __init__(self, flatbuffer: bytes, *, reference: bool) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        kernels = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
        with _quiet():
            self._interpreter: Any = Interpreter(
                model_content=flatbuffer, num_threads=1, experimental_op_resolver_type=kernels
            )
            self._interpreter.allocate_tensors()
        self._inputs = [each["index"] for each in self._interpreter.get_input_details()]
        self._outputs = [each["index"] for each in self._interpreter.get_output_details()]

    def reset(self) -> "_Session":
        self._interpreter.reset_all_variables()
        return self

    def run(self, inputs: list[Array], outputs: list[Array]) -> None:
        for index, array in zip(self._inputs, inputs, strict=True):
            self._interpreter.set_tensor(index, array)
        self._interpreter.invoke()
        for index, array in zip(self._outputs, outputs, strict=True):
            if array.size:
                array[...] = self._interpreter.tensor(index)().reshape(array.shape)


@contextmanager
def _quiet() -> Iterator[None]:
    """LiteRT announces its delegate on the process's standard error, and has no switch for it."""
    with _stderr_lock, open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        saved = os.dup(_STDERR)
        os.dup2(nowhere.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(saved, _STDERR)
            os.close(saved)
