"""An aarch64 build on emulated cores, against this machine's answers. scripts/test-arm builds it and runs these."""

import io
import os
import re
import subprocess

import numpy as np
import pytest
from published import DATA, sample

import corten
from builders import EXAMPLE

PUBLISHED = [
    "mobilenet_v1_025_128_uint8",
    "mobilenet_v2_224_int8",
    "tiny_kws_dynrange",
    "tiny_kws_int8",
    "tiny_resnet8_f32",
    "tiny_resnet8_int8",
    "tiny_vww_int8",
    "tflm_dtln_lstm_int8",
    "tflm_mnist_lstm_f32",
]
MODELS = [EXAMPLE / "model.onnx", *(DATA / f"tflite/{name}.tflite" for name in PUBLISHED)]
# The instruction with which each core should multiply bytes, as its fixed bits and their mask.
CORES = {
    "cortex-a53": (0x0F402000, 0xFFC0F400),  # smlal by lane
    "neoverse-n1": (0x4F80E000, 0xFFC0F400),  # sdot by lane
    "max": (0x4E80A400, 0xFFE0FC00),  # smmla
}


def both_answers(path, core, *options):
    if not path.exists():
        pytest.skip("CORTEN_TEST_DATA is not set")
    model = corten.load(path)
    (port,) = model.inputs
    shape = [size if isinstance(size, int) else 1 for size in port.shape]
    feed = sample(port._replace(shape=shape), np.random.default_rng(0))
    command = ["qemu-aarch64", "-cpu", core, *options, os.environ["CORTEN_ARM_EXAMPLE"], path]
    printed = io.BytesIO(subprocess.check_output(command, input=feed.tobytes(), timeout=120))
    expected = model.run({port.name: feed}).values()
    return [(np.frombuffer(printed.read(wanted.nbytes), wanted.dtype), wanted.ravel()) for wanted in expected]


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_agrees_with_this_machine(path, core):
    for got, wanted in both_answers(path, core):
        allowed = 1e-5 * np.abs(wanted).max() if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, wanted, rtol=0, atol=allowed, strict=True)


@pytest.mark.parametrize("core", CORES)
def test_each_core_uses_its_best_instruction(core, tmp_path):
    both_answers(DATA / "tflite/tiny_kws_int8.tflite", core, "-d", "in_asm", "-D", tmp_path / "log")
    executed = [int(word, 16) for word in re.findall(r"^0x\w+: +(\w{8}) ", (tmp_path / "log").read_text(), re.M)]
    assert [name for name, (bits, mask) in CORES.items() if any(word & mask == bits for word in executed)] == [core]
