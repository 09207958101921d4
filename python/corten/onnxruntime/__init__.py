"""The inference part of ONNX Runtime's Python API, on Corten.

import corten.onnxruntime as onnxruntime

For a program that you would rather not change, `python -m corten.onnxruntime app.py` redirects its imports, and so
does a call of `install()` before the first of them.
"""

from corten._core import VERSION, onnxruntime_version
from corten.onnxruntime import capi
from corten.onnxruntime._binding import IOBinding
from corten.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from corten.onnxruntime._providers import get_all_providers, get_available_providers, get_device
from corten.onnxruntime._redirect import install
from corten.onnxruntime._session import InferenceSession, ModelMetadata, NodeArg
from corten.onnxruntime._values import OrtValue

__version__ = onnxruntime_version()
"""The release of ONNX Runtime whose API this follows."""

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"Corten {VERSION}"


def _without_effect(*arguments: object, **options: object) -> None:
    """Corten keeps no log, sends no telemetry and loads no vendor's libraries."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _without_effect
set_default_logger_severity = set_default_logger_verbosity = _without_effect


def __getattr__(name: str) -> object:
    raise AttributeError(f"corten.onnxruntime has no {name!r}: it covers only the inference part of ONNX Runtime's API")
