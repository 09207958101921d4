"""Writes the small models that ONNX's node tests and Corten's own tests generate into a folder."""

import seeding  # isort: skip

import numpy as np
import onnx
import pytest

import corten

TESTS = seeding.ROOT / "tests/onnx"


def keep(model):
    if isinstance(model, bytes):
        seeding.keep([model], largest=4096)


def keep_node_cases():
    """The fuzzer cannot guess a valid shape or axis, so short inputs become weights, which it can change."""
    from test_node_cases import CASES

    for case in CASES:
        keep(case.model.SerializeToString())
        for port, value in list(zip(case.model.graph.input, case.data_sets[0][0], strict=False))[1:]:
            if isinstance(value, np.ndarray) and value.size <= 8:
                case.model.graph.initializer.append(onnx.numpy_helper.from_array(value, port.name))
        keep(case.model.SerializeToString())


def keep_tested_models():
    load = corten.load
    corten.load = lambda model, **options: keep(model) or load(model, **options)
    files = [TESTS / f"test_{name}.py" for name in ("contrib", "control_flow", "onnx_files", "operators")]
    pytest.main(["--quiet", "-k", "not damaged and not download", *map(str, files)])


keep_tested_models()
keep_node_cases()
