"""The published TFLite models that are at hand, and inputs for them."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

DATA = Path(os.environ.get("CORTEN_TEST_DATA", "missing"))
MODELS = sorted(
    [*DATA.glob("tflite/*.tflite"), *Path(os.environ.get("CORTEN_TFLITE_MODELS", "missing")).rglob("*.tflite")]
)


def sample(port, rng):
    """A photo for an image, and otherwise noise."""
    shape = [size or 1 for size in port.shape]
    if len(shape) == 4 and shape[3] == 3 and DATA.exists():
        levels = np.asarray(Image.open(DATA / "photos/chelsea.png").convert("RGB").resize(shape[2:0:-1]))[None]
    else:
        levels = rng.integers(0, 256, shape)
    if port.dtype.kind == "f":
        return (levels / 255).astype(port.dtype)
    info = np.iinfo(port.dtype)
    return (levels.astype(np.int64) * (info.max - info.min) // 255 + info.min).astype(port.dtype)
