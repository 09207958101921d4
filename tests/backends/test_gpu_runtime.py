"""What surrounds the kernels: errors, the cache, threads and the tuner."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import LAYERS
from nets import GPUS, Net, assert_alike, build, check

import corten

on_each_gpu = pytest.mark.parametrize("backend", GPUS)


def test_a_missing_card_is_named():
    model, _ = build(LAYERS["linear-odd"])
    with pytest.raises(corten.BackendError, match=r"cuda:99.*driver"):
        corten.load(model, "cuda:99")
    with pytest.raises(corten.BackendError, match="needs a number"):
        corten.load(model, "cuda:first")


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("attention-plain", ["input", "matmul", "attention", "view"]),
        ("squeeze_and_excite", ["view", "matmul", "matmul", "depthwise", "gate", "map", "view"]),
    ],
)
def test_layers_fuse_into_few_kernels(name, kernels):
    steps = corten.load(build(LAYERS[name])[0], "ptx:90", precision="f16").steps()
    assert [step.description.split()[0] for step in steps] == kernels


@on_each_gpu
def test_a_bad_index_fails_only_its_own_run(backend):
    net = Net()
    table = net.normal(10, 4)
    model = corten.load(net.finish(net.Gather(table, net.given(np.arange(3)))), backend)
    for index in (10, -11, 2**40):
        with pytest.raises(corten.InputError, match=f"index {index} is outside an axis of size 10"):
            model.run({"input0": np.array([0, index, 1])})
        np.testing.assert_array_equal(*model.run(net.feeds).values(), table[:3])


@on_each_gpu
def test_a_tensor_that_is_too_large_is_refused(backend):
    net = Net()
    x = net.given(net.normal(5), ["n"])
    model = corten.load(net.finish(net.Add(net.Unsqueeze(x, [1]), x)), backend)
    with pytest.raises((corten.UnsupportedError, corten.OutOfMemoryError)):
        model.run({"input0": net.normal(50_000)})
    np.testing.assert_array_equal(*model.run(net.feeds).values(), np.add.outer(*[net.feeds["input0"]] * 2))


@on_each_gpu
def test_an_operation_without_a_kernel_needs_a_second_backend(backend):
    net = Net()
    model = net.finish([(net.Exp(net.Neg(net.given(np.linspace(0, 1, 9)))), "float64")])
    with pytest.raises(corten.UnsupportedError, match="add cpu"):
        corten.load(model, backend)
    check(model, net.feeds, [backend, "cpu"])


@on_each_gpu
def test_cached_kernels_are_reused_and_damaged_ones_rebuilt(backend, cache):
    model, feeds = build(LAYERS["norms-short"])
    check(model, feeds, backend)
    written = {path: path.stat().st_mtime_ns for path in cache.glob("kernels/*")}
    check(model, feeds, backend)
    assert written == {path: path.stat().st_mtime_ns for path in cache.glob("kernels/*")}

    cut, flipped, *_ = written
    cut.write_bytes(cut.read_bytes()[:20])
    damaged = flipped.read_bytes()[:-200] + bytes(range(200))
    flipped.write_bytes(damaged)
    check(model, feeds, backend)
    assert cut.stat().st_size > 20
    assert flipped.read_bytes() != damaged


@on_each_gpu
def test_a_cache_that_cannot_be_written_is_done_without(backend, cache):
    cache.write_text("a file, where a folder should be")
    check(*build(LAYERS["norms-short"]), backend)


@on_each_gpu
def test_threads_share_a_model(backend):
    model, feeds = build(LAYERS["linear-odd"])
    loaded, reference = corten.load(model, backend), corten.load(model, "reference")
    calls = [{name: array + shift for name, array in feeds.items()} for shift in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for results, call in zip(pool.map(loaded.run, calls), calls, strict=True):
            assert_alike(results, reference.run(call))


@on_each_gpu
@pytest.mark.parametrize("name", ["linear-deep", "conv-padded", "squeeze_and_excite", "attention-tail"])
def test_every_tiling_that_the_tuner_tries_is_right(name, backend, tmp_path, cache):
    model, feeds = build(LAYERS[name])
    (tmp_path / "model.onnx").write_bytes(model)
    options = ["--backend", backend, "--precision", "f16", "--seconds", "3", "--json"]
    command = [sys.executable, "-m", "corten", "tune", tmp_path / "model.onnx", *options]
    # Python's copy of the environment: a loaded driver may have changed the process's own, and with it the devices.
    done = subprocess.run(command, capture_output=True, env=os.environ)
    assert done.returncode == 0, done.stderr.decode()
    report = json.loads(done.stdout)
    assert report["rejected_rounds"] == 0
    assert 0 < report["after_ms"] <= report["before_ms"]

    assert len(list(cache.glob("tuning/*"))) == len(report["kernels"])
    compiled = set(cache.glob("kernels/*"))
    check(model, feeds, backend, "f16")
    assert set(cache.glob("kernels/*")) == compiled
