#!/usr/bin/env python3
"""Lay out paddle.vision's architectures, with random weights, for race.py. Needs paddlepaddle.

paddle_zoo.py DIR [NAME ...]                           as PIR .json
FLAGS_enable_pir_api=0 paddle_zoo.py DIR [NAME ...]    as .pdmodel
race.py --dir DIR --engines corten,paddle
"""

from __future__ import annotations

import argparse
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

NAMES = ["resnet18", "mobilenet_v2", "mobilenet_v3_small", "shufflenet_v2_x1_0", "squeezenet1_1"]


def suffix() -> str:
    return ".json" if import_module("paddle.framework").use_pir_api() else ".pdmodel"


def export(layer: Any, folder: Path, feeds: dict[str, Any]) -> Path:
    """Saves a layer whose batch size is open, with its inputs. Returns the graph's file."""
    paddle = import_module("paddle")
    ports = [paddle.static.InputSpec([None, *x.shape[1:]], x.dtype.name, name) for name, x in feeds.items()]
    layer.eval()
    paddle.jit.save(paddle.jit.to_static(layer, input_spec=ports, full_graph=True), str(folder / "model"))
    np.savez(folder / "inputs.npz", **feeds)
    return folder / f"model{suffix()}"


def export_architecture(name: str, folder: Path) -> Path:
    paddle, random = import_module("paddle"), np.random.default_rng(0)
    paddle.seed(0)
    network, side = getattr(paddle.vision.models, name)(), {"LeNet": 28, "inception_v3": 299}.get(name, 224)
    images = random.standard_normal((2, 1 if name == "LeNet" else 3, side, side), np.float32)
    # One training step with no momentum gives the norms true statistics, so that the signal neither dies nor explodes.
    for layer in network.sublayers():
        layer._momentum = 0.0
    network(paddle.to_tensor(images))
    return export(network, folder, {"x": images[:1]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dir", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    args = parser.parse_args()
    for name in args.names:
        print(export_architecture(name, args.dir / f"{name}{suffix()}"))


if __name__ == "__main__":
    main()
