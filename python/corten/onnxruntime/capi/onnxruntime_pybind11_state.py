"""What programs import from ONNX Runtime's native module."""

# ruff: noqa: F401
from corten.onnxruntime._binding import IOBinding
from corten.onnxruntime._errors import (
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    RuntimeException,
)
from corten.onnxruntime._errors import Unimplemented as NotImplemented
from corten.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from corten.onnxruntime._providers import get_all_providers, get_available_providers, get_device
from corten.onnxruntime._session import InferenceSession, ModelMetadata, NodeArg
from corten.onnxruntime._values import OrtValue
