"""The wrappers of tensorflow-model-optimization, whose ranges become trained ranges."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from requant.formats.importer import DeclinedError, MalformedError, Results, require
from requant.formats.keras.call import READERS, KerasCall, LayerRanges, TrainedRange, reads
from requant.formats.keras.layers.activations import activation_name
from requant.formats.keras.parser import KerasLayer
from requant.ir import Array, Value

_KNOWN_CONFIG = r"(Default[8N]Bit(Conv|ConvTranspose|Activation|Output)?|NoOp)QuantizeConfig"
_KNOWN_QUANTIZERS = ("AllValuesQuantizer", "LastValueQuantizer", "MovingAverageQuantizer")
_RANGE_BEFORE = ("gelu", "sigmoid", "softmax", "tanh")
_RANGE_AFTER = ("gelu", "linear", "relu", "swish")


@reads("QuantizeLayer")
def _quantize_layer(call: KerasCall) -> Value:
    if not call.settings.has("quantizer"):
        return call.x
    quantizer = call.settings.child("quantizer")
    if (kind := quantizer.text("class_name")) not in _KNOWN_QUANTIZERS:
        raise DeclinedError(f"what its {kind} does is not in the file")
    config = quantizer.child("config")
    trained = _range(iter(call.weights), config.integer("num_bits"), config.flag("narrow_range"))
    return call.snapped(call.real_x, trained)


@reads("QuantizeWrapper", "QuantizeWrapperV2")
def _quantize_wrapper(call: KerasCall) -> Results:
    """Its ranges are stored in order: the kernel's, the activation's, and the output's."""
    scheme = call.settings.child("quantize_config")
    if not re.fullmatch(_KNOWN_CONFIG, kind := scheme.text("class_name")):
        raise DeclinedError(f"what its {kind} does is not in the file")
    config, (weights, stored) = scheme.child("config"), _divided(call.weights)
    layer, ends = KerasLayer.of(call.settings.child("layer"), weights), iter(stored)
    if len(config.items("weight_attrs")) > 1:
        raise DeclinedError("it has ranges for several kernels")

    bits, kernel = config.integer("num_bits_activation", default=8), None
    if config.flag("weight_attrs"):
        kernel = _range(ends, config.integer("num_bits_weight", default=8), is_narrow=True)
    activation = layer.settings.get("activation")
    has_ranges = config.flag("activation_attrs") and "NoOpActivation" not in str(activation)
    before, after = (
        _range(ends, bits) if has_ranges and activation_name(activation) in names else None
        for names in (_RANGE_BEFORE, _RANGE_AFTER)
    )
    ranges = LayerRanges(kernel, before, after)
    inner = replace(call, kind=layer.kind, settings=layer.settings, weights=weights, ranges=ranges)
    y = READERS[layer.kind](inner)
    if (left := list(ends)) and isinstance(y, Value):
        return call.snapped(y, _range(iter(left), bits))
    return y


def _divided(arrays: Sequence[Array]) -> tuple[list[Array], Sequence[Array]]:
    """The layer's weights and the ranges, which the count of training steps stands between.

    The wrapper takes the kernel over from its layer, so that may come late, or twice.
    """
    step = next((i for i, array in enumerate(arrays) if array.dtype.kind == "i"), None)
    if step is None:
        raise MalformedError("its trained ranges are missing")
    kernel = [array for array in arrays[:step] if array.ndim > 1][:1]
    return kernel + [array for array in arrays[:step] if array.ndim <= 1], arrays[step + 1 :]


def _range(ends: Iterator[Array], bits: int, is_narrow: bool = False) -> TrainedRange:
    low, high = next(ends, None), next(ends, None)
    if low is None or high is None:
        raise MalformedError("its trained ranges are missing")
    require(low.shape == high.shape and low.size, "its range is impossible")
    return TrainedRange(low, high, bits, is_narrow)
