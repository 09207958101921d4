"""What surrounds the kernels: opening a device, fusion and the tuner."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from cases import LAYERS
from nets import Net, build, check, on_each_gpu

import corten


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
def test_an_operation_without_a_kernel_needs_a_second_backend(backend):
    net = Net()
    model = net.finish([(net.Exp(net.Neg(net.given(np.linspace(0, 1, 9)))), "float64")])
    with pytest.raises(corten.UnsupportedError, match="add cpu"):
        corten.load(model, backend)
    check(model, net.feeds, [backend, "cpu"])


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
