"""As much of OpenCL as it takes to time another library's kernels."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DEVICE_NAME, _ALL_DEVICES, _READ_WRITE_AND_COPY = 0x102B, 0xFFFFFFFF, 0x21
Pointer = ctypes.c_void_p
Size = ctypes.c_size_t


class Queue:
    """A queue on the first device whose name starts `description`."""

    def __init__(self, description: str) -> None:
        self.library = ctypes.CDLL(os.environ.get("OPENCL_DYLIB_PATH", "libOpenCL.so.1"), ctypes.RTLD_GLOBAL)
        platforms = self.listed("clGetPlatformIDs")
        devices = [
            one for own in platforms for one in self.listed("clGetDeviceIDs", own, ctypes.c_uint64(_ALL_DEVICES))
        ]
        self.device = next(device for device in devices if description.startswith(self.name_of(device)))
        self.context = self.create("clCreateContext", None, 1, ctypes.byref(self.device), None, None)
        self.handle = self.create("clCreateCommandQueue", self.context, self.device, ctypes.c_uint64(0))

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.library, function)(*arguments):
            raise RuntimeError(f"{function} failed with {status}")

    def create(self, function: str, *arguments: object) -> Pointer:
        status, creator = ctypes.c_int(), getattr(self.library, function)
        creator.restype = Pointer
        made = creator(*arguments, ctypes.byref(status))
        if status.value:
            raise RuntimeError(f"{function} failed with {status.value}")
        return Pointer(made)

    def listed(self, function: str, *arguments: object) -> list[Pointer]:
        found, count = (Pointer * 16)(), ctypes.c_uint()
        getattr(self.library, function)(*arguments, len(found), found, ctypes.byref(count))
        return [Pointer(one) for one in found[: count.value]]

    def name_of(self, device: Pointer) -> str:
        name = ctypes.create_string_buffer(256)
        self.call("clGetDeviceInfo", device, _DEVICE_NAME, Size(len(name)), name, None)
        return name.value.decode()

    def upload(self, array: NDArray[Any]) -> Pointer:
        flags = ctypes.c_uint64(_READ_WRITE_AND_COPY)
        return self.create("clCreateBuffer", self.context, flags, Size(array.nbytes), Pointer(array.ctypes.data))

    def download(self, buffer: Pointer, like: NDArray[Any]) -> NDArray[Any]:
        array = np.empty_like(like)
        arguments = (Size(0), Size(array.nbytes), Pointer(array.ctypes.data), 0, None, None)
        self.call("clEnqueueReadBuffer", self.handle, buffer, 1, *arguments)
        return array

    def finish(self) -> None:
        self.call("clFinish", self.handle)
