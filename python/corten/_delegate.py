"""The library that other programs load."""

import os

from corten import _core


def delegate_path() -> str:
    """The path of Corten's TFLite delegate, for `load_delegate`. The same library exports `OrtGetApiBase`."""
    return os.path.abspath(_core.__file__)
