#!/usr/bin/env python3
"""Race Corten's GEMM against CLBlast, cuBLAS and OpenBLAS, on the shapes of Baidu's DeepBench.

    gemm.py [MxNxK[:TN] ...] [--set nine|twenty] [--backend opencl] [--layout row] [--dtype float32]
            [--tune SECONDS] [--json FILE]

On a GPU, operands are on the device, and each figure is the time for one of many products that follow
each other: the median of five runs of 10 ms. CLBlast is the system's, as installed; cuBLAS is PyTorch's,
replayed as a CUDA graph, without TF32. A peer that is missing is left out. With --backend cpu, whole
Python calls race NumPy's OpenBLAS. Every result is checked. Times are microseconds.
"""

from __future__ import annotations

import argparse
import ctypes
import ctypes.util
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opencl import Queue, Size

SETS = {
    # The default tilings' estimates were fitted to these, among others.
    "nine": "4096x4096x4096 5124x700x2048 2560x64x2560 1760x128x1760 1760x16x1760 128x3072x768 35x700x2048 "
    "3072x1x1024 512x8x50000",
    # From DeepBench's training and inference sets. They played no part in that.
    "twenty": "2048x32x2048 4096x128x4096 2560x7000x2560 2048x64x2048:TN 4096x16x4096:TN 1760x7133x1760:NT "
    "35x8457x2560 35x8457x1760:TN 7680x64x2560 3072x128x1024:TN 1024x16x500000 1024x700x512:TN 6144x32x2048 "
    "512x24000x1536 1024x32x512:NT 7680x2x2560 4608x1500x1536 512x1x500000 176x1500x1408 3072x1500x128",
}
Matrix = NDArray[Any]


class Case:
    """Random factors that lie in memory as the shape and the layout say."""

    def __init__(self, shape: str, layout: str, dtype: str) -> None:
        sizes, _, transposes = shape.partition(":")
        self.m, self.n, self.k = map(int, sizes.split("x"))
        self.transposed = [letter == "T" for letter in transposes or "NN"]
        self.by_columns = layout == "column"
        random = np.random.default_rng(0)

        def matrix(rows: int, columns: int, transposed: bool) -> Matrix:
            flat = (random.random(rows * columns, np.float32) - np.float32(0.5)).astype(dtype)
            return flat.reshape((rows, columns), order="F" if transposed != self.by_columns else "C")

        self.a, self.b = matrix(self.m, self.k, self.transposed[0]), matrix(self.k, self.n, self.transposed[1])
        self.c = np.zeros((self.m, self.n), dtype, "F" if self.by_columns else "C")

    def check(self, name: str, result: Matrix) -> None:
        x = np.random.default_rng(1).standard_normal(self.n, np.float32)
        expected = self.a @ (self.b @ x)
        tolerance = 2e-3 if result.dtype == np.float16 else 1e-4
        if not np.linalg.norm(result @ x - expected) < tolerance * np.linalg.norm(expected):
            sys.exit(f"{name} is wrong for {self.m}x{self.n}x{self.k}")


def microseconds(start: Callable[[], object], finish: Callable[[], object] = lambda: None) -> float:
    def each(count: int) -> float:
        begin = time.perf_counter()
        for _ in range(count):
            start()
        finish()
        return (time.perf_counter() - begin) / count

    each(1)
    count = math.ceil(0.01 / each(3))
    return statistics.median(each(count) for _ in range(5)) * 1e6


def clblast(case: Case, queue: Queue, library: ctypes.CDLL) -> float:
    buffers = [queue.upload(matrix) for matrix in (case.a, case.b, case.c)]
    stored = zip(buffers, (case.a, case.b, case.c), [*case.transposed, False], strict=True)
    a, b, c = ((buffer, Size(0), Size(matrix.shape[turned == case.by_columns])) for buffer, matrix, turned in stored)
    flags = (101 + case.by_columns, *(111 + transposed for transposed in case.transposed))
    sizes, (one, zero) = map(Size, (case.m, case.n, case.k)), map(ctypes.c_float, (1, 0))
    arguments = (*flags, *sizes, one, *a, *b, zero, *c, ctypes.byref(queue.handle), None)
    taken = microseconds(lambda: library.CLBlastSgemm(*arguments), queue.finish)
    case.check("CLBlast", queue.download(buffers[2], case.c))
    for buffer in buffers:
        queue.call("clReleaseMemObject", buffer)
    return taken


def cublas(case: Case) -> float:
    torch = import_module("torch")
    a, b, c = (torch.from_numpy(matrix).cuda() for matrix in (case.a, case.b, case.c))
    torch.mm(a, b, out=c)
    graph, count = torch.cuda.CUDAGraph(), 1 if case.m * case.n * case.k > 1e10 else 20
    with torch.cuda.graph(graph):
        for _ in range(count):
            torch.mm(a, b, out=c)
    taken = microseconds(graph.replay, torch.cuda.synchronize) / count
    case.check("cuBLAS", c.cpu().numpy())
    return taken


def on_cpu(case: Case) -> dict[str, float]:
    gemm = import_module("corten").gemm
    case.check("Corten", gemm(case.a, case.b))
    time.sleep(0.2)  # OpenBLAS's threads spin on for a while
    ours = microseconds(lambda: gemm(case.a, case.b))
    theirs = microseconds(lambda: case.a @ case.b)
    return {"Corten": ours, "OpenBLAS": theirs}


def on_gpu(shapes: list[str], args: argparse.Namespace) -> list[dict[str, float]]:
    options = [
        "--backend",
        args.backend,
        "--layout",
        args.layout,
        "--dtype",
        args.dtype,
        "--seconds",
        str(args.tune),
        "--json",
    ]
    report: Any = json.loads(
        subprocess.check_output([sys.executable, "-m", "corten", "tune", "gemm", *shapes, *options])
    )
    print(report["device"])
    rows = [{"Corten": shape["after"]["microseconds"]} for shape in report["shapes"]]
    peers: dict[str, Callable[[Case], float]] = {}
    has_clblast = args.backend.startswith("opencl") and args.dtype == "float32"
    if has_clblast and (path := os.environ.get("CLBLAST") or ctypes.util.find_library("clblast")):
        queue = Queue(report["device"])
        library = ctypes.CDLL(path)
        peers["CLBlast"] = lambda case: clblast(case, queue, library)
    if "NVIDIA" in report["device"] and find_spec("torch"):
        peers["cuBLAS"] = cublas
    for shape, row in zip(shapes, rows, strict=True):
        case = Case(shape, args.layout, args.dtype)
        row.update({name: peer(case) for name, peer in peers.items()})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="MxNxK")
    parser.add_argument("--set", default="nine", choices=SETS)
    parser.add_argument("--backend", default="opencl")
    parser.add_argument("--layout", default="row", choices=["row", "column"])
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16"])
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS", help="search for so long for each shape")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    shapes = args.shapes or SETS[args.set].split()
    is_cpu = args.backend == "cpu"
    rows = [on_cpu(Case(shape, args.layout, args.dtype)) for shape in shapes] if is_cpu else on_gpu(shapes, args)

    ours, *peers = rows[0]
    print(f"{'':20}{ours:>10}" + "".join(f"{peer:>10}{'ratio':>7}" for peer in peers))
    for shape, row in zip(shapes, rows, strict=True):
        print(
            f"{shape:20}{row[ours]:10.1f}" + "".join(f"{row[peer]:10.1f}{row[peer] / row[ours]:7.2f}" for peer in peers)
        )
    means = (statistics.geometric_mean(row[peer] / row[ours] for row in rows) for peer in peers)
    print(f"{'geometric mean':30}" + "".join(f"{mean:17.2f}" for mean in means))
    if args.json:
        args.json.write_text(json.dumps(dict(zip(shapes, rows, strict=True)), indent=1))


if __name__ == "__main__":
    main()
