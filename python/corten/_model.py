"""Loading a model and asking about it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, SupportsIndex

from corten._core import Cancel, NativeModel
from corten._errors import InputError

if TYPE_CHECKING:
    import numpy as np

Shape = tuple[int | str | None, ...]


class Port(NamedTuple):
    """An input or output as the file declares it.

    Each entry of `shape` is a size, the file's name for an open size, or None. `shape` is None if the rank is open.
    `quantization` is the scale and zero point of a quantised port: `real = (stored - zero_point) * scale`.
    """

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None
    quantization: tuple[float, int] | None = None


class Step(NamedTuple):
    """One step of a plan, and the backend that runs it."""

    backend: str
    description: str


class Model(NativeModel):
    """A model that `corten.load` opened. Any number of threads may run it at once."""

    _options: tuple[list[str], int | None, str, str | None]
    _signature: tuple[Model, str] | None = None

    @cached_property
    def inputs(self) -> tuple[Port, ...]:
        """What `run` takes."""
        return _ports(self._inputs())

    @cached_property
    def outputs(self) -> tuple[Port, ...]:
        """What `run` returns, in order."""
        return _ports(self._outputs())

    @property
    def metadata(self) -> dict[str, str]:
        """Facts that the file states about itself, such as its producer."""
        return dict(self._metadata())

    @property
    def operators(self) -> dict[str, int]:
        """How often each of the format's operators occurs."""
        return dict(self._operators())

    def steps(self) -> list[Step]:
        """What the latest call ran, and where. Before the first, it is empty unless all input sizes are fixed."""
        return [Step(*fields) for fields in self._steps()]

    def signature(self, name: str) -> Model:
        """The model as one of its `signatures` calls it. The two share their weights and their state."""
        if not isinstance(name, str):
            raise InputError(f"a signature's name must be a str, not {name!r}")
        model = Model((self, name), self._options)
        model._signature, model._options = (self, name), self._options
        return model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one `.corten` file that holds the model, its weights and the graphs made for its calls so far.

        Every later release can load it. Neither the options nor what a stateful model remembers are saved.
        """
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"expected a path, got {type(path).__name__}")
        self._save(os.fsdecode(path))

    def __reduce__(self) -> tuple[Any, ...]:
        # Signatures that are pickled together go on sharing their state.
        return (Model.signature, self._signature) if self._signature else (load, (self.to_bytes(), *self._options))

    def __repr__(self) -> str:
        inputs, outputs = ([name for name, *_ in ports] for ports in (self._inputs(), self._outputs()))
        return f"<corten.Model {self.format} {inputs} -> {outputs}>"


def load(
    path_or_bytes: str | os.PathLike[str] | bytes | bytearray | memoryview,
    backend: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = "cpu",
    threads: SupportsIndex | None = None,
    precision: Literal["exact", "f16", "bf16"] = "exact",
    memory_limit: SupportsIndex | str | None = None,
    *,
    timeout: float | None = None,
    cancel: Cancel | None = None,
) -> Model:
    """Opens a model, whose format is told from its content.

    `backend` is one of `corten.backends()` or a plug-in's path, or several in order of preference. `threads` defaults
    to CORTEN_THREADS, or else to the physical cores that the process may use. `precision` "exact" computes in the
    model's own types. `memory_limit` is bytes, or a size such as "2GiB"; it defaults to CORTEN_MEMORY_LIMIT, or else to
    what the system can spare. `timeout`, in seconds, and `cancel` stop the loading, and play no part in later calls.
    """
    if not isinstance(path_or_bytes, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputError(f"expected a model's path or its bytes, got {type(path_or_bytes).__name__}")
    names = [backend] if isinstance(backend, str | os.PathLike) else backend
    if not isinstance(names, Sequence) or not all(isinstance(name, str | os.PathLike) for name in names):
        raise InputError(f"backend must be a name or a list of names, not {backend!r}")
    if threads is not None and not (isinstance(threads, SupportsIndex) and 0 < int(threads) < 2**32):
        raise InputError(f"threads must be a positive integer or None, not {threads!r}")
    if not isinstance(precision, str):
        raise InputError(f'precision must be "exact", "f16" or "bf16", not {precision!r}')
    if not isinstance(memory_limit, SupportsIndex | str | None):
        raise InputError(f'memory_limit must be a whole number of bytes or a size such as "2GiB", not {memory_limit!r}')

    origin = os.fsdecode(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else bytes(path_or_bytes)
    backends = [name if isinstance(name, str) else os.path.abspath(name) for name in names]
    limit = None if memory_limit is None else str(memory_limit)
    options = backends, None if threads is None else int(threads), precision, limit
    model = Model(origin, options, timeout, cancel)
    model._options = options
    return model


def _ports(fields: list[tuple[str, str, Shape | None, tuple[float, int] | None]]) -> tuple[Port, ...]:
    from corten._arrays import dtype_named

    return tuple(Port(name, dtype_named(dtype), shape, scaling) for name, dtype, shape, scaling in fields)
