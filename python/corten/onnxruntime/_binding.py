"""Inputs and outputs that are named once and used by many runs."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike, NDArray

from corten.onnxruntime._errors import InvalidArgument
from corten.onnxruntime._options import RunOptions
from corten.onnxruntime._values import OrtValue, array_at, check_is_host

if TYPE_CHECKING:
    from corten.onnxruntime._session import InferenceSession


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._inputs: dict[str, Any] = {}
        # With None, each run makes a new value.
        self._outputs: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue._content

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        check_is_host(device_type)
        self._inputs[name] = array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_is_host(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise InvalidArgument("an output with a buffer needs its element_type and shape too")
        else:
            self._outputs[name] = OrtValue(array_at(buffer_ptr, element_type, shape))

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """A run has finished when it returns."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[OrtValue]:
        return [given or self._results.get(name, OrtValue(None)) for name, given in self._outputs.items()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [deepcopy(value._content) for value in self.get_outputs()]

    def _run(self, session: InferenceSession, options: RunOptions | None) -> None:
        if not self._outputs:
            raise InvalidArgument("no output is bound")
        results = session._run(list(self._outputs), self._inputs, options)
        for (name, given), result in zip(self._outputs.items(), results, strict=True):
            if given is None:
                self._results[name] = OrtValue(result)
            else:
                given.update_inplace(result)
