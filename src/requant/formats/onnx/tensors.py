"""ONNX's element types, and the values of its stored tensors."""

import math
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from requant.formats.importer import DeclinedError, ElementType
from requant.ir import Array, DType, TensorType
from requant.support.errors import ModelError
from requant.support.limits import MAX_FILE_BYTES

_ELEMENTS: dict[int, ElementType] = {
    TensorProto.FLOAT: ElementType(DType.FLOAT32, 32),
    TensorProto.FLOAT16: ElementType(DType.FLOAT32, 16),
    TensorProto.DOUBLE: ElementType(DType.FLOAT32, 64),
    TensorProto.BOOL: ElementType(DType.BOOL, 8),
    TensorProto.INT4: ElementType(DType.INT8, 4),
    TensorProto.UINT4: ElementType(DType.UINT8, 4),
    TensorProto.INT8: ElementType(DType.INT8, 8),
    TensorProto.UINT8: ElementType(DType.UINT8, 8),
    TensorProto.INT16: ElementType(DType.INT16, 16),
    TensorProto.UINT16: ElementType(DType.UINT16, 16),
    TensorProto.INT32: ElementType(DType.INT32, 32),
    TensorProto.INT64: ElementType(DType.INT64, 64),
}


def element(code: int) -> ElementType:
    if code not in _ELEMENTS:
        names = {number: name.lower() for name, number in TensorProto.DataType.items()}
        raise DeclinedError(f"the type {names.get(code, code)} is not supported")
    return _ELEMENTS[code]


def type_code(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype.numpy)


class TensorStore:
    """Decodes stored tensors, from the model's file or from files in its folder."""

    def __init__(self, model_path: Path) -> None:
        self._path = model_path
        self._external_bytes = 0
        self._initializers: dict[str, Array] = {}

    def initializer(self, tensor: TensorProto) -> Array:
        """The values of one of the main graph's initializers, decoded only once."""
        if tensor.name not in self._initializers:
            self._initializers[tensor.name] = self.decode(tensor)
        return self._initializers[tensor.name]

    def decode(self, tensor: TensorProto) -> Array:
        dtype, bits = element(tensor.data_type)
        if flaw := TensorType(dtype, tuple(tensor.dims)).flaw():
            raise _damaged(tensor, flaw)
        if tensor.data_location == TensorProto.EXTERNAL:
            data = self._external(tensor, -(-math.prod(tensor.dims) * bits // 8))
            tensor = TensorProto(
                name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=data
            )
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                return numpy_helper.to_array(tensor).astype(dtype.numpy, copy=False)
        except (ValueError, TypeError):
            raise _damaged(tensor, f"its data do not fit its shape {list(tensor.dims)}") from None

    def _external(self, tensor: TensorProto, size: int) -> bytes:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = fields.get("location", ""), fields.get("offset", "0")
        try:
            file = self._inside_folder(tensor, location)
            if not offset.isdecimal() or int(offset) + size > file.stat().st_size:
                raise _damaged(tensor, f"its data lie beyond the end of {location}")
            if int(fields.get("length", size)) not in (0, size):
                raise _damaged(tensor, f"its length in {location} does not fit its shape")
            self._external_bytes += size
            if self._external_bytes > 4 * MAX_FILE_BYTES:
                raise ModelError("its external data are over the limit of 8 GB. Split the model.")
            with file.open("rb") as stream:
                stream.seek(int(offset))
                return stream.read(size)
        except (OSError, ValueError, RuntimeError):
            raise ModelError(
                f"{tensor.name}: cannot read its data from {location!r}. "
                "Put that file beside the model."
            ) from None

    def _inside_folder(self, tensor: TensorProto, location: str) -> Path:
        # A model hub's cache links the model and its data to two files in one other folder.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        file = (folders[0] / location).resolve()
        if not any(map(file.is_relative_to, folders)):
            raise ModelError(
                f"{tensor.name}: its data are in {location!r}, outside the model's folder. "
                "Save the model with its data beside it."
            )
        if not file.is_file():
            raise FileNotFoundError(file)
        return file


def _damaged(tensor: TensorProto, cause: str) -> ModelError:
    return ModelError(f"{tensor.name or 'a constant'}: {cause}. Export the model again.")
