"""A configuration's nested models as one list of nodes, each a call of a layer.

A node is named `model/layer`, with `@1` after it for the layer's second call. Its first result has
the same name, and its second has `:1` after that.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from requant.formats.importer import MalformedError, SourceNode, require
from requant.formats.keras.files import SavedKeras, Weights, layer_name
from requant.formats.keras.settings import Settings, as_list
from requant.ir import Array, State
from requant.support.errors import ModelError
from requant.support.limits import MAX_NODES

_MODELS = ("Functional", "Model", "Sequential")
_OWN_PACKAGES = ("keras", "tensorflow", "tensorflow_model_optimization", "tf_keras")
RECURRENT = ("Bidirectional", "GRU", "LSTM", "SimpleRNN")
KEPT_STATE = "kept_state"
"""The keyword, of our own, by which a stateful layer gets its states."""
INPUT_SHAPE = ("batch_shape", "batch_input_shape")


class Reference(NamedTuple):
    """It stands for a result, among the arguments of a call."""

    node: str
    position: int = 0

    @property
    def key(self) -> str:
        return f"{self.node}:{self.position}" if self.position else self.node


@dataclass(frozen=True)
class KerasLayer:
    kind: str
    name: str
    settings: Settings = field(default_factory=lambda: Settings({}))
    weights: Sequence[Array] = ()
    parts: Sequence["KerasLayer"] = ()
    """The layers of a model, or the one that is distributed over time."""
    calls: Sequence[object] = ()

    @staticmethod
    def of(entry: Settings, weights: Sequence[Array]) -> "KerasLayer":
        return KerasLayer(_kind(entry), layer_name(entry), entry.child("config"), weights)


def directions(bidirectional: Settings) -> tuple[KerasLayer, KerasLayer]:
    forward = KerasLayer.of(bidirectional.child("layer"), ())
    if bidirectional.has("backward_layer"):
        return forward, KerasLayer.of(bidirectional.child("backward_layer"), ())
    turned = {**forward.settings.entries, "go_backwards": not forward.settings.flag("go_backwards")}
    return forward, replace(forward, settings=Settings(turned))


class Invocation(NamedTuple):
    layer: KerasLayer
    arguments: list[object]
    keywords: Mapping[str, object]


KerasNode = SourceNode[str, Invocation]


class ParsedKeras(NamedTuple):
    nodes: list[KerasNode]
    inputs: dict[str, Settings]
    outputs: dict[str, str]
    states: dict[State, int]
    """With the width of each. Their inputs are not among `inputs`."""


def parse_model(saved: SavedKeras) -> ParsedKeras:
    if _kind(saved.model) not in _MODELS:
        raise ModelError(
            f"the model is of its own class, {saved.model.text('class_name')}, whose code is not "
            "in the file. Write a SavedModel with model.export, and name that folder."
        )
    return _Flattener(saved.is_keras_2).flatten(_layer_tree(saved.model, saved.weights))


def _kind(entry: Settings) -> str:
    """A layer's class, or `tf.name` or `ops.Name` for a function. Others' classes stand apart."""
    kind, config = entry.text("class_name"), entry.child("config")
    module = entry.text("module", default="")
    if "module" in entry.entries and module.partition(".")[0] not in _OWN_PACKAGES:
        return f"{module or 'custom'}.{kind}"
    if kind in ("TFOpLambda", "SlicingOpLambda"):
        package = r"^(compat\.v1\.)?((math|nn|linalg|__operators__)\.)?"
        return "tf." + re.sub(package, "", config.text("function"))
    # An .h5 file names no modules, but only layers have these settings.
    is_layer = kind in (*_MODELS, "InputLayer") or config.has("trainable", "rate")
    is_function = ".ops." in module if module else not is_layer
    return f"ops.{kind}" if is_function else kind


def _layer_tree(entry: Settings, weights: Weights | None) -> KerasLayer:
    layer = replace(KerasLayer.of(entry, ()), calls=entry.items("inbound_nodes"))
    if weights is None:
        return layer
    if layer.kind == "TimeDistributed":
        return replace(layer, parts=[_layer_tree(layer.settings.child("layer"), weights.wrapped())])
    if layer.kind not in _MODELS:
        return replace(layer, weights=weights.arrays())
    entries = list(map(Settings.of, layer.settings.items("layers")))
    # A function is no layer to Keras, though its class may have the name of one.
    owners = [i for i, each in enumerate(entries) if ".ops." not in each.text("module", default="")]
    shares = dict(zip(owners, weights.by_layer([entries[i] for i in owners]), strict=True))
    parts = [_layer_tree(each, shares.get(index)) for index, each in enumerate(entries)]
    return replace(layer, parts=parts)


def mapped(tree: object, change: Callable[[object], object]) -> object:
    """Nested arguments, with whatever `change` replaces, from the outside in."""
    if (changed := change(tree)) is not tree:
        return changed
    if isinstance(tree, list):
        return [mapped(each, change) for each in tree]
    if isinstance(tree, dict):
        return {key: mapped(each, change) for key, each in tree.items()}
    if isinstance(tree, slice):
        return slice(*(mapped(each, change) for each in (tree.start, tree.stop, tree.step)))
    return tree


def _references(tree: object) -> Iterator[Reference]:
    """In the order in which Keras flattens them."""
    if isinstance(tree, Reference):
        yield tree
    elif isinstance(tree, slice):
        yield from _references([tree.start, tree.stop, tree.step])
    elif isinstance(tree, dict):
        yield from _references([tree[key] for key in sorted(tree)])
    elif isinstance(tree, list):
        for each in tree:
            yield from _references(each)


class _Flattener:
    def __init__(self, is_keras_2: bool) -> None:
        self._is_keras_2 = is_keras_2
        self._calls: dict[str, Invocation] = {}
        self._inputs: dict[str, Settings] = {}
        self._states: dict[State, int] = {}
        self._next_states: dict[str, Reference] = {}
        self._with_state = set[int]()

    def flatten(self, model: KerasLayer) -> ParsedKeras:
        results = self._model(model, "", None)
        outputs = {each.key: each for each in _references(results)}
        if isinstance(results, dict) and all(isinstance(x, Reference) for x in results.values()):
            outputs = results
        require(outputs, "the model has no outputs")
        outputs = outputs | self._next_states
        read = {
            name: list(_references([call.arguments, dict(call.keywords)]))
            for name, call in self._calls.items()
        }
        made = {name: {name} for name in (*self._inputs, *self._calls)}
        made |= {state.input: set() for state in self._states}
        for each in (*outputs.values(), *(each for group in read.values() for each in group)):
            require(each.node in made, f"it has no layer {each.node}")
            made[each.node].add(each.key)
        nodes = [
            KerasNode(name, call.layer.kind, _keys(read[name]), tuple(sorted(made[name])), call)
            for name, call in self._calls.items()
        ]
        return ParsedKeras(
            nodes, self._inputs, {port: x.key for port, x in outputs.items()}, self._states
        )

    def _call(self, name: str, call: Invocation) -> Reference:
        layer, arguments, _ = call
        if layer.kind in _MODELS:
            results = self._model(layer, f"{name}/", list(_references(arguments)))
            return self._add(name, call._replace(arguments=list(_references(results))))
        if layer.kind in RECURRENT and id(layer) not in self._with_state:
            self._with_state.add(id(layer))
            call = call._replace(keywords={**call.keywords, KEPT_STATE: self._keep(name, layer)})
        if layer.kind != "TimeDistributed":
            return self._add(name, call)
        (inner,) = layer.parts
        steps = self._add(f"{name}/steps", Invocation(KerasLayer("FoldTime", name), arguments, {}))
        y = self._call(f"{name}/{inner.name}", call._replace(layer=inner, arguments=[steps]))
        return self._add(name, Invocation(layer, [y, *arguments], {}))

    def _keep(self, name: str, layer: KerasLayer) -> list[Reference]:
        """A stateful layer's states become ports. It gives their next values after its results."""
        is_pair = layer.kind == "Bidirectional"
        cells = directions(layer.settings) if is_pair else [layer]
        widths = [
            cell.settings.integer("units")
            for cell in cells
            if cell.settings.flag("stateful")
            for _ in range(2 if cell.kind == "LSTM" else 1)
        ]
        results = 2 if is_pair and not layer.settings.has("merge_mode") else 1
        ports = [f"{name}/state_{index}" for index in range(len(widths))]
        for index, (port, width) in enumerate(zip(ports, widths, strict=True)):
            self._states[State(port, f"{port}/next", is_variable=True)] = width
            self._next_states[f"{port}/next"] = Reference(name, results + index)
        return list(map(Reference, ports))

    def _add(self, name: str, call: Invocation) -> Reference:
        require(name not in self._calls and name not in self._inputs, f"two layers are {name}")
        if len(self._calls) >= MAX_NODES:
            raise ModelError(f"it is over the limit of {MAX_NODES:,} operators. Split it.")
        self._calls[name] = call
        return Reference(name)

    def _input(self, name: str, settings: Settings, given: Reference | None) -> Reference:
        if given:
            return self._add(name, Invocation(KerasLayer("Identity", name), [given], {}))
        self._inputs[name] = settings
        return Reference(name)

    def _model(self, model: KerasLayer, prefix: str, given: list[Reference] | None) -> object:
        """Its results, nested as it returns them. Only the outermost model is `given` nothing."""
        require(model.parts and given != [], f"the model {model.name} is empty")
        if model.kind == "Sequential":
            return self._sequence(model, prefix, given[0] if given else None)
        return self._graph(model, prefix, given)

    def _sequence(self, model: KerasLayer, prefix: str, x: Reference | None) -> Reference:
        first = model.parts[0]
        if x is None:
            name = first.name if first.kind == "InputLayer" else f"{first.name}_input"
            built = {"batch_shape": model.settings.get("build_input_shape")}
            x = self._input(name, first.settings, None)
            if not first.settings.has(*INPUT_SHAPE):
                self._inputs[name] = Settings(built)
        for layer in model.parts:
            if layer.kind != "InputLayer":
                x = self._call(prefix + layer.name, Invocation(layer, [x], {}))
        return x

    def _graph(self, model: KerasLayer, prefix: str, given: list[Reference] | None) -> object:
        scope = _Scope({layer.name: layer for layer in model.parts}, prefix, self._is_keras_2)
        inputs = list(_references(scope.ports(model.settings.get("input_layers"))))
        require(given is None or len(given) == len(inputs), f"{model.name} lacks some inputs")
        for index, each in enumerate(inputs):
            settings = scope.layers[each.node.removeprefix(prefix)].settings
            self._input(each.node, settings, given[index] if given else None)
        for layer in model.parts:
            for index, call in enumerate(layer.calls):
                self._call(scope.node_name(layer, index), scope.invocation(layer, call))
        return scope.ports(model.settings.get("output_layers"))


def _keys(references: Sequence[Reference]) -> tuple[str, ...]:
    return tuple(each.key for each in references)


@dataclass(frozen=True)
class _Scope:
    """Within a functional model, a tensor is [layer, which call of it, which result]."""

    layers: Mapping[str, KerasLayer]
    prefix: str
    is_keras_2: bool

    def node_name(self, layer: KerasLayer, call: int) -> str:
        return self.prefix + (f"{layer.name}@{call}" if call else layer.name)

    def ports(self, tree: object) -> object:
        return mapped(tree, lambda each: self._resolved(each, is_port=True))

    def invocation(self, layer: KerasLayer, call: object) -> Invocation:
        if isinstance(call, dict) and "args" in call:
            arguments = as_list(mapped(call["args"], self._resolved))
            keywords = call.get("kwargs")
        else:
            arguments, keywords = self._keras_2_arguments(call)
        return Invocation(
            layer, arguments, Settings.of(mapped(keywords or {}, self._resolved)).entries
        )

    def _keras_2_arguments(self, call: object) -> tuple[list[object], object]:
        """Only the first goes by position, and each tensor in it carries the keywords."""
        keywords: list[object] = [{}]

        def resolved(item: object) -> object:
            match item:
                case ["_CONSTANT_VALUE", -1, value, *rest]:
                    keywords.extend(rest)
                    return value
                case [str(), int(), int(), *rest]:
                    keywords.extend(rest)
                    return self._resolved(as_list(item)[:3])
            return item

        first = mapped(call, resolved)
        return (first if isinstance(first, list) and len(first) == 1 else [first]), keywords[-1]

    def _resolved(self, item: object, *, is_port: bool = False) -> object:
        match item:
            case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
                return self._resolved(history)
            case [str(name), int(call), int(result)]:
                if name not in self.layers:
                    raise MalformedError(f"it has no layer {name}")
                layer = self.layers[name]
                call = call - self._first_call(layer, is_port) if len(layer.calls) > 1 else 0
                return Reference(self.node_name(layer, call), result)
        return item

    def _first_call(self, layer: KerasLayer, is_port: bool) -> int:
        """Building a model counts as a call of it: in Keras 3, only in the list of outputs."""
        if layer.kind == "Sequential":
            return self.is_keras_2 and any(x.settings.has(*INPUT_SHAPE) for x in layer.parts[:1])
        return layer.kind in _MODELS and (self.is_keras_2 or is_port)
