#!/usr/bin/env python3
"""Time an Lc0 transformer of BT4's size, with random weights, against the device's own matmul rate.

    lc0_transformer.py [--backend cuda] [--precision f16] [--batch 1,64,256,1024] [--layers 15]

It needs only corten and NumPy, and downloads nothing. A call goes from planes in host memory to results
there. The matmul rate is PyTorch's on 8192-square matrices, or give it with --peak. The first result is
checked against the CPU backend in float32.
"""

from __future__ import annotations

import argparse
import statistics
import struct
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module

import numpy as np

from wire import Message, encode

SIGNATURE = b"\x0d" + struct.pack("<I", 0x1C0)
SQUARES = 64


class Transformer:
    """A network with the dense embedding, smolgen and an attention policy. The default sizes are BT4's."""

    def __init__(self, layers: int = 15, width: int = 1024, ffn: int = 1536, heads: int = 32, smolgen: int = 256):
        self.random = np.random.default_rng(0)
        self.width, self.ffn, self.heads, self.smolgen = width, ffn, heads, smolgen
        self.multiplications = SQUARES * SQUARES * width  # the policy's pairs of squares
        self.weights = {
            **self.dense(37, 12 * SQUARES, width // 2 * SQUARES, rows=1),
            **self.dense(25, 112 + width // 2, width),
            **self.norm(39, width),
            33: self.layer(width * SQUARES, 0.1, 1),
            34: self.layer(width * SQUARES, 0.1),
            41: self.feed_forward(),
            **self.norm(42, width),
            27: [self.encoder() for _ in range(layers)],
            28: heads,
            35: self.layer(smolgen * SQUARES**2, smolgen**-0.5),
            44: {1: self.dense(1, width, 128) | self.dense(3, 128 * SQUARES, 128, 1) | self.dense(5, 128, 3, 1)},
            45: self.dense(1, width, width) | {3: self.policy()},
            **self.dense(31, width, 32),
            **self.dense(13, 32 * SQUARES, 128, rows=1),
            **self.dense(15, 128, 1, rows=1),
        }

    def file(self) -> bytes:
        codes = {1: 1, 2: 2, 3: 7, 4: 3, 5: 2, 6: 1, 7: 1, 8: 7, 10: 2}
        return SIGNATURE + encode({4: {1: 1, 2: codes}, 10: self.weights})

    def layer(self, count: int, deviation: float, mean: float = 0) -> Message:
        reach = deviation * 3**0.5
        return {1: mean - reach, 2: mean + reach, 3: self.random.bytes(2 * count)}

    def dense(self, field: int, inputs: int, outputs: int, rows: int = SQUARES) -> Message:
        self.multiplications += rows * inputs * outputs
        return {field: self.layer(inputs * outputs, inputs**-0.5), field + 1: self.layer(outputs, 0.1)}

    def norm(self, field: int, width: int) -> Message:
        return {field: self.layer(width, 0.1, 1), field + 1: self.layer(width, 0.1)}

    def feed_forward(self) -> Message:
        return self.dense(1, self.width, self.ffn) | self.dense(3, self.ffn, self.width)

    def policy(self) -> Message:
        width = self.width
        return self.dense(3, width, width) | self.dense(5, width, width) | {7: self.layer(4 * width, width**-0.5)}

    def encoder(self) -> Message:
        width, hidden, generated = self.width, self.smolgen, self.smolgen * self.heads
        self.multiplications += SQUARES * SQUARES * (2 * width + generated)
        smolgen = {1: self.dense(1, width, 32)[1]} | self.dense(2, 32 * SQUARES, hidden, 1) | self.norm(4, hidden)
        attention: Message = {9: smolgen | self.dense(6, hidden, generated, 1) | self.norm(8, generated)}
        for field in (1, 3, 5, 7):
            attention |= self.dense(field, width, width)
        return {1: attention, 4: self.feed_forward()} | self.norm(2, width) | self.norm(5, width)


def seconds(work: Callable[[], object]) -> float:
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < 1:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def matmul_tflops(precision: str) -> float:
    torch = import_module("torch")
    dtype = {"exact": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[precision]
    a, b = torch.randn(2, 8192, 8192, dtype=dtype, device="cuda")
    return 20 * 8192**3 / seconds(lambda: ([a @ b for _ in range(10)], torch.cuda.synchronize())) / 1e12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--precision", default="f16", choices=["exact", "f16", "bf16"])
    parser.add_argument("--batch", default="1,64,256,1024")
    parser.add_argument("--layers", type=int, default=15)
    parser.add_argument("--peak", type=float, metavar="TFLOP/S")
    args = parser.parse_args()
    corten, network = import_module("corten"), Transformer(args.layers)
    file, peak = network.file(), args.peak or matmul_tflops(args.precision)
    model = corten.load(file, backend=args.backend.split(","), precision=args.precision)
    operations = 2 * network.multiplications
    print(f"{len(file) / 2e6:.1f} M parameters, {operations / 1e9:.1f} GFLOP a position; matmul {peak:.1f} TFLOP/s")

    def planes(batch: int) -> dict[str, object]:
        return {"planes": (np.random.default_rng(0).random((batch, 112, 8, 8)) < 0.05).astype(np.float32)}

    got, want = (engine.run(planes(2))["policy"] for engine in (model, corten.load(file)))
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    print(f"relative error of the policy: {error:.1e}")
    if not error < 0.05:
        sys.exit("the results are wrong")
    for batch in map(int, args.batch.split(",")):
        rate = batch / seconds(partial(model.run, planes(batch)))
        tflops = rate * operations / 1e12
        print(
            f"batch {batch:5}: {rate:9.1f} positions/s, {tflops:6.2f} TFLOP/s, {tflops / peak:4.0%} of the matmul rate"
        )


if __name__ == "__main__":
    main()
