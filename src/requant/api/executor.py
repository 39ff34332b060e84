"""Computing what the device would output, again and again."""

from itertools import count

import numpy as np

from requant.analysis.ports import Port, describe_ports
from requant.api.models import ModelLike, as_on_device
from requant.api.rows import by_sample, folded, joined
from requant.data import SamplesLike, open_samples
from requant.ir import Array
from requant.options import (
    Like,
    ReadOptions,
    RuntimeOptions,
    SampleOptions,
)


class Executor:
    """A model made ready to run with a named runtime's arithmetic. Threads may share one.

    `like` is by default "litert-reference", or the target's own for a `Result`. `threads` is by
    default the number of cores. `signature` picks an entry point other than the first.
    """

    def __init__(
        self,
        model: ModelLike,
        like: Like | None = None,
        threads: int | None = None,
        *,
        signature: str | None = None,
        **keywords: object,
    ) -> None:
        reading = ReadOptions.of(keywords)
        running = RuntimeOptions.of({"like": like, "threads": threads, "signature": signature})
        self._runtime, self._signature = as_on_device(model, running.filled_from(reading))

    @property
    def inputs(self) -> tuple[Port, ...]:
        return describe_ports(self._runtime.inputs)

    @property
    def outputs(self) -> tuple[Port, ...]:
        return describe_ports(self._runtime.outputs)

    def run(
        self, samples: SamplesLike, *, dequantize: bool = False, **keywords: object
    ) -> dict[str, Array]:
        """An array for each output, with samples along its first axis, as codes or real values.

        An array of exactly an integer input's type is taken as codes; anything else as real values.
        """
        if isinstance(samples, np.ndarray) and not keywords and self._are_ready(samples):
            batch = self._runtime.run(dict.fromkeys(self._runtime.inputs, samples[:, None]))
            return folded(batch, self._runtime, 1, dequantize)
        reading = SampleOptions.of(keywords)
        opened = open_samples(samples, self._runtime.inputs, reading, self._signature)
        size = 8 * opened.batch_size
        batches = map(self._runtime.run, opened.batches(size), count(0, size))
        return joined(by_sample(batches, self._runtime, opened, dequantize))

    def _are_ready(self, x: Array) -> bool:
        """Whether these are codes just as the only input takes them, with nothing to check."""
        takes = [(type.dtype.numpy, type.shape) for type in self._runtime.inputs.values()]
        are_codes = x.dtype.kind in "iu" and x.ndim > 0 and len(x) > 0 and x.flags.c_contiguous
        return are_codes and takes == [(x.dtype, (1, *x.shape[1:]))]
