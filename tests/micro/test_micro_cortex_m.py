"""Published models run on an emulated Cortex-M4, and give LiteRT's answers and the host's to the last bit."""

import json
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from flatbuffer_models import REFERENCE, litert
from PIL import Image

import corten
from builders import ROOT, call
from shared_data import shared

CROSS = ROOT / "scripts/cross"
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "cross/thumbv7em-none-eabihf")
INSTRUCTIONS_PER_TICK = 40  # a nanosecond each, on a clock of 25 MHz


@pytest.fixture(scope="module")
def firmware(tmp_path_factory):
    """A copy of the example, so that the checkout's own model and inputs are left alone."""
    shared("tflite")
    folder = tmp_path_factory.mktemp("firmware") / "cortex-m"
    shutil.copytree(ROOT / "examples/cortex-m", folder, ignore=shutil.ignore_patterns("target"))
    manifest = folder / "Cargo.toml"
    manifest.write_text(manifest.read_text().replace("../..", str(ROOT)))
    return folder


def inputs_for(shape):
    """Noise of three strengths, and a photograph or a band of it."""
    rng = np.random.default_rng(0)
    photo = Image.open(shared("photos/chelsea.png")).convert("RGB" if shape[3] == 3 else "L").resize(shape[2:0:-1])
    levels = [np.asarray(photo, int).reshape(shape) - 128, *(rng.integers(-most, most, shape) for most in (8, 40, 128))]
    return [x.astype(np.int8) for x in levels]


def flash_bytes(elf):
    """What the program's segments load."""
    (start,), (size, count) = struct.unpack_from("<I", elf, 28), struct.unpack_from("<HH", elf, 42)
    segments = [struct.unpack_from("<5I", elf, start + number * size) for number in range(count)]
    return sum(length for kind, *_, length in segments if kind == 1)


@pytest.mark.parametrize(("name", "most_flash", "most_ram"), [("tiny_kws_int8", 64, 24), ("tiny_vww_int8", 320, 96)])
def test_the_answers_are_the_hosts(firmware, name, most_flash, most_ram):
    path = shared(f"tflite/{name}.tflite")
    model = corten.load(path, "reference")
    [port] = model.inputs
    inputs = inputs_for([size or 1 for size in port.shape])
    call("convert", path, firmware / "src/model.rs")
    (firmware / "input.bin").write_bytes(b"".join(x.tobytes() for x in inputs))
    run = [CROSS, "cargo", "run", "--quiet", "--release", "--locked", "-Zbuild-std=core"]
    printed = subprocess.run(run, cwd=firmware, stdout=subprocess.PIPE, text=True, check=True, timeout=1200).stdout

    runs = re.findall(r"scores: (.*) in (\d+) ticks", printed)
    on_host = [next(iter(model.run({port.name: x}).values())).ravel().tolist() for x in inputs]
    in_litert = [scores.ravel().tolist() for [scores] in litert(path.read_bytes(), [[x] for x in inputs], REFERENCE)]
    assert [json.loads(scores) for scores, _ in runs] == on_host == in_litert
    assert len(set(map(tuple, on_host))) > 1

    buffer, ram = map(int, re.search(r"memory: (\d+) bytes of buffer, (\d+) in all", printed).groups())
    flash = flash_bytes((TARGET / "release/cortex-m-example").read_bytes())
    print(f"{name}: {flash=} {buffer=} {ram=} instructions={int(runs[0][1]) * INSTRUCTIONS_PER_TICK}")
    assert flash <= most_flash * 1024 and ram <= most_ram * 1024


def test_the_example_passes_clippy(firmware):
    call("convert", shared("tflite/tiny_kws_int8.tflite"), firmware / "src/model.rs")
    clippy = [CROSS, "cargo", "clippy", "--quiet", "--release", "--locked", "-Zbuild-std=core", "--", "-Dwarnings"]
    subprocess.run(clippy, cwd=firmware, check=True, timeout=1200)
