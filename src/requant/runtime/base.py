"""The one face of all that runs a model, and feeding its ports."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from requant.ir import Array, Batch, Graph, Shape, TensorType
from requant.support.errors import ModelError

Ports = Mapping[str, TensorType]


class Runtime(Protocol):
    """A model that is ready to run.

    One that is sent to a cluster pickles as what it was made from, and is made again there.
    """

    @property
    def inputs(self) -> Ports: ...

    @property
    def outputs(self) -> Ports: ...

    def run(self, batch: Batch, first: int = 0) -> Batch:
        """The outputs for each sample. Messages number the samples from `first`."""


RuntimeFactory = Callable[[Graph], Runtime]


def real(values: Array, type: TensorType) -> Array:
    """The real values of a batch of a tensor."""
    return type.quantization.dequantize(values) if type.quantization else values


def stored(values: Array, type: TensorType) -> Array:
    """A batch of real values, as a tensor of this type holds them."""
    if type.quantization:
        return type.quantization.quantize(values, type.dtype)
    return values.astype(type.dtype.numpy, copy=False)


def pair_ports(reference: Ports, quantized: Ports, kind: str) -> dict[str, str]:
    """For each port of the quantized model, the float model's: by name, or the next of its size."""
    unclaimed = [port for port in reference if port not in quantized]
    pairs = {}
    for port, type in quantized.items():
        candidates = [port] if port in reference else unclaimed
        twin = next((each for each in candidates if reference[each].size == type.size), None)
        if twin is None:
            raise ModelError(
                f"The models' {kind} differ: {_listed(reference)} in the float one, "
                f"{_listed(quantized)} in the quantized one. "
                "Compare a model with the one that it was made from."
            )
        candidates.remove(twin)
        pairs[port] = twin
    return pairs


def _listed(ports: Ports) -> str:
    return ", ".join(f"{port} {list(type.shape)}" for port, type in ports.items())


def laid_out(batch: Array, shape: Shape) -> Array:
    """A batch of a tensor, in the shape that the other model gives it: NHWC or NCHW."""
    if batch.shape[1:] != shape and batch.ndim == 5:
        for order in ((0, 1, 3, 4, 2), (0, 1, 4, 2, 3)):
            if batch.transpose(order).shape[1:] == shape:
                return np.ascontiguousarray(batch.transpose(order))
    return batch.reshape(len(batch), *shape)


def feed(batch: Batch, reference: Ports, quantized: Ports) -> Batch:
    """Samples for the float model's inputs, as the quantized one's take them."""
    pairs = pair_ports(reference, quantized, "inputs")
    values = {port: real(batch[port], type) for port, type in reference.items()}
    return {
        port: stored(laid_out(values[pairs[port]], type.shape), type)
        for port, type in quantized.items()
    }


def run_real(runtime: Runtime, batch: Batch, given: Ports, first: int = 0) -> Batch:
    """The real values of the outputs, on samples that were read for the inputs `given`."""
    inputs = batch if given == runtime.inputs else feed(batch, given, runtime.inputs)
    results = runtime.run(inputs, first)
    return {port: real(results[port], type) for port, type in runtime.outputs.items()}
