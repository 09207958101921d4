#!/usr/bin/env python3
"""Time a text model on sentence lengths that it has not seen, against the same lengths seen before.

    lengths.py [NAME] [--dir DIR]

Each length from 8 to 128 comes once, in seeded random order, and is then repeated. Prints the ratio of the first
call's time to the median of the repeats.
"""

from __future__ import annotations

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import corten
from zoo import ZOO, Feeds


def seconds(model: corten.Model, feeds: Feeds) -> float:
    start = time.perf_counter()
    model.run(feeds)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", nargs="?", default="minilm")
    parser.add_argument("--dir", type=Path, default=ZOO)
    args = parser.parse_args()
    model = corten.load(args.dir / args.name / "model.onnx")
    sample = dict(np.load(args.dir / args.name / "inputs.npz"))
    end = time.perf_counter() + 1
    while time.perf_counter() < end:
        model.run(sample)
    ratios = []
    for length in np.random.default_rng(0).permutation(np.arange(8, 129)):
        if all(length != value.shape[1] for value in sample.values()):
            feeds = {name: np.resize(value, (1, length)) for name, value in sample.items()}
            ratios.append(seconds(model, feeds) / statistics.median(seconds(model, feeds) for _ in range(5)))
    low, middle, high = np.percentile(ratios, [10, 50, 90])
    print(f"unseen over seen: median {middle:.3f}, mean {statistics.mean(ratios):.3f}, 10% {low:.3f}, 90% {high:.3f}")


if __name__ == "__main__":
    main()
