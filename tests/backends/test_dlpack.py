"""Tensors on the host that offer nothing but DLPack."""

import ctypes
import sys

import numpy as np
import pytest

import corten
from builders import echo, normal

pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# Where fields lie in a `DLManagedTensorVersioned`, and their types.
FIELDS = {
    "major": (0, ctypes.c_uint32),
    "data": (32, ctypes.c_uint64),
    "code": (52, ctypes.c_uint8),
    "lanes": (54, ctypes.c_uint16),
    "byte_offset": (72, ctypes.c_uint64),
}


class Foreign:
    """NumPy's capsule, with some fields changed."""

    def __init__(self, array, **changes):
        self.array, self.changes = array, changes

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__(**options)
        for name, value in self.changes.items():
            offset, kind = FIELDS[name]
            kind.from_address(pointer_in(capsule, b"dltensor_versioned") + offset).value = value
        return capsule


class Unversioned(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def echoed(value, dtype="float32"):
    return corten.load(echo(dtype).SerializeToString()).run({"x": value})["y"]


@pytest.mark.parametrize("wrap", [Foreign, Unversioned])
@pytest.mark.parametrize("part", [np.s_[:], np.s_[1:], np.s_[::-1, 1:], np.s_[:0], np.s_[1, 2, ...]])
def test_a_tensor_is_read_and_given_back_once(wrap, part):
    x = normal(3, 4)[part]
    references = sys.getrefcount(x)
    result = echoed(wrap(x))
    assert sys.getrefcount(x) == references
    np.testing.assert_array_equal(result, x, strict=True)
    assert not np.shares_memory(result, x)


def test_flags_offsets_and_types_that_numpy_lacks():
    x = np.uint16([0x3F80, 0xC000])
    x.flags.writeable = False
    assert echoed(Foreign(x, data=x.ctypes.data - 6, byte_offset=6), "uint16").tolist() == x.tolist()
    assert echoed(Foreign(x, code=4), pytest.importorskip("ml_dtypes").bfloat16).tolist() == [1, -2]


@pytest.mark.parametrize(("changes", "words"), [({"major": 2}, "DLPack 2"), ({"lanes": 4}, "of 4 . 32 bits")])
def test_what_cannot_be_read_is_named_and_given_back(changes, words):
    x = normal(4)
    references = sys.getrefcount(x)
    with pytest.raises(corten.InputError, match=words) as caught:
        echoed(Foreign(x, **changes))
    del caught
    assert sys.getrefcount(x) == references


def test_a_product_takes_them_too():
    a = normal(3, 3)
    np.testing.assert_array_equal(corten.gemm(Foreign(a), Foreign(a.T)), corten.gemm(a, a.T))
