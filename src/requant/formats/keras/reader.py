"""A Keras model as a source graph."""

from collections.abc import Mapping

from requant.formats.importer import (
    BATCH,
    OPEN,
    DeclinedError,
    Importer,
    InputType,
    MalformedError,
    SourceGraph,
    fixed_inputs,
    import_model,
    probe,
    reading,
)
from requant.formats.keras.call import DTYPES, KerasCall, LayerRanges
from requant.formats.keras.files import SavedKeras, open_keras
from requant.formats.keras.layers import find_reader
from requant.formats.keras.parser import (
    INPUT_SHAPE,
    RECURRENT,
    Invocation,
    KerasNode,
    Reference,
    mapped,
    parse_model,
)
from requant.formats.keras.settings import Settings, as_list
from requant.ir import DType, Model, Shape, TensorType, Value
from requant.options import ReadOptions
from requant.support.errors import ModelError

_MINDING_MASKS = (*RECURRENT, "GlobalAveragePooling1D", "MultiHeadAttention", "Multiply", "Softmax")
_DROPPING_MASKS = ("Conv", "DepthwiseConv", "Flatten", "MaxPooling", "Reshape", "SeparableConv")


def read_keras(data: bytes, path: str, options: ReadOptions) -> Model:
    with reading(path):
        try:
            source = _KerasGraph(path, open_keras(data), options)
        except RecursionError:
            raise MalformedError("its configuration is nested too deeply") from None
        return import_model(source, options)


class _KerasGraph(SourceGraph[str, Invocation]):
    def __init__(self, path: str, saved: SavedKeras, options: ReadOptions) -> None:
        nodes, self._declared, outputs, states = parse_model(saved)
        self._options, self._is_keras_2 = options, saved.is_keras_2
        self._state_widths = {state.input: width for state, width in states.items()}
        inputs = {name: name for name in (*self._declared, *self._state_widths)}
        names = inputs | {key: key for node in nodes for key in node.outputs}
        super().__init__(path, nodes, names, inputs, outputs, states=list(states))
        self._masked = self._masked_tensors()

    def convert(self, node: KerasNode, importer: Importer[str, Invocation]) -> Mapping[str, Value]:
        layer, arguments, keywords = node.raw
        read = find_reader(node.kind)
        has_mask = keywords.get("mask") is not None or not self._masked.isdisjoint(node.inputs)
        if has_mask and node.kind in _MINDING_MASKS:
            raise DeclinedError("it has a mask, as from mask_zero; train the model without one")

        def evaluated(item: object) -> object:
            return importer.value(item.key) if isinstance(item, Reference) else item

        call = KerasCall(
            node.kind,
            list(map(importer.value, node.inputs)),
            importer.b,
            Settings.of(mapped({**layer.settings.entries, **keywords}, evaluated)),
            as_list(mapped(arguments, evaluated)),
            layer.weights,
            self._is_keras_2,
            LayerRanges(),
        )
        results = read(call)
        values = [results] if isinstance(results, Value) else results
        return {Reference(node.name, index).key: value for index, value in enumerate(values)}

    def input_type(self, port: str, key: str, given: Shape | None) -> InputType:
        if key in self._state_widths:
            return InputType(DType.FLOAT32, (self._batch(), self._state_widths[key]))
        if key not in self._declared:
            found = probe(self, fixed_inputs(self, self._options), [key]).get(key)
            if found is None:
                return InputType(DType.FLOAT32, None)
            return InputType(found.dtype, found.shape)
        settings = self._declared[key]
        name = settings.get("dtype")
        dtype = DTYPES.get(name) if isinstance(name, str) else DType.FLOAT32
        if dtype is None:
            raise ModelError(f"its input {port} holds {name}. Start further on, with --inputs.")
        # A loop has fixed shapes.
        batch = 1 if any(node.kind in RECURRENT for node in self.nodes) else BATCH
        shape = tuple(
            length if isinstance(length, int) else OPEN if axis else batch
            for axis, length in enumerate(settings.items(*INPUT_SHAPE))
        )
        return InputType(dtype, shape if settings.has(*INPUT_SHAPE) else None)

    def guess(self, operand: Value) -> TensorType:
        return TensorType(DType.FLOAT32, operand.shape)

    def _batch(self) -> int:
        """That of the inputs, for the states to follow."""
        declared = (each.items(*INPUT_SHAPE) for each in self._declared.values())
        lengths = (
            n for shape in (*self._options.input_shape.values(), *declared) for n in shape[:1]
        )
        return next((n for n in lengths if isinstance(n, int)), 1)

    def _masked_tensors(self) -> set[str]:
        """Keras hands a mask on from layer to layer, unseen in the file."""
        masked = set[str]()
        for node in self.schedule((), self.names):
            inherits = not masked.isdisjoint(node.inputs)
            if node.raw.layer.settings.flag("mask_zero") or (
                inherits and not node.kind.startswith(_DROPPING_MASKS)
            ):
                masked.update(node.outputs)
        return masked
