"""Matrix products. An array's strides stand for what BLAS calls its layout, leading dimension and offset."""

from __future__ import annotations

from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

from corten._core import NativeBlas
from corten._errors import InputError

# DLPack's numbers for a card's memory and for managed memory.
_ON_CARD = (2, 13)


class _Matrices(NamedTuple):
    buffer: Any
    transposed: bool
    leading: int
    stride: int
    shape: tuple[int, ...]


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    out: Any = None,
    backend: str = "cpu",
    threads: int | None = None,
) -> Any:
    """`alpha * a @ b + beta * c`, for matrices or batches of them, of float32, float64 or float16.

    Slices, transposes and Fortran-ordered arrays are read as they lie. A single matrix serves a whole batch, and `c` is
    broadcast. `out` is a NumPy array that receives the result, and may be `c`. With operands on an NVIDIA card and
    `backend="cuda"`, the result stays there.
    """
    import numpy as np

    if not (isinstance(alpha, Real) and isinstance(beta, Real)):
        raise InputError(f"alpha and beta must be real numbers, not {alpha!r} and {beta!r}")
    if not isinstance(backend, str) or not (threads is None or (isinstance(threads, int) and 0 < threads < 2**32)):
        raise InputError(f"expected a backend's name and a positive number of threads, got {backend!r} and {threads!r}")
    left, right = _matrices("a", a, trans_a), _matrices("b", b, trans_b)
    (*outer, m, k), (*other, depth, n) = left.shape, right.shape
    if k != depth or (outer != other and [1] not in (outer or [1], other or [1])):
        raise InputError(f"cannot multiply matrices of shapes {left.shape} and {right.shape}")
    shape = (*(other if outer in ([], [1]) and other else outer), m, n)
    if out is not None and not (isinstance(out, np.ndarray) and out.shape == shape and out.flags.writeable):
        raise InputError(f"out must be a writable NumPy array of shape {shape}")

    operands = [left, right] if c is None or beta == 0 else [left, right, _addend(c, shape)]
    sizes = (shape[0] if len(shape) == 3 else 1, m, n, k)
    factors = (float(alpha), float(beta) if len(operands) == 3 else 0.0)
    result = _blas(backend, threads).product(sizes, [operand[:4] for operand in operands], factors, len(shape) == 3)
    if out is None:
        return result
    if out.dtype != result.dtype:
        raise InputError(f"the result holds {result.dtype}, but out holds {out.dtype}")
    out[...] = result if isinstance(result, np.ndarray) else result.numpy()
    return out


@lru_cache(maxsize=8)
def _blas(backend: str, threads: int | None) -> NativeBlas:
    return NativeBlas(backend, threads)


def _is_on_card(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _ON_CARD


def _array(name: str, value: Any) -> Any:
    from corten._arrays import as_array

    try:
        return as_array(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as cause:
        raise InputError(f"{name}: cannot make an array of this {type(value).__name__}: {cause}") from cause


def _addend(c: Any, shape: tuple[int, ...]) -> _Matrices:
    """`c` by rows, as the result will lie, with a matrix of its own for each product."""
    import numpy as np

    if not _is_on_card(c):
        c = _array("c", c)
        if c.ndim <= len(shape) and all(
            own in (1, size) for own, size in zip(c.shape[::-1], shape[::-1], strict=False)
        ):
            c = np.ascontiguousarray(np.broadcast_to(c, shape))
    if tuple(c.shape) != shape:
        raise InputError(f"c has shape {tuple(c.shape)}, but the product has shape {shape}")
    return _Matrices(c, False, shape[-1], shape[-2] * shape[-1], shape)


def _matrices(name: str, value: Any, transposed: bool) -> _Matrices:
    import numpy as np

    value = value if _is_on_card(value) else _array(name, value)
    if len(value.shape) not in (2, 3):
        raise InputError(f"{name} must be a matrix or a batch of them, but has shape {tuple(value.shape)}")
    *outer, rows, columns = value.shape
    shape = (*outer, columns, rows) if transposed else (*outer, rows, columns)
    batch = outer[0] if outer else 1
    if isinstance(value, np.ndarray) and value.size and value.flags.aligned and not value.flags.c_contiguous:
        stride, down, across = (step / value.itemsize for step in (0, *value.strides)[-3:])
        stride = stride if batch > 1 else 0
        for flipped, (leading, step, lines, length) in enumerate(
            [(down, across, rows, columns), (across, down, columns, rows)]
        ):
            if step == 1 and leading >= length and stride >= 0 and leading % 1 == stride % 1 == 0:
                span = int((batch - 1) * stride + (lines - 1) * leading + length)
                buffer = np.lib.stride_tricks.as_strided(value, (span,), (value.itemsize,), writeable=False)
                return _Matrices(buffer, bool(transposed) != bool(flipped), int(leading), int(stride), shape)
    # What is not dense already becomes so on its way to the engine.
    return _Matrices(value, bool(transposed), columns, rows * columns if batch > 1 else 0, shape)
