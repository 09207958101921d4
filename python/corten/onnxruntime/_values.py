"""OrtValue, which here is a NumPy array on the host."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from corten._arrays import dtype_named
from corten.onnxruntime._errors import InvalidArgument, Unimplemented

# NumPy's names, by ONNX's numbers.
_TYPES = {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool"}
_TYPES |= {10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16"}


def type_name(dtype: str) -> str:
    name = {"float32": "float", "float64": "double"}.get(dtype, dtype.replace("_", ""))
    return f"tensor({name})"


def check_is_host(device_type: str) -> None:
    if device_type != "cpu":
        raise Unimplemented(
            f'values must be on the "cpu", not on "{device_type}"; corten.load takes GPU tensors by DLPack'
        )


def _dtype(element_type: DTypeLike | int) -> np.dtype[Any]:
    if not isinstance(element_type, int):
        return np.dtype(element_type)
    if element_type not in _TYPES:
        raise Unimplemented(f"values of ONNX's element type {element_type} are not supported")
    return dtype_named(_TYPES[element_type])


def array_at(pointer: int, element_type: DTypeLike | int, shape: Sequence[int]) -> NDArray[Any]:
    """An array over the caller's own memory."""
    dtype = _dtype(element_type)
    size = dtype.itemsize * int(np.prod(shape, dtype=np.int64))
    if min(shape, default=0) < 0 or (size and not pointer):
        raise InvalidArgument(f"there is no array of shape {list(shape)} at address {pointer}")
    memory: Any = (ctypes.c_byte * size).from_address(pointer) if size else bytearray()
    return np.frombuffer(memory, dtype).reshape(shape)


class OrtValue:
    """A tensor; or, as a result, a sequence's list of arrays or an absent optional's None."""

    def __init__(self, content: Any) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: NDArray[Any], device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        check_is_host(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: DTypeLike | int, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    def numpy(self) -> NDArray[Any]:
        if not isinstance(self._content, np.ndarray):
            raise InvalidArgument("the value is not a tensor")
        return self._content

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        own, new = self.numpy(), np.asarray(data)
        if (own.dtype, own.shape) != (new.dtype, new.shape):
            raise InvalidArgument(f"a value of {own.dtype} {own.shape} cannot hold {new.dtype} {new.shape}")
        own[...] = new

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return type_name(self.numpy().dtype.name)

    def element_type(self) -> int:
        return {name: number for number, name in _TYPES.items()}.get(self.numpy().dtype.name, 0)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False
