"""What the scripts in `seeds` share. Importing it puts the tests' model writers on the path."""

import hashlib
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path += [
    str(ROOT / name) for name in ("tests", "tests/armnn", "tests/onnx", "tests/paddle", "tests/tflite", "bench")
]


def keep(inputs, largest=1 << 14):
    """Writes them into the folder that the command line names. Long ones would slow the fuzzer down."""
    for content in inputs:
        if len(content) <= largest:
            Path(sys.argv[1], hashlib.sha1(content).hexdigest()).write_bytes(content)
