"""ONNX Runtime's CUDA provider and Arm NN's GpuAcc, on a machine that has such a device."""

from ctypes import byref, c_int

import numpy as np
import pytest
from c_table import Api
from delegation import WHOLE, delegated
from flatbuffer_models import invoke, litert, serialize
from onnx_models import described
from small_graphs import single, vector

import corten
import corten.onnxruntime as ort
from builders import assert_close

A, B = np.float32([[1, 2, 3]]), np.float32([[4, 6, 8]])
needs_cuda = pytest.mark.skipif("cuda" not in corten.backends(), reason="there is no NVIDIA card")


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """Only a GPU leaves any."""
    monkeypatch.setenv("CORTEN_CACHE", str(tmp_path))
    return lambda: list(tmp_path.glob("kernels/*"))


@needs_cuda
def test_the_cuda_provider_in_python(kernels):
    providers = [("CUDAExecutionProvider", {"device_id": 0, "cudnn_conv_algo_search": "HEURISTIC"})]
    session = ort.InferenceSession(described().SerializeToString(), providers=providers)
    assert session.get_providers() == ort.get_available_providers() == ["CUDAExecutionProvider", "CPUExecutionProvider"]
    np.testing.assert_equal(session.run(["add", "minus"], {"a": A, "b": B}), [A + B, A - B])
    assert kernels()


@needs_cuda
def test_the_cuda_provider_in_c(kernels):
    api, content, total = Api(corten.delegate_path()), described().SerializeToString(), np.zeros_like(A)
    options = api.get("CreateSessionOptions")
    api.call("SessionOptionsAppendExecutionProvider_CUDA", options, byref(c_int(0)))
    session = api.get("CreateSessionFromArray", api.get("CreateEnv", 4, b"test"), content, len(content), options)
    api.run(session, {b"a": A, b"b": B}, {b"add": total})
    np.testing.assert_equal(total, A + B)
    assert kernels()


@pytest.mark.skipif(set(corten.backends()) <= {"cpu", "reference"}, reason="there is no GPU")
def test_the_delegate_on_gpu_acc(kernels):
    content, calls = serialize(single("TANH", vector())), [[vector().data]]
    (got,) = invoke(delegated(content, WHOLE | {"backends": "GpuAcc"}), calls)
    assert_close(got, litert(content, calls)[0])
    assert kernels()
