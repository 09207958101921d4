"""The slow paths between NumPy and the engine. Imported on first use, so the command starts without NumPy."""

from __future__ import annotations

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from corten._errors import InputError, OutOfMemoryError, UnsupportedError

if TYPE_CHECKING:
    from numpy.typing import NDArray


def dtype_named(name: str) -> np.dtype[Any]:
    with suppress(TypeError):
        return np.dtype(name)
    try:
        scalar: type[np.generic] = getattr(import_module("ml_dtypes"), name)
    except (ImportError, AttributeError) as cause:
        raise UnsupportedError(f"NumPy has no {name} of its own: pip install --upgrade ml_dtypes") from cause
    return np.dtype(scalar)


def as_array(value: Any) -> NDArray[Any]:
    has_only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
    return np.from_dlpack(value) if has_only_dlpack else np.asarray(value)


def dense(name: str, value: Any, wanted: str | None) -> NDArray[Any]:
    """`value` as an aligned, row-major array in this machine's byte order."""
    try:
        array = as_array(value)
        # Python's own numbers have no width, so they take the input's type if that drops no fraction.
        if wanted and type(value) in (bool, int, float, list, tuple):
            allowed = "b" if wanted == "bool" else "biuf" if "float" in wanted else "biu"
            if array.size == 0 or array.dtype.kind in allowed:
                array = np.asarray(array.tolist(), dtype_named(wanted)).reshape(array.shape)
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        return array if array.flags.c_contiguous and array.flags.aligned else array.copy(order="C")
    except MemoryError as cause:
        raise OutOfMemoryError(f'input "{name}": {cause}') from cause
    except (TypeError, ValueError, OverflowError, RuntimeError, BufferError) as cause:
        raise InputError(f'input "{name}": cannot make an array of this {type(value).__name__}: {cause}') from cause
