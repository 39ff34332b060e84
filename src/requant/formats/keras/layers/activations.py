"""Activations, which come as a layer's setting, as layers of their own, and as functions."""

from collections.abc import Callable
from functools import partial

from requant import ops
from requant.formats.importer import DeclinedError
from requant.formats.keras.call import KerasCall, reads
from requant.formats.keras.settings import Settings
from requant.ir import Builder, Op, Value
from requant.passes.patterns import softplus

Activation = Callable[[Builder, Value], Value]

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

PLAIN: dict[str, Op] = {
    "elu": ops.Elu(),
    "exponential": ops.Exp(),
    "gelu": ops.Gelu(),
    "hard_silu": ops.HardSwish(),
    "hard_swish": ops.HardSwish(),
    "hard_tanh": ops.RELU_N1_TO_1,
    "leaky_relu": ops.LeakyRelu(0.2),
    "log_softmax": ops.LogSoftmax(),
    "relu": ops.RELU,
    "relu6": ops.RELU6,
    "sigmoid": ops.Logistic(),
    "softmax": ops.Softmax(),
    "tanh": ops.Tanh(),
}


def _times(b: Builder, x: Value, factor: float) -> Value:
    return b.add(ops.Mul(), x, b.constant(factor))


def _scaled_elu(b: Builder, x: Value, alpha: float) -> Value:
    y = b.add(ops.Elu(), x)
    return y if alpha == 1 else b.add(ops.LeakyRelu(alpha), y)


def _hard_sigmoid(b: Builder, x: Value) -> Value:
    return _times(b, b.add(ops.RELU6, b.add(ops.Add(), x, b.constant(3.0))), 1 / 6)


def _silu(b: Builder, x: Value) -> Value:
    return b.add(ops.Mul(), x, b.add(ops.Logistic(), x))


def _softsign(b: Builder, x: Value) -> Value:
    return b.add(ops.Div(), x, b.add(ops.Add(), b.add(ops.Abs(), x), b.constant(1.0)))


_COMPOSED: dict[str, Activation] = {
    "hard_sigmoid": _hard_sigmoid,
    "linear": lambda b, x: x,
    "mish": lambda b, x: b.add(ops.Mul(), x, b.add(ops.Tanh(), softplus(b, x))),
    "selu": lambda b, x: _times(b, _scaled_elu(b, x, _SELU_ALPHA), _SELU_SCALE),
    "silu": _silu,
    "softplus": softplus,
    "softsign": _softsign,
    "swish": _silu,
}


def _relu(settings: Settings, b: Builder, x: Value) -> Value:
    slope, top = settings.real("negative_slope", default=0), settings.get("max_value")
    if settings.real("threshold", default=0):
        raise DeclinedError("its threshold is not 0")
    clamp = ops.RELU if top is None else ops.Clamp(0.0, settings.real("max_value"))
    if not slope:
        return b.add(clamp, x)
    y = b.add(ops.LeakyRelu(slope), x)
    return y if top is None else b.add(ops.Minimum(), y, b.constant(clamp.high))


def _leaky_relu(settings: Settings, b: Builder, x: Value) -> Value:
    return b.add(ops.LeakyRelu(settings.real("negative_slope", "alpha", default=0.2)), x)


def _elu(settings: Settings, b: Builder, x: Value) -> Value:
    return _scaled_elu(b, x, settings.real("alpha", default=1))


def _gelu(settings: Settings, b: Builder, x: Value) -> Value:
    return b.add(ops.Gelu(settings.flag("approximate")), x)


_WITH_SETTINGS = {
    **dict.fromkeys(("ReLU", "ops.ReLU"), _relu),
    **dict.fromkeys(("LeakyReLU", "ops.LeakyRelu", "tf.leaky_relu"), _leaky_relu),
    **dict.fromkeys(("ELU", "ops.Elu", "tf.elu"), _elu),
    **dict.fromkeys(("ops.Gelu", "tf.gelu"), _gelu),
}
_FUNCTIONS = {
    kind: name
    for name in (
        *("hard_sigmoid", "hard_silu", "hard_tanh", "relu", "relu6", "selu", "sigmoid", "silu"),
        *("softplus", "softsign", "tanh"),
    )
    for kind in (f"tf.{name}", "ops." + name.title().replace("_", ""))
}


def activation_name(given: object) -> str:
    """Only Keras's and TensorFlow's own functions go by their bare names."""
    match given:
        case None | {"class_name": "NoOpActivation"}:
            return "linear"
        case str():
            return given
        case {"class_name": "QuantizeAwareActivation", "config": {"activation": inner}}:
            return activation_name(inner)
        case {"class_name": "function", "module": str(module), "config": str(name)}:
            is_own = module.partition(".")[0] in ("keras", "tensorflow", "tf_keras")
            return name if is_own else f"{module}.{name}"
    return Settings.of(given).text("class_name")


def find_activation(call: KerasCall, given: object) -> Activation:
    name = activation_name(given)
    if name in _WITH_SETTINGS:
        return partial(_WITH_SETTINGS[name], Settings.of(given).child("config"))
    if name in PLAIN:
        return lambda b, x: b.add(PLAIN[name], x)
    if name == "hard_sigmoid" and call.is_keras_2:  # Its slope was 1/5 then.
        return lambda b, x: _hard_sigmoid(b, _times(b, x, 6 / 5))
    if name not in _COMPOSED:
        raise DeclinedError(f"requant has no activation {name}")
    return _COMPOSED[name]


def activated(call: KerasCall, x: Value) -> Value:
    """The end of a layer that may have the setting `activation`."""
    x = call.snapped(x, call.ranges.before_activation)
    x = find_activation(call, call.settings.get("activation"))(call.b, x)
    return call.snapped(x, call.ranges.after_activation)


@reads("Activation")
def _activation(call: KerasCall) -> Value:
    return activated(call, call.real_x)


@reads(*_FUNCTIONS)
def _function(call: KerasCall) -> Value:
    return find_activation(call, _FUNCTIONS[call.kind])(call.b, call.real_x)


@reads(*_WITH_SETTINGS)
def _with_settings(call: KerasCall) -> Value:
    return _WITH_SETTINGS[call.kind](call.settings, call.b, call.real_x)


@reads("PReLU")
def _prelu(call: KerasCall) -> Value:
    slopes = call.weight(0, (-1,) * (call.x.rank - 1))
    return call.emit(ops.Prelu(), call.real_x, call.stored(slopes, "alpha"))


@reads("Softmax", "ops.Softmax", "tf.softmax", "ops.LogSoftmax", "tf.log_softmax")
def _softmax(call: KerasCall) -> Value:
    if call.argument(1) is not None:
        raise DeclinedError("it has a mask")
    op = ops.LogSoftmax() if "log" in call.kind.lower() else ops.Softmax()
    return call.along(op, call.real_x, call.axes(call.x.rank))
