"""Matrix products against NumPy's in float64, and the search for their kernels."""

import ctypes
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nets import BACKENDS, GPUS

import corten
from builders import call, normal
from opencl import Queue, Size

on_each = pytest.mark.parametrize("backend", BACKENDS)
TOLERANCE = {"float16": 1e-3, "float32": 2e-6, "float64": 1e-14}


def assert_near(result, expected, dtype="float32"):
    assert (result.shape, result.dtype) == (expected.shape, dtype)
    np.testing.assert_allclose(result, expected, 0, TOLERANCE[dtype] * np.abs(expected).max(initial=0))


def wide(array):
    return array.astype(np.float64)


def tune(*arguments, status=0):
    # Python's copy of the environment: a loaded driver may have changed the process's own.
    done = call("tune", "gemm", *arguments, "--json", status=status, env=os.environ)
    return done.stderr.decode() if status else json.loads(done.stdout)


@on_each
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_types_and_factors(dtype, backend):
    a, b, c = (normal(*shape, seed=seed).astype(dtype) for seed, shape in enumerate([(70, 96), (96, 40), (70, 40)]))
    for alpha, beta in [(0.1, -3), (2, 0.7)]:
        result = corten.gemm(a, b, c, alpha=alpha, beta=beta, backend=backend)
        assert_near(result, alpha * wide(a) @ b + beta * wide(c), dtype)


@on_each
@pytest.mark.parametrize(
    ("left", "right"),
    [
        (np.s_[3:38, 5:50], np.s_[1:46, 2:53]),
        (np.s_[4:44, 8:40], np.s_[:32, 12:]),
        (np.s_[:1, :], np.s_[:, :]),
        (np.s_[::-2, ::3], np.s_[:20, 7:8]),
    ],
    ids=["odd", "aligned", "row", "backwards"],
)
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_views_are_read_as_they_lie(left, right, orders, backend):
    a, b = np.asarray(normal(60, 60), order=orders[0])[left], np.asarray(normal(60, 60, seed=1), order=orders[1])[right]
    assert_near(corten.gemm(a, b, backend=backend), wide(a) @ b)
    assert_near(corten.gemm(a.T, b.T, trans_a=True, trans_b=True, backend=backend), wide(a) @ b)


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name.startswith("cuda")])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2200, 520), (520, 2312)),
        ((1001, 1203), (1203, 1099)),
        ((136, 4104), (4104, 72)),
        ((20, 264, 328), (20, 328, 200)),
        ((20, 264, 328), (328, 203)),
    ],
    ids=["large", "odd", "deep", "batch", "shared"],
)
def test_halves_on_tensor_cores(left, right, orders, backend):
    def matrices(shape, order, seed):
        x = normal(*shape, seed=seed).astype(np.float16)
        return x if order == "C" else np.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2)

    a, b = matrices(left, orders[0], 0), matrices(right, orders[1], 1)
    c = matrices((*left[:-1], right[-1]), "C", 2)
    assert_near(corten.gemm(a, b, c, alpha=0.5, beta=-2, backend=backend), 0.5 * wide(a) @ b - 2 * wide(c), "float16")


@on_each
def test_batches_broadcast_and_out_may_be_c(backend):
    a, b, whole = normal(5, 9, 30)[::2], normal(30, 6, seed=1), normal(3, 9, 10, seed=2)
    expected = wide(whole)
    expected[..., 2:8] += wide(a) @ b
    corten.gemm(a, b, whole[..., 2:8], out=whole[..., 2:8], backend=backend)
    assert_near(whole, expected)
    assert_near(corten.gemm(a[0], b[None], b[0], backend=backend), (wide(a[0]) @ b + b[0])[None])


@on_each
def test_a_long_sum_repeats_bit_for_bit(backend):
    a, b = normal(6, 40_001), normal(40_001, 3, seed=1)
    first = corten.gemm(a, b, backend=backend)
    np.testing.assert_allclose(first, wide(a) @ b, atol=5e-3)
    for _ in range(3):
        np.testing.assert_array_equal(corten.gemm(a, b, backend=backend), first)


@on_each
def test_threads_meet_a_new_kernel_together(backend):
    a, b = normal(22, 14), normal(14, 26, seed=1)
    with ThreadPoolExecutor(4) as pool:
        for alpha, result in enumerate(
            pool.map(lambda alpha: corten.gemm(a, b, alpha=alpha, backend=backend), range(8))
        ):
            assert_near(result, alpha * wide(a) @ b)


@on_each
def test_what_a_factor_of_zero_multiplies_is_not_read(backend):
    a, nan = normal(4, 4), np.full((4, 4), np.nan, np.float32)
    assert_near(corten.gemm(a, a, nan, beta=0, backend=backend), wide(a) @ a)
    assert_near(corten.gemm(nan, nan, a, alpha=0, beta=2, backend=backend), 2 * wide(a))
    assert_near(corten.gemm(a[:, :0], a[:0], backend=backend), np.zeros((4, 4)))
    assert corten.gemm(a[:0], a, backend=backend).shape == (0, 4)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((normal(2, 3), normal(2, 3)), {}, r"shapes \(2, 3\) and \(2, 3\)"),
        ((normal(2, 2, 3), normal(3, 3, 3)), {}, "cannot multiply"),
        ((normal(3), normal(3, 3)), {}, "a must be a matrix"),
        ((normal(2, 3), np.ones((3, 3))), {}, "float32, but B holds float64"),
        ((np.eye(2, dtype=int), np.eye(2, dtype=int)), {}, "hold int64"),
        ((normal(2, 3), normal(3, 3), normal(3, 3)), {}, "c has shape"),
        ((normal(2, 3), normal(3, 3)), {"out": np.ones((2, 3))}, "out holds float64"),
        ((normal(2, 3), normal(3, 3)), {"alpha": "2"}, "real numbers"),
    ],
)
def test_bad_operands_are_named(arguments, options, message):
    with pytest.raises(corten.InputError, match=message):
        corten.gemm(*arguments, **options)


@pytest.mark.parametrize("backend", GPUS)
def test_a_search_finds_only_right_kernels_and_its_results_travel(backend, tmp_path, monkeypatch):
    file = tmp_path / "results.json"
    (found,) = tune("70x36x900:TN", "-b", backend, "--seconds", 4, "--export", file)["shapes"]
    assert (found["wrong"], found["failed"]) == (0, 0)
    assert found["after"]["microseconds"] <= found["before"]["microseconds"]
    (record,) = json.loads(file.read_text())
    assert found["after"]["kernel"] == {"tiling": record["tiling"], "parts": record["parts"]}

    # No estimate would choose this.
    record["parts"] = 7
    file.write_text(json.dumps([record]))
    monkeypatch.setenv("CORTEN_CACHE", str(tmp_path / "elsewhere"))
    assert tune("-b", backend, "--import", file)["imported"] == 1
    near, far = tune("81x33x1000:TN", "70x36x90:TN", "-b", backend, "--seconds", 0)["shapes"]
    assert near["after"]["kernel"] == {"tiling": record["tiling"], "parts": 7}
    assert far["after"]["kernel"]["parts"] != 7

    record["tiling"]["plain"]["grid"] = [3, 0]
    file.write_text(json.dumps([record]))
    assert "result 1 is a kernel that this device cannot run" in tune("-b", backend, "--import", file, status=1)


@pytest.mark.parametrize("backend", [name for name in GPUS if name.startswith("opencl")])
@pytest.mark.parametrize(("layout", "order", "dtype"), [("row", "C", "float32"), ("column", "F", "float64")])
def test_the_printed_kernel_stands_alone(layout, order, dtype, backend):
    report = tune("13x6x5000:NT", "-b", backend, "--layout", layout, "--dtype", dtype, "--seconds", 0, "--print")
    source, queue = report["shapes"][0]["source"], Queue(report["device"])
    a, b, c = (np.asarray(normal(*shape), dtype, order) for shape in [(13, 5000), (6, 5000), (13, 6)])
    text = ctypes.c_char_p(source["text"].encode())
    program = queue.create("clCreateProgramWithSource", queue.context, 1, ctypes.byref(text), None)
    queue.call("clBuildProgram", program, 0, None, None, None, None)
    buffers = [queue.upload(array) for array in (a, b, c, np.zeros(source["workspace_bytes"] + 1, np.uint8))]
    factors = map(np.ctypeslib.as_ctypes_type(dtype), (0.3, -2))
    arguments = [*buffers, *factors]
    for launch in source["launches"]:
        kernel = queue.create("clCreateKernel", program, launch["kernel"].encode())
        for number, argument in enumerate(arguments):
            queue.call("clSetKernelArg", kernel, number, Size(ctypes.sizeof(argument)), ctypes.byref(argument))
        sizes = (ctypes.byref(Size(launch[size])) for size in ("global_size", "local_size"))
        queue.call("clEnqueueNDRangeKernel", queue.handle, kernel, 1, None, *sizes, 0, None, None)
    assert_near(queue.download(buffers[2], c), 0.3 * wide(a) @ b.T - 2 * wide(c), dtype)


def test_wrong_usage_of_the_search_is_named():
    assert "three positive sizes" in tune("64x64", status=2)
    assert "after the colon" in tune("8x8x8:T", status=2)
    assert "is not a GPU" in tune("8x8x8", "-b", "cpu", status=1)
