"""Running graphs on LiteRT, which is how requant computes in float."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import Enum
from functools import partial
from types import SimpleNamespace

import numpy as np
from ai_edge_litert import interpreter as litert
from numpy.typing import DTypeLike

from requant import ops
from requant.formats.tflite import write_tflite
from requant.ir import Array, Batch, Graph, Model, Value, is_a
from requant.runtime.batches import (
    Spares,
    by_port,
    count_samples,
    empty_batch,
    refuse_foreign_ports,
    spread,
    thread_count,
)
from requant.support.errors import ModelError, RequantError, SamplesError
from requant.support.processes import RuntimeFailedError, call_in_child

FAILURES = (RuntimeError, ValueError)
"""What LiteRT raises."""

_STDERR = 2
_stderr_lock = threading.Lock()

Read = Callable[[Sequence[Value]], Array]
"""It gives tensors of one type that hold values, end to end. The result must not be kept."""
Hook = Callable[[int, Read], None]
"""It is called after each sample, with its place in the batch. Threads may call it at once."""


class Resolver(Enum):
    """Which kernels LiteRT uses."""

    REFERENCE = "BUILTIN_REF"
    OPTIMIZED = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
    DELEGATED = "AUTO"


class Interpreter:
    def __init__(self, flatbuffer: bytes, resolver: Resolver) -> None:
        self._litert = litert.Interpreter(
            model_content=flatbuffer,
            num_threads=1,
            experimental_op_resolver_type=litert.OpResolverType[resolver.value],
        )
        self._litert.allocate_tensors()
        self._inputs = [each["index"] for each in self._litert.get_input_details()]
        self._outputs = [each["index"] for each in self._litert.get_output_details()]
        self._views = [self._litert.tensor(index) for index in self._outputs]

    def invoke(self, inputs: Sequence[Array]) -> None:
        for index, array in zip(self._inputs, inputs, strict=True):
            self._litert.set_tensor(index, array)
        self._litert.invoke()

    def invoke_signature(self, key: str, inputs: Batch) -> Batch:
        return dict(self._litert.get_signature_runner(key)(**inputs))

    def copy_outputs(self) -> list[Array]:
        return [self._litert.get_tensor(index) for index in self._outputs]

    def read(self, positions: Sequence[int], dtype: DTypeLike) -> Array:
        """Outputs that hold values of one type, end to end. They are good until the next run.

        LiteRT refuses to run while one of its own views lives, and a profiler, such as Dask's,
        keeps a function's variables alive for a moment. So no variable here holds one.
        """
        if len(positions) > 1:
            return np.frombuffer(b"".join([self._views[each]() for each in positions]), dtype)
        interface = self._views[positions[0]]().__array_interface__
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self)).reshape(-1)


def first_to_load(flatbuffer: bytes, resolvers: Sequence[Resolver]) -> Interpreter:
    with _quiet():
        for resolver in resolvers[:-1]:
            with suppress(*FAILURES):
                return Interpreter(flatbuffer, resolver)
        return Interpreter(flatbuffer, resolvers[-1])


def rehearse(flatbuffer: bytes, resolvers: Sequence[Resolver], inputs: Sequence[Array]) -> None:
    """Load a model and run it once, to see whether the process survives that."""
    with suppress(*FAILURES):
        first_to_load(flatbuffer, resolvers).invoke(inputs)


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


class LiteRTRuntime:
    """Runs a graph on LiteRT's fastest kernels, or with `reference` on its plain ones if it can.

    Without `delegate` it keeps XNNPACK out. Several threads may call it at once.
    """

    def __init__(
        self,
        graph: Graph,
        threads: int | None = None,
        *,
        reference: bool = False,
        delegate: bool = True,
    ):
        refuse_foreign_ports(graph)
        self.inputs, self.outputs = graph.input_types, graph.output_types
        self._remake = partial(
            LiteRTRuntime, graph, threads, reference=reference, delegate=delegate
        )
        self.graph = graph
        self._threads = thread_count(threads)
        self._computed = {value.name: value for value in graph.outputs.values() if value.producer}
        self._positions = {name: position for position, name in enumerate(self._computed)}
        self._opaque = [node for node in graph.nodes if is_a(node, ops.Opaque)]
        # XNNPACK would not keep the copies to and from a variable tensor in their order.
        delegate = delegate and not any(map(ops.held_states, graph.nodes))
        fastest = Resolver.DELEGATED if delegate else Resolver.OPTIMIZED
        self._resolvers = [Resolver.REFERENCE, fastest] if reference else [fastest]
        self._interpreters = Spares[Interpreter]()
        self._is_trusted = not self._opaque
        if self._computed:
            written = replace(graph, outputs=self._computed, open_batch=frozenset(), states=())
            self._flatbuffer = write_tflite(Model((written,)))

    def __reduce__(self) -> tuple[object, ...]:
        return self._remake, ()

    def run(self, batch: Batch, first: int = 0) -> Batch:
        count = count_samples(batch, self.graph.inputs)
        known = empty_batch(self._computed, count)
        self.run_with_hook(batch, first, partial(store, known, self._computed.values()))
        known |= {value.name: batch[port] for port, value in self.graph.inputs.items()}
        return by_port(self.graph, known, count)

    def run_with_hook(self, batch: Batch, first: int, hook: Hook) -> None:
        """Let `hook` read whichever computed outputs it likes, where LiteRT keeps them."""
        count = count_samples(batch, self.graph.inputs)
        inputs = [batch[port] for port in self.graph.inputs]
        if count and self._computed:
            self._rehearse(_sample(inputs, 0))
            spread(partial(self._work, inputs, first, hook), count, self._threads)

    def _rehearse(self, inputs: list[Array]) -> None:
        """Nothing has checked the operands of opaque layers, and LiteRT may crash on bad ones."""
        if not self._is_trusted:
            try:
                call_in_child(rehearse, self._flatbuffer, self._resolvers, inputs)
            except RuntimeFailedError as failure:
                raise self._explain(failure) from None
            self._is_trusted = True

    def _work(self, inputs: list[Array], first: int, hook: Hook, share: range) -> None:
        with self._interpreters.borrow(self._load) as interpreter:
            for sample in share:
                try:
                    interpreter.invoke(_sample(inputs, sample))
                    hook(sample, partial(self._read, interpreter))
                except FAILURES as failure:
                    raise self._explain(failure, first + sample) from None

    def _read(self, interpreter: Interpreter, tensors: Sequence[Value]) -> Array:
        flat = interpreter.read([self._positions[x.name] for x in tensors], tensors[0].dtype.numpy)
        return flat.reshape(sum(x.type.size for x in tensors))

    def _load(self) -> Interpreter:
        try:
            return first_to_load(self._flatbuffer, self._resolvers)
        except FAILURES as failure:
            raise self._explain(failure) from None

    def _explain(self, failure: Exception, sample: int | None = None) -> RequantError:
        cause = " ".join(re.sub(r"See instructions: \S+", "", str(failure)).split())
        if sample is not None and "index out of bounds" in cause:
            return SamplesError(
                f"Sample {sample} makes the model gather at an index that is out of range. "
                "Check the sample's values."
            )
        suspects = [node for node in self._opaque if node.op.kind in cause] or self._opaque[:5]
        subject = " or ".join(f"{node.layer} ({node.op.kind})" for node in suspects) or "the model"
        occasion = "" if sample is None else f" on sample {sample}"
        return ModelError(
            f"LiteRT cannot execute {subject}{occasion}: {cause}\n"
            "Cut the graph before that layer with --outputs."
        )


def store(batch: Batch, tensors: Iterable[Value], sample: int, read: Read) -> None:
    """The hook that copies tensors into `batch`."""
    for value in tensors:
        if value.type.size:
            batch[value.name][sample] = read([value]).reshape(value.shape)


def _sample(arrays: list[Array], number: int) -> list[Array]:
    return [each[number, ...] for each in arrays]
