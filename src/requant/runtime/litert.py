"""One LiteRT interpreter, on one thread."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np

from requant.ir import Array

FAILURES = (RuntimeError, ValueError)
"""What LiteRT raises."""

_STDERR = 2
_stderr_lock = threading.Lock()


class Kernels(Enum):
    REFERENCE = "BUILTIN_REF"
    OPTIMIZED = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
    DELEGATED = "AUTO"


class Session:
    def __init__(self, flatbuffer: bytes, choices: Sequence[Kernels]) -> None:
        """It takes the first of `choices` that can load the model."""
        self._interpreter = _first_to_load(flatbuffer, choices)
        self._inputs = [each["index"] for each in self._interpreter.get_input_details()]
        outputs = self._interpreter.get_output_details()
        self._outputs = [self._interpreter.tensor(each["index"]) for each in outputs]

    def reset(self) -> None:
        """Clear recurrent state. Resource variables keep theirs."""
        self._interpreter.reset_all_variables()

    def run(self, inputs: Sequence[Array]) -> None:
        for index, array in zip(self._inputs, inputs, strict=True):
            self._interpreter.set_tensor(index, array)
        self._interpreter.invoke()

    def read(self, positions: Sequence[int], dtype: np.dtype[Any]) -> Array:
        """Outputs that hold values of one type, end to end. They are good until the next run.

        LiteRT refuses to run while one of its own views lives, and a profiler, such as Dask's,
        keeps a function's variables alive for a moment. So no variable here holds one.
        """
        if len(positions) > 1:
            return np.frombuffer(b"".join([self._outputs[each]() for each in positions]), dtype)
        interface = self._outputs[positions[0]]().__array_interface__
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self)).reshape(-1)


def rehearse(flatbuffer: bytes, choices: Sequence[Kernels], inputs: Sequence[Array]) -> None:
    """Load a model and run it once, to see whether the process survives that."""
    with suppress(*FAILURES):
        Session(flatbuffer, choices).run(inputs)


def _first_to_load(flatbuffer: bytes, choices: Sequence[Kernels]) -> Any:
    for kernels in choices[:-1]:
        with suppress(*FAILURES):
            return _load(flatbuffer, kernels)
    return _load(flatbuffer, choices[-1])


def _load(flatbuffer: bytes, kernels: Kernels) -> Any:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    with _quiet():
        interpreter = Interpreter(
            model_content=flatbuffer,
            num_threads=1,
            experimental_op_resolver_type=OpResolverType[kernels.value],
        )
        interpreter.allocate_tensors()
    return interpreter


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
