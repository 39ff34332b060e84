"""One LiteRT interpreter, on one thread."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from types import SimpleNamespace

import numpy as np
from ai_edge_litert import interpreter as litert
from numpy.typing import DTypeLike

from requant.ir import Array, Batch

FAILURES = (RuntimeError, ValueError)
"""What LiteRT raises."""

_STDERR = 2
_stderr_lock = threading.Lock()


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

    def reset(self) -> None:
        """Clear recurrent state. Resource variables keep theirs."""
        self._litert.reset_all_variables()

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
