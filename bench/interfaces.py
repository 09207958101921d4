#!/usr/bin/env python3
"""Time the same models through Rust, C, Python and the command line.

    interfaces.py [NAME ...] [--dir DIR]

It builds the programs with Cargo and cc; Python's package must be installed. Each interface runs in a process of its
own, on zeros, for about half a second after its first call. The figure is the least of three such turns' means.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import corten
from zoo import ZOO, Feeds

ROOT = Path(__file__).resolve().parent.parent
BUILT = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release"
INTERFACES = ["Rust", "C", "Python", "CLI"]


def output_of(*command: object) -> str:
    return subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True).stdout


def build(scratch: Path) -> None:
    packages = [f"--package={name}" for name in ("corten", "corten-c", "corten-cli")]
    output_of(
        "cargo",
        "build",
        "--release",
        f"--manifest-path={ROOT}/Cargo.toml",
        *packages,
        "--lib",
        "--bins",
        "--example=timing",
    )
    linking = [f"-I{ROOT}/crates/corten-c/include", f"-L{BUILT}", f"-Wl,-rpath,{BUILT}", "-lcorten"]
    output_of("cc", "-O2", ROOT / "examples/c/run.c", "-o", scratch / "run", *linking)


def in_python(path: Path, feeds: Feeds, calls: int) -> float:
    model = corten.load(path)
    model.run(feeds)
    start = time.perf_counter()
    for _ in range(calls):
        model.run(feeds)
    return (time.perf_counter() - start) / calls * 1e3


def turn(path: Path, feeds: Feeds, calls: int, scratch: Path) -> list[float]:
    """Milliseconds a call through each of `INTERFACES`."""
    compiled = [
        float(output_of(program, path, calls).split()[-4]) for program in (BUILT / "examples/timing", scratch / "run")
    ]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        python = pool.apply(in_python, (path, feeds, calls))
    report = output_of(
        BUILT / "corten", "bench", path, scratch / "zeros.npz", "--warmup=0", f"--runs={calls}", "--json"
    )
    return [*compiled, python, json.loads(report)["latency_ms"]["mean"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dir", type=Path, default=ZOO.with_name("corten-wide"))
    args = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        build(scratch := Path(folder))
        print(f"{'ms a call':24}", *(f"{name:>9}" for name in INTERFACES))
        for name in args.names or sorted(file.parent.name for file in args.dir.glob("*/inputs.npz")):
            path = next(file for file in (args.dir / name).glob("model.*") if file.suffix != ".data")
            sizes = {
                port: [size if isinstance(size, int) else 1 for size in port.shape or ()]
                for port in corten.load(path).inputs
            }
            feeds = {port.name: np.zeros(shape, port.dtype) for port, shape in sizes.items()}
            np.savez(scratch / "zeros.npz", allow_pickle=False, **feeds)
            calls = max(3, round(500 / in_python(path, feeds, 3)))
            rows.append(np.min([turn(path, feeds, calls, scratch) for _ in range(3)], axis=0))
            print(f"{name:24}", *(f"{ms:9.4f}" for ms in rows[-1]), flush=True)
    ratios = [statistics.geometric_mean(row[column] / row[0] for row in rows) for column in range(len(INTERFACES))]
    print(f"{'time over Rust':24}", *(f"{ratio:9.3f}" for ratio in ratios))


if __name__ == "__main__":
    main()
