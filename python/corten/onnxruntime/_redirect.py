"""Makes `import onnxruntime` give this package. No file of the real one is touched."""

import os
import pkgutil
import sys

from corten.onnxruntime import capi

FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_path")
"""Holds a module called `onnxruntime` that calls `take_over`. Child processes inherit a path, but no modules."""

_INTERNALS = ["_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]


def install() -> None:
    """Redirects `import onnxruntime` in this process, and in those that `multiprocessing` starts."""
    if "onnxruntime" not in sys.modules:
        sys.path.insert(0, FOLDER)
        take_over()
    elif sys.modules["onnxruntime"] is not sys.modules["corten.onnxruntime"]:
        raise RuntimeError("the real onnxruntime is already imported: call install() before anything imports it")


def take_over() -> None:
    own = sys.modules["onnxruntime"] = sys.modules["corten.onnxruntime"]
    sys.modules["onnxruntime.capi"] = capi
    for name in _INTERNALS:
        sys.modules[f"onnxruntime.capi.{name}"] = vars(capi)[name] = capi.onnxruntime_pybind11_state
    # The real package's tools that are written in Python, such as its quantiser, stay within reach.
    own.__path__ = pkgutil.extend_path(own.__path__, "onnxruntime")
