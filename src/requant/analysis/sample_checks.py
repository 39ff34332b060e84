"""Samples that are readable, yet probably not what the model expects."""

from dataclasses import replace

import numpy as np

from requant import ops
from requant.data import Samples
from requant.data.scaling import are_plainly_real, could_be_real
from requant.ir import Array, Batch, Graph, Node, is_a
from requant.support.diagnostics import note, warn
from requant.support.errors import SamplesError

_ALIKE = 1e-3
_MOSTLY_SATURATED = 0.25
_DROWNED = 0.02

_MOSTLY_CLIPPED = 0.5
_FEW_CODES = 4
CURE = "Check --mean and --std against the preprocessing that the model was trained with."


def check_samples(graph: Graph, samples: Samples) -> None:
    """Look at samples for a float graph."""
    batch = samples.glimpse()
    if len(samples) > 1 and all(map(_are_alike, batch.values())):
        warn(f"The samples in {samples.origin} look nearly all alike. Use more varied ones.")
    if first := _first_weighted(graph, batch):
        _check_first_layer(*first)


def _are_alike(values: Array) -> bool:
    real = values.astype(np.float32, copy=False)
    tolerance = _ALIKE * max(real.max(initial=0), -real.min(initial=0))
    return all(np.abs(each - real[0]).max(initial=0) <= tolerance for each in real[1:])


def _first_weighted(graph: Graph, batch: Batch) -> tuple[Node[ops.Conv2D], Array] | None:
    """The first convolution of a float picture model, and a patch of its input."""
    if len(graph.inputs) != 1:
        return None
    ((port, value),) = graph.inputs.items()
    while len(graph.users[value]) == 1 and value.dtype.is_float:
        (node,) = graph.users[value]
        if is_a(node, ops.Conv2D) and all(each.is_constant for each in node.inputs[1:]):
            pictures = batch[port].reshape(-1, *batch[port].shape[2:])
            step = max(pictures.shape[1] // 32, 1)
            patch = pictures[:, ::step, ::step]
            is_roomy = min(patch.shape[1:3]) >= max(node.op.window.reach)
            return (node, patch) if is_roomy and node.output.dtype.is_float else None
        if not isinstance(node.op, ops.Pad):
            break
        value = node.output
    return None


def _check_first_layer(node: Node[ops.Conv2D], x: Array) -> None:
    """Training leaves a first layer's products about as large as its bias, and under its clamp."""
    op = node.op
    if x.shape[3] != node.input.shape[3]:
        return
    weights, *bias = map(ops.real_values, node.inputs[1:])
    products = op.product(x, weights)
    saturated = np.mean(products + sum(bias) >= op.activation.high)
    span = f"The samples run from {x.min():.3g} to {x.max():.3g}"
    if op.activation == ops.RELU6 and saturated > _MOSTLY_SATURATED:
        warn(f"{span}, and saturate {saturated:.0%} of the first layer, {node.layer}. {CURE}")
    elif bias and 0 < products.std() < _DROWNED * np.median(np.abs(bias[0])):
        warn(f"{span}, and barely move the first layer, {node.layer}. {CURE}")


def check_codes(samples: Samples) -> Samples:
    """Samples for a graph with quantized inputs, once it is sure whether they hold codes."""
    columns = dict(samples.columns)
    for port, codes in samples.glimpse().items():
        column = samples.columns[port]
        type = column.port.type
        if type.quantization and not column.holds_codes:
            _check_codes(port, codes)
        elif type.quantization and not column.options.codes and could_be_real(codes, type):
            if not are_plainly_real(codes, type):
                raise SamplesError(
                    f"{samples.origin}: its {type.dtype} values may be the codes of {port}, but "
                    "lie within its real range too. Pass --mean 0 --std 1 if they are real values, "
                    "as quantize takes them, or else --codes."
                )
            note(f"The {type.dtype} samples fill the range of {port}, so are taken as real values.")
            columns[port] = replace(column, options=replace(column.options, std=(1.0,)))
    return replace(samples, columns=columns)


def _check_codes(port: str, codes: Array) -> None:
    # The lowest code is often plain zero, and so is not counted.
    clipped = np.mean(codes == np.iinfo(codes.dtype).max)
    if clipped > _MOSTLY_CLIPPED:
        warn(f"{clipped:.0%} of the samples' values are beyond the range of {port}. {CURE}")
    elif codes.size > 256 and 0 < int(codes.max()) - int(codes.min()) < _FEW_CODES:
        warn(f"The samples span hardly any of the range of {port}. {CURE}")
