"""The node tests that the onnx package generates. Each passes, or is refused for a reason that is listed here."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import corten
from corten import onnx_backend

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = load_model_tests(kind="node")

LACKING = re.compile(
    r"tensors of strings|operator (DequantizePacked|ImageDecoder|TfIdfVectorizer|RegexFullMatch|String\w+"
    r"|ai\.onnx\.ml\.\w+|ai\.onnx\.preview\.training\.\w+)"
)
# These expect the very numbers that NumPy's generator draws.
RANDOM = re.compile(r"test_bernoulli.*|test_training_dropout(_default)?(_mask)?")
# These expect one way of rounding, to less than that rounding's own error. They are held to a looser bound.
ROUNDED = re.compile(r"test_dft_inverse(_opset19)?|test_attention_4d_causal_fp16_expanded")


def as_array(value):
    if isinstance(value, list):
        return [as_array(element) for element in value]
    if value is None:
        return None
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def assert_matches(got, want, case):
    if want is None or isinstance(want, list):
        assert type(got) is type(want)
        for pair in zip(got or [], want or [], strict=True):
            assert_matches(*pair, case)
        return
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if RANDOM.fullmatch(case.name):
        return
    if "float" not in want.dtype.name:
        np.testing.assert_array_equal(got, want)
        return
    # The tolerances of ONNX's own runner.
    rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
    rtol, atol = (2 * rtol, 1e-5) if ROUNDED.fullmatch(case.name) else (rtol, case.atol)
    np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol=rtol, atol=atol)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case):
    try:
        prepared = onnx_backend.prepare(case.model)
    except corten.UnsupportedError as error:
        assert all(LACKING.fullmatch(line.strip()) for line in str(error).splitlines()[1:] or [str(error)]), error
        return
    for inputs, outputs in case.data_sets:
        results = prepared.run([as_array(value) for value in inputs])
        for got, want in zip(results, outputs, strict=True):
            assert_matches(got, as_array(want), case)


def test_at_least_2100_cases_are_held_to_onnxs_own_tolerance():
    strict = [case for case in CASES if not RANDOM.fullmatch(case.name) and not ROUNDED.fullmatch(case.name)]
    assert sum(onnx_backend.is_compatible(case.model) for case in strict) >= 2100
