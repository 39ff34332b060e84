"""A model just quantized beside its source, on the calibration samples."""

from collections.abc import Iterator, Sequence

from requant.analysis.inventory import signature_keys
from requant.analysis.outputs import measure_outputs
from requant.api.destination import MEASURED_SAMPLES
from requant.api.result import Measurement
from requant.data import Samples
from requant.ir import DType, Graph
from requant.lowering import ARITHMETICS
from requant.quantizer.pipeline import Quantized
from requant.runtime.base import Runtime
from requant.runtime.floating import FloatRunner
from requant.runtime.runner import Runner
from requant.targets.base import Target
from requant.targets.catalog import suffix_for


def measure_errors(
    quantized: Quantized, samples: Sequence[Samples], target: Target, threads: int | None
) -> tuple[Measurement, ...]:
    """One for each entry point that has samples."""
    keys, measurements = signature_keys(quantized.model), []
    for index, own in enumerate(samples):
        source, graph = measurable(quantized, index)
        if not graph.outputs:
            continue
        some = own.spread(min(MEASURED_SAMPLES, 2 * own.batch_size))  # fewer where they are large
        runtime: Runtime
        if _is_quick_in_litert(graph, target):
            name, runtime = "LiteRT", FloatRunner(graph, threads)
        else:
            name, runtime = target.like, Runner(graph, ARITHMETICS[target.like], threads=threads)
        errors, _ = measure_outputs(FloatRunner(source, threads), runtime, some, "Checking")
        measurements.append(Measurement(keys[index], errors, len(some.rows), name))
    return tuple(measurements)


def measurable(quantized: Quantized, index: int) -> Iterator[Graph]:
    """An entry point in float and in codes, without outputs whose shape depends on the data."""
    for model in (quantized.source, quantized.model):
        graph = model.graphs[index]
        fixed = {port: y for port, y in graph.outputs.items() if y.dtype is not DType.FOREIGN}
        yield graph.with_outputs(fixed)


def _is_quick_in_litert(graph: Graph, target: Target) -> bool:
    """LiteRT then spares us generating code. Its 16-bit kernels are slow."""
    is_wide = any(value.dtype is DType.INT16 for value in graph.values())
    return suffix_for(None, target.name) == ".tflite" and not is_wide
