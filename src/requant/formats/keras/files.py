"""The two containers, and where each keeps a layer's weights."""

import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import NamedTuple

from requant.formats.archives import unzip
from requant.formats.importer import require
from requant.formats.keras.hdf5 import HDF5_MAGIC, Hdf5, read_hdf5
from requant.formats.keras.settings import Settings, parse_json
from requant.ir import Array
from requant.support.errors import ModelError

_MEMBERS = ("metadata.json", "config.json", "model.weights.h5")
_LONGEST_NAME = 16  # in parts between slashes


class Weights(ABC):
    """Those of one layer or model."""

    @abstractmethod
    def arrays(self) -> list[Array]:
        """In the order of Keras's `layer.weights`."""

    @abstractmethod
    def by_layer(self, layers: Sequence[Settings]) -> Sequence["Weights"]:
        """A model's, shared out among its layers."""

    def wrapped(self) -> "Weights":
        """Those of the layer in a wrapper that has none of its own."""
        return self


class SavedKeras(NamedTuple):
    model: Settings
    weights: Weights
    is_keras_2: bool


def open_keras(data: bytes) -> SavedKeras:
    return _open_h5(read_hdf5(data)) if data.startswith(HDF5_MAGIC) else _open_archive(data)


def _is_keras_2(version: str) -> bool:
    if version.startswith(("0.", "1.")):
        raise ModelError(f"it is from Keras {version}. Load it in Keras 2, and save it again.")
    return version.startswith("2.")


def _open_archive(data: bytes) -> SavedKeras:
    members = unzip(data, "Keras model", _MEMBERS.__contains__)
    for name in _MEMBERS:
        require(name in members, f"it lacks {name}")
    metadata, config, weights = (members[name] for name in _MEMBERS)
    is_keras_2 = _is_keras_2(parse_json(metadata).text("keras_version"))
    arrays = {_usual_path(path): array for path, array in read_hdf5(weights).arrays.items()}
    return SavedKeras(parse_json(config), _ByPath(arrays, "", is_keras_2, {}), is_keras_2)


def _usual_path(path: str) -> str:
    """Some versions write backslashes on Windows, or reach a layer by a private attribute."""
    path = path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")
    return "/" + path.replace("/_", "/")


_PARTS = (
    *("/cell", "/layer", "/forward_layer/cell", "/backward_layer/cell"),
    *("/query_dense", "/key_dense", "/value_dense", "/output_dense"),
)


@dataclass(frozen=True)
class _ByPath(Weights):
    """A `.keras` file names a layer by its class, and numbers the repeats."""

    stored: Mapping[str, Array]
    path: str
    is_keras_2: bool
    shared: dict[int, Weights]
    """A layer that several models share is stored where it is first met."""

    def arrays(self) -> list[Array]:
        def keys(part: str) -> Iterator[str]:
            numbered = (f"{self.path}{part}/vars/{index}" for index in count())
            return takewhile(self.stored.__contains__, numbered)

        return [self.stored[key] for part in (*_PARTS, "") for key in keys(part)]

    def by_layer(self, layers: Sequence[Settings]) -> Sequence[Weights]:
        repeats, found = Counter[str](), []
        for layer in layers:
            stem = _snake_case(layer.text("class_name").rpartition(">")[2])
            weights = self._at(f"layers/{stem}_{repeats[stem]}".removesuffix("_0"))
            first = weights
            if layer.has("shared_object_id"):
                first = self.shared.setdefault(layer.integer("shared_object_id"), weights)
            repeats[stem] += first is weights or not self.is_keras_2
            found.append(first)
        return found

    def wrapped(self) -> Weights:
        return self._at("layer")

    def _at(self, part: str) -> Weights:
        return _ByPath(self.stored, f"{self.path}/{part}", self.is_keras_2, self.shared)


def _snake_case(name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _open_h5(file: Hdf5) -> SavedKeras:
    if not (config := file.texts.get(("", "model_config"))):
        raise ModelError(
            "it holds weights alone, without the model's layers. "
            "Save the whole model with model.save, not model.save_weights."
        )
    version = "".join(file.texts.get(("", "keras_version"), ["2."]))
    return SavedKeras(parse_json(config[0]), _ByGroup(file), _is_keras_2(version))


@dataclass(frozen=True)
class _ByGroup(Weights):
    """An `.h5` file has a group for each layer of the outermost model, which lists its weights."""

    file: Hdf5

    def arrays(self) -> list[Array]:
        return []

    def by_layer(self, layers: Sequence[Settings]) -> Sequence[Weights]:
        return [self._group(f"model_weights/{layer_name(layer)}") for layer in layers]

    def _group(self, path: str) -> Weights:
        texts, arrays = self.file.texts, self.file.arrays
        # A long list is cut into numbered pieces.
        pieces = takewhile(texts.__contains__, ((path, f"weight_names{i}") for i in count()))
        names = [name for key in ((path, "weight_names"), *pieces) for name in texts.get(key, [])]
        for name in names:
            require(f"{path}/{name}" in arrays, f"it lacks the weights {name}")
        return _ByName([(name, arrays[f"{path}/{name}"]) for name in names])


@dataclass(frozen=True)
class _ByName(Weights):
    """An inner model's weights are listed by whether they train, so only names tell the layer."""

    named: list[tuple[str, Array]]

    def arrays(self) -> list[Array]:
        return [array for _, array in self.named]

    def by_layer(self, layers: Sequence[Settings]) -> Sequence[Weights]:
        owners = defaultdict[str, set[int]](set)
        for index, layer in enumerate(layers):
            for name in _names_within(layer):
                owners[name].add(index)
        found = [_ByName([]) for _ in layers]
        for name, array in self.named:
            matched = Counter[int]()
            for scope in _scopes(name):
                matched.update(dict.fromkeys(owners[scope], len(scope)))
            for index, length in matched.items():
                if length == max(matched.values()):
                    found[index].named.append((name, array))
        return found


def layer_name(layer: Settings) -> str:
    return layer.text("name") if layer.has("name") else layer.child("config").text("name")


def _names_within(layer: Settings) -> Iterator[str]:
    config = layer.child("config")
    if layer.has("name") or config.has("name"):
        yield layer_name(layer)
    for inner in config.items("layers", "layer"):
        yield from _names_within(Settings.of(inner))


def _scopes(name: str) -> set[str]:
    """What in a weight's name may be a layer's, which can itself hold slashes."""
    parts = name.split("/")[-_LONGEST_NAME:-1]
    return {"/".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j)}
