"""Where a model begins and ends, and at which shapes, given what the user asked for."""

from collections.abc import Iterable

from onnx import TensorProto

from requant.formats.onnx.inference import infer_types
from requant.formats.onnx.source import Source, nodes_between, operand_names
from requant.formats.onnx.tensors import Declined, element
from requant.formats.onnx.translation import Translation
from requant.ir import DType, Shape, TensorType
from requant.options import ReadOptions
from requant.support import diagnostics
from requant.support.errors import ModelError, UsageError, suggest

Dimensions = tuple[int | str, ...]
"""A shape as a file declares it. An open length has a name, or is "?"."""


class Interface:
    def __init__(self, source: Source, options: ReadOptions) -> None:
        self._source = source
        self._declared = dict(source.declared)
        self._given = options.input_shape
        self._check_names("--inputs", options.inputs, source.tensor_names)
        self._check_names("--outputs", options.outputs, source.tensor_names)
        self._check_names("--input-shape", self._given, [*source.inputs, *options.inputs])
        self.outputs = list(options.outputs or (each.name for each in source.graph.output))

        names = self._input_names(options)
        inner = self._inner_types([name for name in names if name not in source.inputs])
        self._inputs = {name: inner.get(name) or self._input_type(name) for name in names}
        self._check_fixed()
        self.open_batch = frozenset(
            name for name, (_, shape) in self._inputs.items() if shape and _is_open(shape[0])
        )

    def input_types(self, batch: int) -> dict[str, TensorType]:
        return {
            name: TensorType(dtype, _fixed(shape, batch))
            for name, (dtype, shape) in self._inputs.items()
        }

    def _check_names(self, option: str, names: Iterable[str], known: list[str]) -> None:
        for name in names:
            if name not in known:
                path = self._source.path
                raise UsageError(f"{option}: {path} has no {name!r}. {suggest(name, known)}")

    def _input_names(self, options: ReadOptions) -> list[str]:
        """A model that is cut keeps only those of its own inputs that it still reads."""
        if not options.inputs and not options.outputs:
            return self._source.inputs
        nodes = nodes_between(self._source.graph, set(options.inputs), self.outputs)
        read = {name for node in nodes for name in operand_names(node)}.union(self.outputs)
        for name in options.inputs:
            if name not in read:
                raise UsageError(f"--inputs: no output depends on {name!r}. Leave it out.")
        kept = [name for name in self._source.inputs if name in read]
        return list(dict.fromkeys([*options.inputs, *kept]))

    def _input_type(self, name: str) -> tuple[DType, Dimensions]:
        dtype, declared = self._declared_type(name), self._declared_shape(name)
        if (given := self._given.get(name)) is not None:
            if declared is not None and name in self._source.inputs and not _fits(given, declared):
                raise UsageError(
                    f"--input-shape: {name} is {_show(declared)} in {self._source.path}, "
                    f"which {list(given)} does not fit. Change only the open lengths."
                )
            return dtype, tuple(given)
        if declared is None:
            raise ModelError(f"the shape of {name} is not known. Give --input-shape {name}=...")
        lengths = self._named_lengths()
        return dtype, tuple(lengths.get(length, length) for length in declared)

    def _named_lengths(self) -> dict[int | str, int]:
        """A length that --input-shape fixes holds for every input that calls it by that name."""
        return {
            symbol: length
            for name, given in self._given.items()
            for symbol, length in zip(self._declared_shape(name) or (), given, strict=False)
            if isinstance(symbol, str) and symbol.isidentifier()
        }

    def _inner_types(self, names: list[str]) -> dict[str, tuple[DType, Dimensions]]:
        """The types of tensors inside the model, as far as reading up to them shows."""
        if not names:
            return {}
        inputs = {}
        for name in self._source.inputs:
            try:
                dtype, shape = self._input_type(name)
            except ModelError:
                continue  # It may be just what the user is cutting off.
            if not any(map(_is_open, shape[1:])):
                inputs[name] = TensorType(dtype, _fixed(shape, 1))
        found = Translation(self._source, inputs).types_of(names)
        if len(found) < len(names):
            self._declared |= infer_types(self._source, inputs)
        return {
            name: (type.dtype, tuple(self._given.get(name, type.shape)))
            for name, type in found.items()
        }

    def _declared_type(self, name: str) -> DType:
        info = self._declared.get(name)
        if info and info.type.WhichOneof("value") not in (None, "tensor_type"):
            raise ModelError(f"the input {name} is no tensor. Start after it with --inputs.")
        code = (info.type.tensor_type.elem_type if info else 0) or TensorProto.FLOAT
        try:
            dtype, bits = element(code)
        except Declined as reason:
            raise ModelError(f"the input {name}: {reason}. Start after it with --inputs.") from None
        if bits != dtype.bits:
            diagnostics.note(f"The input {name} is now {dtype}.")
        return dtype

    def _declared_shape(self, name: str) -> Dimensions | None:
        info = self._declared.get(name)
        if not info or not info.type.tensor_type.HasField("shape"):
            return None
        return tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or "?"
            for dim in info.type.tensor_type.shape.dim
        )

    def _check_fixed(self) -> None:
        """Only a batch may stay open. A vector's one length is a batch only if another's is."""
        shapes = {name: shape for name, (_, shape) in self._inputs.items()}
        batches = {shape[0] for shape in shapes.values() if len(shape) > 1}
        unfixed = {
            name: shape
            for name, shape in shapes.items()
            if any(map(_is_open, shape[1:] if shape and shape[0] in batches else shape))
        }
        if unfixed:
            found = ", ".join(f"{name} {_show(shape)}" for name, shape in unfixed.items())
            name, shape = next(iter(unfixed.items()))
            example = [1 if len(shape) > 1 and _is_open(shape[0]) else shape[0], *shape[1:]]
            raise ModelError(
                f"some input lengths are open: {found}.\n"
                f"Fix them with --input-shape {name}={','.join(map(str, example))}, "
                "putting a number for each that is open."
            )


def _is_open(length: int | str) -> bool:
    return isinstance(length, str)


def _fixed(shape: Dimensions, batch: int) -> Shape:
    return tuple(batch if isinstance(length, str) else length for length in shape)


def _fits(given: Shape, declared: Dimensions) -> bool:
    pairs = zip(given, declared, strict=False)
    return len(given) == len(declared) and all(_is_open(old) or new == old for new, old in pairs)


def _show(shape: Dimensions) -> str:
    return f"[{', '.join(map(str, shape))}]"
