"""The example runs on a Ray instance of its own, and gives the answers of one model in this process."""

import os
import re
import subprocess
import sys
import tempfile

import numpy as np
from PIL import Image, ImageDraw

import corten
from builders import EXAMPLE, ROOT


def test_each_actor_loads_the_model_once(tmp_path):
    model, labels, expected = corten.load(EXAMPLE / "model.onnx"), (EXAMPLE / "labels.txt").read_text().split(), {}
    for number in range(24):
        picture = Image.new("RGB", (48, 48), "white")
        ImageDraw.Draw(picture).regular_polygon((24, 24, 18), [3, 4, 40][number % 3], 5 * number, fill="navy")
        picture.save(tmp_path / f"{number}.png")
        image = np.asarray(picture, np.float32).transpose(2, 0, 1)[None] / 255
        expected[f"{number}.png"] = labels[model.run({"image": image})["logits"].argmax()]
    assert len(set(expected.values())) > 1

    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, ROOT / "examples/ray_data.py", tmp_path, "--actors=2", "--batch-size=3"]
        environment = os.environ | {"RAY_TMPDIR": scratch}
        printed = subprocess.check_output(command, env=environment, text=True, timeout=300)
    rows = re.findall(r"^(\d+\.png): (\w+), by model (\w+)$", printed, re.MULTILINE)
    assert sorted((name, label) for name, label, _ in rows) == sorted(expected.items())
    assert len({loaded for *_, loaded in rows}) <= 2
