"""Make up a sensor log, and train a small Keras model to tell what the sensor was doing.

KERAS_BACKEND=jax python examples/motion/train.py
"""

from pathlib import Path

import keras
import numpy as np

HERE = Path(__file__).parent
RATE = 50  # steps in a second, and in a window
SWINGS = np.array([0.02, 0.3, 0.8])  # in g: at rest, walking, shaken
PACES = np.array([1.0, 2.0, 6.0])  # in Hz


def windows(rng, count):
    labels = np.arange(count) % len(SWINGS)
    swing, pace = (
        each[labels, None, None] * rng.uniform(0.7, 1.3, (count, 1, 1)) for each in (SWINGS, PACES)
    )
    turns = pace * np.arange(RATE)[:, None] / RATE + rng.random((count, 1, 3))
    gravity, noise = np.array([0, 0, 1]), rng.normal(0, 0.05, turns.shape)
    return gravity + swing * np.sin(2 * np.pi * turns) + noise, labels


def write_log(x, labels):
    steps = x.reshape(-1, 3)
    rows = np.column_stack([np.arange(len(steps)) / RATE, steps, labels.repeat(RATE)])
    formats = "%.2f,%.2f,%.2f,%.2f,%d"
    np.savetxt(HERE / "log.csv", rows, formats, header="time,ax,ay,az,label", comments="")


def main():
    rng = np.random.default_rng(0)
    keras.utils.set_random_seed(0)
    layers = [
        keras.Input((RATE, 3), name="acceleration"),
        keras.layers.Conv1D(8, 5, strides=2, activation="relu"),
        keras.layers.Conv1D(16, 5, strides=2, activation="relu"),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(len(SWINGS), activation="softmax", name="activity"),
    ]
    trained = keras.Sequential(layers)
    trained.compile("adam", "sparse_categorical_crossentropy")
    trained.fit(*windows(rng, 960), epochs=15, verbose=0)
    keras.Sequential(layers).save(HERE / "model.keras")  # without the optimizer's state
    write_log(*windows(rng, 60))


if __name__ == "__main__":
    main()
