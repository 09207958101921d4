"""InferenceSession."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import corten
from corten._core import onnxruntime_metadata, port_forms
from corten.onnxruntime import _providers
from corten.onnxruntime._binding import IOBinding
from corten.onnxruntime._errors import Fail, InvalidArgument, Unimplemented, lacking, translated
from corten.onnxruntime._options import RunOptions, SessionOptions
from corten.onnxruntime._providers import ProviderOptions, Providers
from corten.onnxruntime._values import OrtValue, type_name


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A model that Corten has loaded. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
        **kwargs: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"expected a model's path or its bytes, got {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be corten.onnxruntime's SessionOptions, not {type(sess_options)}")
        if kwargs.get("read_config_from_model"):
            raise Unimplemented("Corten does not implement read_config_from_model")
        # Other packages read these private names.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options = sess_options or SessionOptions()
        self._load(providers, provider_options)

    def _load(self, providers: Providers | None, provider_options: Sequence[ProviderOptions] | None) -> None:
        options, chosen = self._sess_options, _providers.choose(providers, provider_options)
        if options.enable_profiling:
            raise Unimplemented("Corten does not implement enable_profiling: use `corten profile`")
        if options.optimized_model_filepath:
            raise Unimplemented("Corten does not implement optimized_model_filepath: use `corten convert`")
        backends = [_providers.backend(name, own) for name, own in chosen.items()]
        if options._entries.get("session.disable_cpu_ep_fallback") == "1":
            backends = backends[:1]
        try:
            origin = self._model_path or self._model_bytes or b""
            self._corten = corten.load(origin, backends, max(options.intra_op_num_threads, 0) or None)
        except corten.Error as error:
            raise translated(error) from None
        self._providers, self._provider_options = list(chosen), chosen

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The outputs that are named, or else all."""
        try:
            results = self._corten.run(input_feed, cancel=run_options._cancel if run_options else None)
        except corten.CancelledError:
            raise Fail("the run options have their terminate flag set") from None
        except corten.Error as error:
            raise translated(error) from None
        try:
            return [results[name] for name in output_names] if output_names else list(results.values())
        except KeyError as name:
            raise InvalidArgument(f"the model has no output {name}; it has {list(results)}") from None

    # A subclass may replace `run` with one that calls the methods below.
    _run = run

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        arrays = {name: value._content for name, value in input_dict_ort_values.items()}
        return [OrtValue(result) for result in self._run(output_names, arrays, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on another thread, which then calls `callback(results, user_data, error_message)`."""

        def work(arrays: Mapping[str, Any]) -> None:
            try:
                results, message = self._run(output_names, arrays, run_options), ""
            except corten.Error as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(self, run_options)

    def get_inputs(self) -> list[NodeArg]:
        return self._describe(self._corten.inputs, port_forms(self._corten)[0])

    def get_outputs(self) -> list[NodeArg]:
        return self._describe(self._corten.outputs, port_forms(self._corten)[1])

    def _describe(self, ports: Sequence[corten.Port], forms: list[tuple[bool, bool]]) -> list[NodeArg]:
        def described(port: corten.Port, is_sequence: bool, is_optional: bool) -> NodeArg:
            name = f"seq({type_name(port.dtype.name)})" if is_sequence else type_name(port.dtype.name)
            sizes = () if is_sequence else port.shape or ()
            shape = [self._sess_options._overrides.get(size, size) if isinstance(size, str) else size for size in sizes]
            return NodeArg(port.name, f"optional({name})" if is_optional else name, shape)

        return [described(port, *form) for port, form in zip(ports, forms, strict=True)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Corten takes all weights as constants."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        (producer, graph, domain, description, graph_description), version, custom = onnxruntime_metadata(self._corten)
        return ModelMetadata(producer, graph, domain, description, graph_description, version, custom)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[ProviderOptions] | None = None
    ) -> None:
        self._load(providers, provider_options)

    def disable_fallback(self) -> None:
        """Corten never retries a failed run on another provider."""

    enable_fallback = disable_fallback

    end_profiling = get_profiling_start_time_ns = lacking("ONNX Runtime's profiler: use `corten profile`")
