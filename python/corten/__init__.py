"""Corten opens a neural network as it was published, and runs it fast.

model = corten.load("model.onnx")
results = model.run({"image": array})
"""

from corten import chess, tools
from corten._core import VERSION, Cancel, DeviceArray, backends
from corten._delegate import delegate_path
from corten._errors import (
    BackendError,
    CancelledError,
    Error,
    FileError,
    InputError,
    ModelError,
    OutOfMemoryError,
    TimedOutError,
    UnsupportedError,
)
from corten._gemm import gemm
from corten._model import Model, Port, Step, load

__version__ = VERSION

__all__ = [
    "BackendError",
    "Cancel",
    "CancelledError",
    "DeviceArray",
    "Error",
    "FileError",
    "InputError",
    "Model",
    "ModelError",
    "OutOfMemoryError",
    "Port",
    "Step",
    "TimedOutError",
    "UnsupportedError",
    "backends",
    "chess",
    "delegate_path",
    "gemm",
    "load",
    "tools",
]

del VERSION
