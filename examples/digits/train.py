"""Train the bundled example, a small convolutional net, and write it with its samples.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", collected and
labelled by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, 1998; CC BY 4.0).

It needs scikit-learn beside requant:  python examples/digits/train.py
"""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from requant import ops
from requant.formats.tflite import write_tflite
from requant.ir import Builder, DType, Model, Signature, TensorType
from requant.numerics.windows import Window

HERE = Path(__file__).parent
WINDOWS = {"conv1": Window((3, 3)).same((8, 8)), "conv2": Window((3, 3), (2, 2)).same((8, 8))}
SHAPES = {"conv1": (16, 3, 3, 1), "conv2": (32, 3, 3, 16), "dense": (10, 4 * 4 * 32)}
BRIGHTEST = 16
TESTS, CALIBRATIONS = 400, 200
EPOCHS, BATCH, RATE, MOMENTUM = 30, 32, 0.03, 0.9


def forward(weights, biases, x):
    """The input of each layer, and then the class probabilities."""
    stages = [x / BRIGHTEST]
    for name, window in WINDOWS.items():
        stages.append(np.maximum(window.convolve(stages[-1], weights[name]) + biases[name], 0))
    logits = stages[-1].reshape(len(x), -1) @ weights["dense"].T + biases["dense"]
    return *stages, ops.Softmax().evaluate(logits)


def gradients(weights, biases, x, y):
    """Those of the mean cross-entropy: by layer, for its weights and its bias."""
    *stages, features, probabilities = forward(weights, biases, x)
    error = (probabilities - np.eye(10)[y]) / len(x)
    yield "dense", error.T @ features.reshape(len(x), -1), error.sum(axis=0)
    error = (error @ weights["dense"]).reshape(features.shape) * (features > 0)
    for (name, window), stage in zip(reversed(WINDOWS.items()), reversed(stages), strict=True):
        taps = [np.einsum("nhwo,nhwi->oi", error, tap) for _, tap in window.taps(stage)]
        yield name, np.stack(taps, axis=1).reshape(SHAPES[name]), error.sum(axis=(0, 1, 2))
        backwards = weights[name].transpose(3, 1, 2, 0)
        error = window.convolve_transposed(error, backwards, stage.shape[1:3]) * (stage > 0)


def train(rng, x, y):
    weights = {name: rng.normal(0, np.sqrt(2 / np.prod(s[1:])), s) for name, s in SHAPES.items()}
    biases = {name: np.zeros(shape[0]) for name, shape in SHAPES.items()}
    speeds = dict.fromkeys(SHAPES, (0, 0))
    for _ in range(EPOCHS):
        for chosen in np.array_split(rng.permutation(len(x)), len(x) // BATCH):
            for name, *slopes in list(gradients(weights, biases, x[chosen], y[chosen])):
                speeds[name] = [MOMENTUM * v + g for v, g in zip(speeds[name], slopes, strict=True)]
                weights[name] -= RATE * speeds[name][0]
                biases[name] -= RATE * speeds[name][1]
    return weights, biases


def as_model(weights, biases):
    """The model takes the raw pixels: the division by their range moves into its first layer."""
    weights = weights | {"conv1": weights["conv1"] / BRIGHTEST}
    layers = {name: ops.Conv2D(window, activation=ops.RELU) for name, window in WINDOWS.items()}
    b = Builder()
    x = b.input("image", TensorType(DType.FLOAT32, (1, 8, 8, 1)))
    for name, op in (layers | {"dense": ops.FullyConnected()}).items():
        kernel = b.constant(weights[name], name=f"{name}/weights")
        x = b.add(op, x, kernel, b.constant(biases[name], name=f"{name}/bias"), name=name)
    graph = b.finish([b.add(ops.Softmax(), x, name="probabilities")])
    return Model((graph,), (Signature("serving_default", 0, ("image",), ("probabilities",)),))


def main():
    rng, digits = np.random.default_rng(0), load_digits()
    order = rng.permutation(len(digits.images))
    x, y = digits.images[order, ..., None].astype(np.uint8), digits.target[order].astype(np.uint8)
    weights, biases = train(rng, x[TESTS:], y[TESTS:])
    right = forward(weights, biases, x[:TESTS])[-1].argmax(axis=1) == y[:TESTS]
    print(f"top-1 on the test samples: {right.mean():.2%}")
    (HERE / "model.tflite").write_bytes(write_tflite(as_model(weights, biases)))
    np.savez_compressed(HERE / "calibration.npz", x=x[TESTS : TESTS + CALIBRATIONS])
    np.savez_compressed(HERE / "test.npz", x=x[:TESTS], y=y[:TESTS])


if __name__ == "__main__":
    main()
