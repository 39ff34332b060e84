"""Building small float graphs, quantizing them, and scoring the result on a real runtime."""

from dataclasses import dataclass, replace

import numpy as np

from requant import ops
from requant.data import open_samples
from requant.ir import Builder, DType, Model, TensorType
from requant.numerics.windows import Window
from requant.options import Effort, QuantizeOptions
from requant.quantizer.application import apply_solution
from requant.quantizer.diagnostics import diagnose_solution
from requant.quantizer.pipeline import Quantized, quantize_model
from requant.quantizer.statement import solve_problem
from requant.support.diagnostics import Remarks, collect_remarks
from requant.targets.base import WriteOptions
from requant.targets.tflite import LITERT, MICRO
from requant.targets.tflite.runtimes import LITERT_LIBRARY, MICRO_LIBRARY
from tests.helpers.needs import need_package

BOTH_WIDTHS = (DType.INT8, DType.INT16)


class Net(Builder):
    """A builder whose layers are named after their results, with seeded weights."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def real(self, name, *shape):
        return self.input(name, TensorType(DType.FLOAT32, shape))

    def normal(self, *shape, gain=1.0):
        return self.constant(gain * self.rng.standard_normal(shape))

    def dense(self, x, channels, name=None, gain=1.0, activation=ops.UNCLAMPED):
        weights = self.normal(channels, x.shape[-1], gain=gain / np.sqrt(x.shape[-1]))
        op = ops.FullyConnected(activation=activation)
        return self.add(op, x, weights, self.normal(channels, gain=gain / 4), name=name)

    def conv(self, x, weights, bias, name=None):
        op = ops.Conv2D(Window(weights.shape[1:3]))
        return self.add(op, x, weights, bias, name=name)


def noise(graph, count=32, low=-1.0, high=1.0, seed=0):
    rng = np.random.default_rng(seed)
    return {
        port: rng.uniform(low, high, (count, *value.shape)).astype(np.float32)
        for port, value in graph.inputs.items()
    }


@dataclass
class Outcome:
    quantized: Quantized
    remarks: Remarks

    @property
    def graph(self):
        return self.quantized.model.graph()

    def __getitem__(self, tensor):
        return self.graph.by_name[tensor]

    @property
    def operators(self):
        return [node.op.name for node in self.graph.nodes]

    @property
    def is_wholly_integer(self):
        return not any(value.dtype.is_float for value in self.graph.values())

    def run(self, batch):
        """Real values in and out, through the real runtime that it was quantized for."""
        inputs, outputs = self.graph.inputs, self.graph.outputs
        codes = {
            port: each.quantization.quantize(batch[port], each.dtype)
            if each.is_quantized and batch[port].dtype == np.float32
            else batch[port]
            for port, each in inputs.items()
        }
        is_micro = self.quantized.problems[0].description.name == MICRO.name
        target, judge = (MICRO, MICRO_LIBRARY) if is_micro else (LITERT, LITERT_LIBRARY)
        if is_micro:
            need_package("tflite_micro")
        results = judge.load(target.write(self.quantized.model, WriteOptions()), self.graph).run(
            codes
        )
        return {
            port: each.quantization.dequantize(results[port])
            if each.is_quantized
            else results[port]
            for port, each in outputs.items()
        }

    def sqnr(self, graph, batch):
        """That of the worst output, in dB, against what a float graph means."""
        found, expected = self.run(batch), meaning(graph, batch)
        return min(sqnr_db(expected[port], found[port]) for port in expected)

    def solved_again(self, **changes):
        """The outcome with other facts or types in its problem."""
        problem = replace(self.quantized.problems[0], **changes)
        with collect_remarks() as remarks:
            solution = solve_problem(problem)
            diagnose_solution(problem, solution)
        model = Model((apply_solution(problem, solution),))
        changed = replace(self.quantized, model=model, problems=(problem,), solutions=(solution,))
        return Outcome(changed, remarks)


def meaning(graph, batch):
    samples = zip(*batch.values(), strict=True)
    runs = [ops.evaluate(graph, dict(zip(batch, each, strict=True))) for each in samples]
    return {port: np.stack([run[port] for run in runs]) for port in graph.outputs}


def sqnr_db(expected, found):
    expected = expected.astype(np.float64)
    error = np.square(expected - found).sum()
    return 10 * np.log10(np.square(expected).sum() / error) if error else np.inf


def quantize(graph, batch, description=LITERT.description, *, measure=False, **options):
    """With plain ranges, unless the options say otherwise."""
    samples = None if batch is None else [open_samples(batch, graph.input_types)]
    settings = QuantizeOptions(**{"effort": Effort.MINMAX, "threads": 1, **options})
    with collect_remarks() as remarks:
        quantized = quantize_model(Model((graph,)), samples, description, settings, measure=measure)
        return Outcome(quantized, remarks)
