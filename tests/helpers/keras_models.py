"""Keras models that between them have every layer. Each is a function of the module `keras`."""

import numpy as np

from requant.formats.loading import load_model
from requant.ir import verify
from requant.ops import evaluate
from requant.options import ReadOptions

MODELS = {}
BATCH = 2


def model(make):
    MODELS[make.__name__] = make
    return make


def side_by_side(keras, shape, *layers):
    x = keras.Input(shape)
    return keras.Model(x, keras_list([layer(x) for layer in layers]))


def keras_list(tree):
    is_nested = isinstance(tree, list | tuple)
    return [leaf for each in tree for leaf in keras_list(each)] if is_nested else [tree]


@model
def pictures(keras):
    n = keras.layers
    return side_by_side(
        keras, (7, 6, 4),
        n.Conv2D(3, (3, 2), strides=2, padding="same", activation="relu"),
        n.Conv2D(4, 2, dilation_rate=2, groups=2, use_bias=False),
        n.DepthwiseConv2D(3, depth_multiplier=2, padding="same"),
        n.SeparableConv2D(3, 3, strides=2, depth_multiplier=2, activation="tanh"),
        n.Conv2DTranspose(3, (3, 2), strides=2, padding="same"),
        n.Conv2DTranspose(3, (3, 1), strides=2),
        n.Conv2DTranspose(3, 3, strides=2, padding="same", output_padding=1),
        n.MaxPooling2D(3, 2, "same"), n.AveragePooling2D((3, 2), padding="same"),
        n.GlobalMaxPooling2D(), n.GlobalAveragePooling2D(keepdims=True),
        n.ZeroPadding2D(((0, 1), (2, 3))), n.Cropping2D(((1, 0), (2, 1))),
        n.UpSampling2D((2, 3)), n.UpSampling2D(interpolation="bilinear"), n.Resizing(9, 11),
        n.Flatten(), n.Reshape((-1, 3)), n.Permute((2, 1, 3)), n.RandomFlip(),
    )  # fmt: skip


@model
def channels_first(keras):
    n, first = keras.layers, {"data_format": "channels_first"}
    return side_by_side(
        keras, (3, 5, 6),
        n.Conv2D(2, 3, **first), n.MaxPooling2D(**first), n.ZeroPadding2D((1, 2), **first),
        lambda x: n.Conv1D(2, 3, **first)(x[:, 0]),
    )  # fmt: skip


@model
def sequences(keras):
    n = keras.layers
    return side_by_side(
        keras, (9, 4),
        n.Conv1D(3, 3, padding="causal", dilation_rate=2), n.Conv1D(3, 4, 2, "same"),
        n.DepthwiseConv1D(3), n.SeparableConv1D(5, 2), n.Conv1DTranspose(2, 3, 2),
        n.MaxPooling1D(), n.AveragePooling1D(3, 1, "same"), n.GlobalMaxPooling1D(),
        n.GlobalAveragePooling1D(), n.GlobalAveragePooling1D(data_format="channels_first"),
        n.ZeroPadding1D((1, 2)), n.Cropping1D((2, 1)), n.UpSampling1D(3),
        n.Flatten(data_format="channels_first"), n.Dense(3, "softmax"), n.SpatialDropout1D(0.5),
    )  # fmt: skip


@model
def normalizations(keras):
    n = keras.layers
    return side_by_side(
        keras, (3, 5, 4),
        n.BatchNormalization(), n.BatchNormalization(axis=1, scale=False),
        n.BatchNormalization(center=False, trainable=False), n.LayerNormalization(),
        n.LayerNormalization(axis=(1, 3), center=False), n.GroupNormalization(2),
        n.UnitNormalization(axis=2), n.Normalization(), n.Normalization(None, 2.0, 9.0),
        n.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1], invert=True),
        n.Rescaling(1 / 127.5, -1), n.Rescaling([1.0, 2.0, 3.0, 4.0]),
    )  # fmt: skip


@model
def activations(keras):
    n = keras.layers
    names = (
        "elu exponential gelu hard_sigmoid linear mish relu selu sigmoid softmax softplus softsign "
        "swish tanh leaky_relu relu6 log_softmax"
    )
    return side_by_side(
        keras, (5, 4), *map(n.Activation, names.split()),
        n.ReLU(0.5), n.ReLU(0.7, 0.1), n.LeakyReLU(0.4), n.PReLU(shared_axes=[1]), n.ELU(0.6),
        n.Softmax(1), n.Softmax((1, 2)), n.Dense(2, n.LeakyReLU(0.1)),
    )  # fmt: skip


@model
def merges(keras):
    n = keras.layers
    a, b, row = keras.Input((3, 4)), keras.Input((3, 4)), keras.Input((4,))
    merged = [merge()([a, b, a]) for merge in (n.Add, n.Average, n.Maximum, n.Minimum)]
    merged += [n.Subtract()([a, b]), n.Multiply()([a, row]), n.Concatenate(1)([a, b])]
    merged += [n.Dot(1)([a, b]), n.Dot(-1, normalize=True)([a, row]), n.RepeatVector(2)(row)]
    return keras.Model([a, b, row], merged)


@model
def attention(keras):
    n = keras.layers
    words, memory = keras.Input((5,), dtype="int32"), keras.Input((3, 4))
    x = n.Embedding(7, 6)(words)
    results = [
        n.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True),
        n.MultiHeadAttention(3, 2, 4, use_bias=False, output_shape=(5,))(x, memory),
        *n.MultiHeadAttention(2, 2)(x, value=memory, key=memory, return_attention_scores=True),
    ]
    return keras.Model([words, memory], results)


@model
def recurrent(keras):
    n, whole = keras.layers, {"return_sequences": True}
    return side_by_side(
        keras, (5, 3),
        n.LSTM(4), n.LSTM(4, return_state=True, go_backwards=True, **whole),
        n.GRU(4, **whole), n.GRU(4, reset_after=False), n.GRU(2, use_bias=False, go_backwards=True),
        n.SimpleRNN(4, "relu", **whole), n.Bidirectional(n.LSTM(2, **whole)),
        n.Bidirectional(n.GRU(2, return_state=True), "ave"),
        n.Bidirectional(
            n.SimpleRNN(2, go_backwards=True, **whole), None, backward_layer=n.GRU(2, **whole)
        ),
        lambda x: n.LSTM(2)(x, initial_state=n.LSTM(2, return_state=True)(x)[1:]),
    )  # fmt: skip


@model
def recurrent_with_other_activations(keras):
    n = keras.layers
    layers = n.LSTM(4, "relu"), n.GRU(3, "sigmoid", "hard_sigmoid"), n.SimpleRNN(2, None)
    return side_by_side(keras, (5, 3), *layers)


@model
def nested_and_shared(keras):
    n = keras.layers
    frozen = [n.Dense(4, trainable=False), n.BatchNormalization(), n.Dense(4, "tanh")]
    tower = keras.Sequential([keras.Input((4,)), *frozen], name="tower")
    x = keras.Input((4,))
    block = keras.Model(x, [n.Dense(4)(tower(x)), n.Dense(4)(x)], name="block")
    a, b, shared = keras.Input((4,)), keras.Input((4,)), n.Dense(4)
    late = keras.Sequential([n.Dense(4), n.Dense(4)])
    results = [*block(shared(a)), *block(shared(shared(b))), late(late(a)), late(b)]
    return keras.Model([a, b], [*results, n.Add()([results[1], results[2]])])


@model
def shared_between_models(keras):
    n = keras.layers
    shared, x, y = n.Dense(3), keras.Input((3,)), keras.Input((3,))
    inner = keras.Model(y, n.Dense(3)(shared(y)))
    return keras.Model(x, n.Dense(2)(inner(shared(x))))


@model
def over_time(keras):
    n = keras.layers
    frame = keras.Sequential([n.Conv2D(2, 3), n.BatchNormalization(), n.Flatten()])
    layers = [n.TimeDistributed(frame), n.TimeDistributed(n.Dense(3)), n.Dropout(0.5)]
    return keras.Sequential([keras.Input((3, 4, 4, 1)), *layers])


@model
def operators(keras):
    return side_by_side(
        keras, (4, 6),
        lambda x: (x + 3.0) * x / 6, lambda x: 1.0 - x, lambda x: abs(-x) ** 0.5,
        lambda x: x[:, 1], lambda x: x[..., ::-2], lambda x: x[:, None, 1:-1, -1],
    )  # fmt: skip


@model
def functions(keras):
    f, margins = keras.ops, ((0, 0), (1, 2), (0, 1))
    return side_by_side(
        keras, (4, 6),
        lambda x: f.mean(x, 1, keepdims=True), lambda x: f.max(x, (1, 2)), lambda x: f.sum(x, -1),
        lambda x: f.reshape(x, (-1, 24)), lambda x: f.transpose(x, (0, 2, 1)),
        lambda x: f.squeeze(f.expand_dims(x, (1, -1)), 1), lambda x: f.concatenate([x, x], 1),
        lambda x: f.stack([x, -x], -1), lambda x: f.split(x, 2, 1), lambda x: f.split(x, [1, 4], 2),
        lambda x: f.pad(x, margins), lambda x: f.tile(x, (1, 2, 1)),
        lambda x: f.clip(x, -0.5, 0.2), lambda x: f.where(x > 0, x, 0.5),
        lambda x: f.matmul(x, np.ones((6, 2), "float32")), lambda x: f.cast(x > 0, "float32"),
        lambda x: f.argmax(x, 1), lambda x: f.softmax(x, 1), lambda x: f.maximum(x, 0.1),
        f.gelu, f.hard_swish, f.leaky_relu, f.relu6, f.sigmoid, f.exp, f.erf, f.tanh,
        lambda x: f.image.resize(x[..., None], (5, 9)), lambda x: f.pad(x, margins, "reflect"),
        keras.layers.RMSNormalization(), keras.layers.Activation("hard_silu"), f.hard_tanh,
        keras.activations.relu, lambda x: keras.layers.Softmax()(keras.layers.Add()([x, x])),
    )  # fmt: skip


def seeded(keras_model):
    """With weights that keep the signal alive, and that all differ."""
    rng = np.random.default_rng(0)

    def values(old):
        if old.dtype.kind != "f":
            return old
        if old.ndim > 1:
            is_depthwise = old.ndim == 4 and old.shape[-1] == 1
            return rng.normal(0, np.prod(old.shape[: -1 - is_depthwise]) ** -0.5, old.shape)
        return rng.uniform(0.7, 1.3, old.shape) if old.all() else rng.normal(0, 0.1, old.shape)

    keras_model.set_weights([values(np.asarray(each)) for each in keras_model.get_weights()])
    for layer in keras_model.layers:
        if type(layer).__name__ == "Normalization":
            layer.finalize_state()
    return keras_model


def samples_for(keras_model, spread=1.0):
    rng = np.random.default_rng(1)

    def sample(port):
        shape = (BATCH, *port.shape[1:])
        if "int" in str(port.dtype):
            return rng.integers(0, 7, shape, np.int32)
        return rng.normal(0, spread, shape).astype(np.float32)

    return list(map(sample, keras_model.inputs))


def keras_results(keras_model, samples):
    given = samples if len(samples) > 1 else samples[0]
    return list(map(np.asarray, keras_list(keras_model(given, training=False))))


def read_graph(path, **options):
    return verify(load_model(path, ReadOptions(**options)).graph())


def least_sqnr(path, samples, expected):
    """In dB, over the outputs, and about the mean of each."""
    graph = read_graph(path, keep_layout=True)
    rows = [
        evaluate(graph, {port: x[i : i + 1] for port, x in zip(graph.inputs, samples, strict=True)})
        for i in range(BATCH)
    ]
    figures = {}
    for port, wanted in zip(graph.outputs, expected, strict=True):
        found = np.concatenate([row[port] for row in rows])
        assert found.shape == wanted.shape, port
        noise = np.mean(np.square(found - wanted, dtype=float))
        figures[port] = np.nan_to_num(10 * np.log10(wanted.var(0).mean() / (noise + 1e-30)))
    return min((figure, port) for port, figure in figures.items())
