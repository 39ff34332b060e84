"""What the reader of one ONNX operator works with: its attributes, its schema, and shorthands."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto, defs, helper

from requant import ops
from requant.formats.importer import Call, DeclinedError, OperatorTable, Results, from_front
from requant.formats.onnx.functions import instantiate
from requant.formats.onnx.parser import domain_of
from requant.formats.onnx.tensors import TensorStore, type_code
from requant.ir import Array, DType, Value, expect
from requant.passes.layout import stored_weights

FLOATS = frozenset({DType.FLOAT32})
NUMBERS = FLOATS | {DType.INT32, DType.INT64}
ANY_TYPE = frozenset(DType)


@dataclass(frozen=True)
class OnnxCall(Call):
    node: NodeProto
    opset: int
    tensors: TensorStore

    def constant(self, index: int, role: str = "input") -> Array:
        data = known_values(self.operand(index))
        if data is None:
            raise DeclinedError(f"its {role} {self.node.input[index]} must be constant")
        return data

    def attribute(self, name: str, default: Any = None) -> Any:
        """Its type is as the operator's schema says, which was checked."""
        for each in self.node.attribute:
            if each.name == name:
                value = helper.get_attribute_value(each)
                is_text = each.type == AttributeProto.STRING
                return value.decode(errors="replace") if is_text else value
        return default

    def setting(self, name: str, index: int) -> list[Any] | None:
        """A list that old opsets give as the attribute `name`, and new ones as an operand."""
        value = self.constant(index) if self.optional(index) else self.attribute(name)
        return None if value is None else list(np.ravel(value).tolist())

    def integer_setting(self, name: str, index: int) -> list[int] | None:
        values = self.setting(name, index)
        return None if values is None else [int(value) for value in values]

    def choice(self, name: str, default: str, supported: Collection[str]) -> str:
        value: str = self.attribute(name, default)
        if value not in supported:
            raise DeclinedError(f"its {name} {value!r} is not supported")
        return value

    def axis(self, default: int, rank: int | None = None) -> int:
        """The attribute `axis`, counted from the front."""
        return from_front(self.attribute("axis", default), self.x.rank if rank is None else rank)

    def scaled(self, x: Value, factor: npt.ArrayLike, offset: npt.ArrayLike = 0) -> Value:
        """x * factor + offset, without the steps that do nothing."""
        if np.any(np.not_equal(factor, 1)):
            x = self.emit(ops.Mul(), x, factor)
        return self.emit(ops.Add(), x, offset) if np.any(offset) else x

    def check_schema(self) -> None:
        """Hold a node to its schema. An attribute that we do not know may change its meaning."""
        schema = self._schema()
        expect(
            schema.min_input <= len(self.operands) <= schema.max_input, "it has the wrong inputs"
        )
        declared = schema.attributes
        for attribute in self.node.attribute:
            if attribute.name not in declared:
                raise DeclinedError(f"its attribute {attribute.name} is not known")
            wanted = AttributeProto.AttributeType.Value(declared[attribute.name].type.name)
            fits = attribute.type == wanted and not attribute.ref_attr_name
            expect(fits, f"its attribute {attribute.name} has the wrong type")
        given = {attribute.name for attribute in self.node.attribute}
        for name, each in declared.items():
            expect(name in given or not each.required, f"its attribute {name} is missing")

    def definition(self) -> GraphProto:
        """The nodes that the standard defines the operator by, on this node's own operands."""
        schema = self._schema()
        for index in range(schema.min_input):
            self.operand(index)
        types = [_type_proto(x).SerializeToString() for x in self.operands]
        text = schema.get_context_dependent_function(self.node.SerializeToString(), types)
        function = FunctionProto.FromString(text)
        expect(function.node, "its inputs do not fit its attributes")
        defaults = [each.default_value for each in schema.attributes.values()]
        return instantiate(function, self.node, self.b.layer, defaults)

    def _schema(self) -> Any:
        """An OpSchema. The package's type stubs know only half of it."""
        newest = defs.onnx_opset_version()
        # The few operators that we take from other domains are early forms of standard ones.
        opset = newest if domain_of(self.node.domain) else min(max(self.opset, 0), newest)
        try:
            return defs.get_schema(self.kind, opset)
        except defs.SchemaError:
            raise DeclinedError("the model's opset has no such operator") from None


def _type_proto(x: Value | None) -> TypeProto:
    return helper.make_tensor_type_proto(type_code(x.dtype), x.shape) if x else TypeProto()


def known_values(value: Value) -> Array | None:
    """The values of a constant, on its trained grid if it has one."""
    stored = stored_weights(value)
    if stored is None:
        return None
    return np.asarray(value.producer.op.evaluate(stored.array)) if value.producer else stored.array


def known_number(value: Value) -> float | None:
    data = known_values(value) if value.type.size == 1 else None
    return None if data is None else data.item()


Reader = Callable[[OnnxCall], Results]

READERS = OperatorTable[Reader]()
OPERAND_TYPES: dict[str, frozenset[DType]] = {}
"""What an operator's first operand may be, unless everything is constant."""


def reads(*kinds: str, types: frozenset[DType] = FLOATS) -> Callable[[Reader], Reader]:
    OPERAND_TYPES.update(dict.fromkeys(kinds, types))
    return READERS.reads(*kinds)
