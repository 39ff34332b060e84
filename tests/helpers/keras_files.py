"""Keras files written by hand, as Keras 2 and tensorflow-model-optimization lay them out."""

import json
import zipfile

import h5py
import numpy as np


def layer(kind, name, *calls, **config):
    config = {"name": name, "trainable": True, **config}
    return {"class_name": kind, "name": name, "config": config, "inbound_nodes": list(calls)}


def reading(*names, call=0, **keywords):
    return [[name, call, 0, keywords] for name in names]


def input_layer(name, *shape):
    return layer("InputLayer", name, batch_input_shape=[None, *shape], dtype="float32")


def functional(name, layers, *calls, last_call=0):
    inputs, outputs = [[layers[0]["name"], 0, 0]], [[layers[-1]["name"], last_call, 0]]
    ports = {"input_layers": inputs, "output_layers": outputs}
    return layer("Functional", name, *calls, layers=layers, **ports)


def save_h5(path, model, **weights):
    """`weights` has the arrays of each of the model's own layers, by their names."""
    with h5py.File(path, "w") as file:
        file.attrs.update(keras_version="2.14.0", model_config=json.dumps(model))
        for name, arrays in weights.items():
            group = file.create_group(f"model_weights/{name}")
            group.attrs["weight_names"] = [each.encode() for each in arrays]
            for key, array in arrays.items():
                group[key] = array if key.endswith("step:0") else np.float32(array)
    return path


def save_archive(path, model, arrays, method=zipfile.ZIP_STORED):
    with h5py.File(inner := path.with_suffix(".weights"), "w") as file:
        file.update({key: np.float32(array) for key, array in arrays.items()})
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": "2.13.1"}))
        archive.writestr("config.json", model if isinstance(model, str) else json.dumps(model))
        archive.write(inner, "model.weights.h5")
    return path
