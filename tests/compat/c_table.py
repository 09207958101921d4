"""Calls the functions in the table of ONNX Runtime's C API by name."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p

import pytest
from onnx_models import described

from builders import ROOT

SLOTS = (ROOT / "crates/corten-compat/src/onnxruntime/slots.txt").read_text().split()


class Refusal(Exception):
    """Its arguments are a status's code and message."""


class Api:
    def __init__(self, library):
        self.library = ctypes.CDLL(library)
        self.library.OrtGetApiBase.restype = POINTER(ctypes.CFUNCTYPE(POINTER(c_void_p), ctypes.c_uint32))
        self.table = self.library.OrtGetApiBase()[0](23)

    def raw(self, name, result, *arguments):
        function = ctypes.CFUNCTYPE(result)(self.table[SLOTS.index(name)])
        return function(*(c_size_t(value) if isinstance(value, int) else value for value in arguments))

    def call(self, name, *arguments):
        if status := self.raw(name, c_void_p, *arguments):
            refusal = Refusal(self.raw("GetErrorCode", c_int, status), self.raw("GetErrorMessage", c_char_p, status))
            self.raw("ReleaseStatus", None, status)
            raise refusal

    def get(self, name, *arguments, kind=c_size_t):
        self.call(name, *arguments, byref(result := kind()))
        return result.value

    def refusal(self, name, *arguments):
        with pytest.raises(Refusal) as caught:
            self.call(name, *arguments)
        return caught.value.args

    def session(self, model=None):
        content, options = (model or described()).SerializeToString(), self.get("CreateSessionOptions")
        self.call("SetIntraOpNumThreads", options, 1)
        return self.get("CreateSessionFromArray", self.get("CreateEnv", 4, b"test"), content, len(content), options)

    def lend(self, array, size=None):
        place, shape = self.get("CreateCpuMemoryInfo", 0, 0), (c_int64 * array.ndim)(*array.shape)
        return self.get(
            "CreateTensorWithDataAsOrtValue", place, array.ctypes.data, size or array.nbytes, shape, array.ndim, 1
        )

    def run(self, session, inputs, outputs):
        def listed(values):
            return (c_char_p * len(values))(*values), (c_void_p * len(values))(*map(self.lend, values.values()))

        names, results = listed(outputs)
        self.call("Run", session, None, *listed(inputs), len(inputs), names, len(outputs), results)
