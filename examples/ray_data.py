"""Classifies a folder of pictures with Ray Data, on a Ray instance that stays on this machine.

pip install "ray[data]" pillow
python examples/ray_data.py FOLDER [--actors N]
"""

import argparse
import os
import site
import tempfile
import uuid
from pathlib import Path
from typing import Any
from unittest.mock import patch

# Ray reads these as it is imported. Without the first, which applies to Linux too, it listens on every interface.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import numpy as np
import ray
from numpy.typing import NDArray

import corten

SHAPES = Path(__file__).parent / "shapes"
Batch = dict[str, NDArray[Any]]


class Classifier:
    """Ray makes one in each actor, and gives it batch after batch."""

    def __init__(self, stored_model: Any, labels: list[str]) -> None:
        # This unpickles the model, with its weights and options. The actor needs no file.
        self.model: corten.Model = ray.get(stored_model)
        self.labels, self.name = np.array(labels), uuid.uuid4().hex[:8]

    def __call__(self, batch: Batch) -> Batch:
        images = batch["image"].transpose(0, 3, 1, 2).astype(np.float32) / 255
        classes = self.model.run({"image": images})["logits"].argmax(axis=1)
        return {"path": batch["path"], "label": self.labels[classes], "model": np.full(len(classes), self.name)}


def start_ray(cpus: int, home: str) -> None:
    # Even with reporting off, Ray asks the clouds' metadata servers where it runs, unless this file tells it.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with patch.dict(os.environ, HOME=home, USERPROFILE=home, PYTHONUSERBASE=site.getuserbase()):
        ray.init(address="local", num_cpus=cpus, include_dashboard=False, object_store_memory=1 << 28)


def main() -> None:
    parser = argparse.ArgumentParser(description="Tells which of five shapes each picture shows.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64)
    arguments = parser.parse_args()

    # Ray counts one core for each actor, so each model takes one thread.
    model = corten.load(SHAPES / "model.onnx", threads=1)
    labels = (SHAPES / "labels.txt").read_text().split()
    with tempfile.TemporaryDirectory() as home:
        # One more core reads the pictures.
        start_ray(arguments.actors + 1, home)
        pictures = ray.data.read_images(str(arguments.folder.resolve()), size=(48, 48), mode="RGB", include_paths=True)
        results = pictures.map_batches(
            Classifier,
            fn_constructor_args=(ray.put(model), labels),
            compute=ray.data.ActorPoolStrategy(size=arguments.actors),
            batch_size=arguments.batch_size,
            num_cpus=1,
        )
        for row in results.iter_rows():
            print(f"{Path(row['path']).name}: {row['label']}, by model {row['model']}")
        ray.shutdown()


if __name__ == "__main__":
    main()
