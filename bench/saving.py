#!/usr/bin/env python3
"""Time each model's start from its source and from a .corten file, and check that the answers are equal.

    saving.py [NAME ...] [--dir DIR] [--rounds N]

A start is loading plus the first result, in a new process, with the file in the system's cache. The files take turns,
and the median is printed. "Other build" is the same file with another stamp, so its graphs go unused.
"""

from __future__ import annotations

import argparse
import json
import mmap
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import xxhash

import corten
from zoo import ZOO

BLOCK = 1 << 22
START = """
import hashlib, json, sys, time, numpy, corten
feeds = dict(numpy.load(sys.argv[2]))
start = time.perf_counter()
results = (model := corten.load(sys.argv[1])).run(feeds)
seconds = time.perf_counter() - start
print(json.dumps([1000 * seconds, hashlib.sha256(b"".join(x.tobytes() for x in results.values())).hexdigest()]))
"""


def restamp(path: Path) -> None:
    with path.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as file:
        at = 24
        while struct.unpack_from("<I", file, at)[0] != 4:
            at += 24 + struct.unpack_from("<I", file, at + 4)[0]
        file[at + 24] = ord("?")
        [body] = struct.unpack_from("<Q", file, 16)
        struct.pack_into("<Q", file, body, xxhash.xxh3_64_intdigest(file[: min(body, BLOCK)]))
        file.flush()


def measure(folder: Path, scratch: Path, rounds: int) -> list[float]:
    """The three starts in milliseconds, and the saved file's size over its source's."""
    sources = sorted(folder.glob("model.*"))
    model = corten.load(sources[0])
    model.run(dict(np.load(folder / "inputs.npz")))
    model.save(saved := scratch / "model.corten")
    del model
    restamp(Path(shutil.copyfile(saved, other := scratch / "other.corten")))

    def start(path: Path) -> tuple[float, str]:
        ms, answer = json.loads(subprocess.check_output([sys.executable, "-c", START, path, folder / "inputs.npz"]))
        return ms, answer

    turns = [[start(path) for path in (sources[0], saved, other)] for _ in range(rounds + 1)][1:]
    if len({answer for turn in turns for _, answer in turn}) > 1:
        sys.exit(f"{folder.name}: the answers differ")
    times = [statistics.median(ms for ms, _ in starts) for starts in zip(*turns, strict=True)]
    return [*times, saved.stat().st_size / sum(source.stat().st_size for source in sources)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dir", type=Path, default=ZOO)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print("| Model | Source, ms | Saved, ms | Gain | Other build, ms | Size |\n|---|---|---|---|---|---|")
    gains = []
    for name in args.names or sorted(path.parent.name for path in args.dir.glob("*/inputs.npz")):
        with tempfile.TemporaryDirectory() as scratch:
            source, saved, other, size = measure(args.dir / name, Path(scratch), args.rounds)
        gains.append(source / saved)
        print(f"| {name} | {source:.1f} | {saved:.1f} | {gains[-1]:.2f}x | {other:.1f} | {size:.2f}x |", flush=True)
    print(f"| **Geometric mean** | | | **{statistics.geometric_mean(gains):.2f}x** | | |")


if __name__ == "__main__":
    main()
