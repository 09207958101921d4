"""ONNX Runtime's C API, against the real library."""

import ctypes
import os
import subprocess
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from c_table import Api, Refusal
from onnx_models import appending, described

import corten
from builders import ROOT, echo, save

REAL = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
INVALID_ARGUMENT, NOT_IMPLEMENTED = 2, 9


def test_the_ort_crate_is_told_the_same_by_both_libraries(tmp_path):
    manifest, target = Path(__file__).parent / "ort_client/Cargo.toml", ROOT / "target/ort-client"
    subprocess.run(
        ["cargo", "build", "--quiet", "--locked", "--manifest-path", manifest, "--target-dir", target], check=True
    )
    save(described(), tmp_path / "difference.onnx")
    save(appending(), tmp_path / "sequence.onnx")

    def transcript(library):
        environment = os.environ | {"ORT_DYLIB_PATH": str(library)}
        # On a busy machine, the real library now and then aborts, as on an assertion in its thread pool.
        for _ in range(3 if library == REAL else 1):
            done = subprocess.run(
                target / "debug/ort-client", cwd=tmp_path, env=environment, capture_output=True, timeout=60
            )
            if done.returncode == 0:
                break
        assert done.returncode == 0, done.stderr.decode()
        assert (b"Corten" in done.stderr) == (library != REAL)
        return done.stdout.decode().splitlines()

    assert transcript(corten.delegate_path()) == transcript(REAL)


@pytest.fixture(params=[corten.delegate_path(), REAL], ids=["corten", "real"])
def api(request):
    return Api(request.param)


@pytest.fixture
def ours():
    return Api(corten.delegate_path())


def test_results_go_to_the_callers_memory(api):
    a, b, total = np.float32([[1, 2, 3]]), np.float32([[4, 6, 8]]), np.zeros((1, 3), np.float32)
    api.run(api.session(), {b"a": a, b"b": b}, {b"add": total})
    assert total.tolist() == [[5, 8, 11]]
    with pytest.raises(Refusal):
        api.run(api.session(), {b"a": a, b"b": b}, {b"add": np.zeros((1, 2), np.float32)})


def test_a_value_is_checked_and_described(api):
    array = np.zeros((2, 3), np.float32)
    with pytest.raises(Refusal) as caught:
        api.lend(array, size=6)
    assert caught.value.args[0] == INVALID_ARGUMENT
    value = api.lend(array)
    assert api.get("TensorAt", value, (c_int64 * 2)(1, 2), 2) == array.ctypes.data + 20
    assert api.refusal("TensorAt", value, (c_int64 * 2)(2, 0), 2, byref(c_void_p()))[0] == INVALID_ARGUMENT
    assert api.get("GetTensorShapeElementCount", api.get("GetTensorTypeAndShape", value)) == 6
    assert (api.get("GetTensorSizeInBytes", value), api.get("GetValueType", value, kind=c_int)) == (24, 1)


@pytest.mark.parametrize("dtype", ["uint2", "int2", "float8_e8m0fnu", "float8_e5m2"])
def test_a_type_has_the_real_librarys_number(ours, dtype):
    def number(api):
        model = echo(getattr(ml_dtypes, dtype), [4])
        del model.graph.node[:]
        model.graph.output[0].name = "x"
        info = api.get("CastTypeInfoToTensorInfo", api.get("SessionGetInputTypeInfo", api.session(model), 0))
        return api.get("GetTensorElementType", info, kind=c_int)

    assert number(ours) == number(Api(REAL))


def test_the_default_allocator_reserves(api):
    allocator = api.get("GetAllocatorWithDefaultOptions")
    _, _, free, _, reserve = (c_void_p * 5).from_address(allocator)
    start = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t)(reserve)(allocator, 100)
    assert start
    ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(free)(allocator, start)


def test_an_allocator_that_lacks_its_functions_is_an_error(ours):
    assert b"memory info" in ours.refusal("SessionGetInputName", ours.session(), 0, (c_size_t * 4)(23), c_void_p())[1]


def test_every_size_has_a_name(ours):
    info, names = ours.get("CreateTensorTypeAndShapeInfo"), (c_char_p * 2)()
    ours.call("SetDimensions", info, (c_int64 * 2)(-1, 3), 2)
    ours.call("SetSymbolicDimensions", info, (c_char_p * 1)(b"rows"), 1)
    ours.call("GetSymbolicDimensions", info, names, 2)
    assert list(names) == [b"rows", b""]


def test_a_message_that_cannot_be_printed_does_not_end_the_host():
    code = "from ctypes import *; import sys; base = CDLL(sys.argv[1]).OrtGetApiBase\n"
    code += "base.restype = POINTER(CFUNCTYPE(c_void_p, c_int)); print(base()[0](99))"
    with open("/dev/full", "w") as full:
        assert subprocess.check_output([sys.executable, "-c", code, corten.delegate_path()], stderr=full) == b"None\n"


def test_bound_outputs_are_listed(api):
    binding, text, lengths = api.get("CreateIoBinding", api.session()), c_void_p(), POINTER(c_size_t)()
    for name in [b"add", b"minus", b"add"]:
        api.call("BindOutputToDevice", binding, name, api.get("CreateCpuMemoryInfo", 0, 0))
    count = api.get(
        "GetBoundOutputNames", binding, api.get("GetAllocatorWithDefaultOptions"), byref(text), byref(lengths)
    )
    assert (lengths[:count], ctypes.string_at(text, 8)) == ([3, 5], b"addminus")


def test_a_config_entry_is_read_back(api):
    options, text, size = api.get("CreateSessionOptions"), ctypes.create_string_buffer(8), c_size_t()
    api.call("AddSessionConfigEntry", options, b"key", b"value")
    api.call("GetSessionConfigEntry", options, b"key", None, byref(size))
    api.call("GetSessionConfigEntry", options, b"key", text, byref(size))
    assert (size.value, text.value, api.get("HasSessionConfigEntry", options, b"other", kind=c_int)) == (6, b"value", 0)


@pytest.mark.parametrize("name", ["AddInitializer", "EnableProfiling", "RegisterCustomOpsLibrary_V2", "Graph_GetName"])
def test_a_slot_that_is_not_implemented_says_its_name(ours, name):
    assert ours.refusal(name) == (NOT_IMPLEMENTED, f"Corten does not implement ONNX Runtime's {name}".encode())


def test_other_apis_and_later_versions_are_null(ours):
    assert [ours.raw(f"Get{name}Api", c_void_p, 23) for name in ["Training", "ModelEditor", "Compile"]] == [None] * 3
    assert not ours.library.OrtGetApiBase()[0](99)


def test_what_would_change_results_is_refused(ours):
    options, card = ours.get("CreateSessionOptions"), ours.get("CreateMemoryInfo", b"Cuda", 0, 0, 0)
    assert ours.refusal("SessionOptionsAppendExecutionProvider", options, b"QNN", None, None, 0)[0] == NOT_IMPLEMENTED
    assert ours.refusal("AddSessionConfigEntry", options, b"ep.context_enable", b"1")[0] == NOT_IMPLEMENTED
    assert b"cuda:99" in ours.refusal("SessionOptionsAppendExecutionProvider_CUDA", options, byref(c_int(99)))[1]
    assert b"host" in ours.refusal("CreateTensorWithDataAsOrtValue", card, 64, 4, None, 0, 1, byref(c_void_p()))[1]
    assert ours.refusal("SessionGetInputCount", None, byref(c_size_t()))[0] == INVALID_ARGUMENT


def test_run_options_are_read_back(api):
    options = api.get("CreateRunOptions")
    api.call("RunOptionsSetRunTag", options, b"tag")
    api.call("RunOptionsSetRunLogSeverityLevel", options, 3)
    api.call("RunOptionsSetRunLogVerbosityLevel", options, 1)
    api.call("AddRunConfigEntry", options, b"key", b"value")
    levels = [api.get(f"RunOptionsGetRunLog{name}Level", options, kind=c_int) for name in ["Severity", "Verbosity"]]
    entries = [api.raw("GetRunConfigEntry", c_char_p, options, key) for key in [b"key", b"other"]]
    assert (api.get("RunOptionsGetRunTag", options, kind=c_char_p), levels, entries) == (
        b"tag",
        [3, 1],
        [b"value", None],
    )


def test_memory_is_described_and_allocated(api):
    first, same, other = (api.get("CreateCpuMemoryInfo", 0, kind) for kind in [0, 0, -1])
    assert [api.get("CompareMemoryInfo", first, second, kind=c_int) for second in [same, other]] == [0, -1]
    assert [api.get(f"MemoryInfoGet{name}", other, kind=c_int) for name in ["MemType", "Type"]] == [-1, 0]
    allocator = api.get("GetAllocatorWithDefaultOptions")
    start = api.get("AllocatorAlloc", allocator, 100)
    assert start
    api.call("AllocatorFree", allocator, start)


def test_the_cpu_is_the_last_provider(api):
    names = POINTER(c_char_p)()
    count = api.get("GetAvailableProviders", byref(names), kind=c_int)
    assert names[count - 1] == b"CPUExecutionProvider"
    api.call("ReleaseAvailableProviders", names, count)


def test_cloned_options_keep_their_entries(api):
    options = api.get("CreateSessionOptions")
    api.call("AddSessionConfigEntry", options, b"key", b"value")
    assert api.get("HasSessionConfigEntry", api.get("CloneSessionOptions", options), b"key", kind=c_int) == 1


def test_a_value_is_dense_and_present(api):
    value = api.lend(np.zeros(3, np.float32))
    assert [api.get(name, value, kind=c_int) for name in ["IsSparseTensor", "HasValue"]] == [0, 1]
    assert api.raw("TensorTypeAndShape_HasShape", ctypes.c_bool, api.get("GetTensorTypeAndShape", value))
    assert api.get("SessionGetOverridableInitializerCount", api.session(), kind=c_size_t) == 0


def test_a_binding_is_cleared(api):
    binding, allocator = api.get("CreateIoBinding", api.session()), api.get("GetAllocatorWithDefaultOptions")
    api.call("BindOutputToDevice", binding, b"add", api.get("CreateCpuMemoryInfo", 0, 0))
    for name in ["ClearBoundInputs", "ClearBoundOutputs"]:
        api.raw(name, None, binding)
    assert api.get("GetBoundOutputNames", binding, allocator, byref(c_void_p()), byref(c_void_p()), kind=c_size_t) == 0


def test_the_cuda_providers_card_is_chosen_by_name(ours):
    cuda, keys = ours.get("CreateCUDAProviderOptions"), (c_char_p * 1)(b"device_id")
    assert b"not a number" in ours.refusal("UpdateCUDAProviderOptions", cuda, keys, (c_char_p * 1)(b"x"), 1)[1]
    ours.call("UpdateCUDAProviderOptions", cuda, keys, (c_char_p * 1)(b"99"), 1)
    options = ours.get("CreateSessionOptions")
    assert b"cuda:99" in ours.refusal("SessionOptionsAppendExecutionProvider_CUDA_V2", options, cuda)[1]
