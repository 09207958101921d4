"""Loads, runs, stops and drops models of every format on three threads, and fails if the process keeps growing."""

import ctypes
import gc
import os
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from armnn_files import serialize
from demanding import COUNTDOWN, LARGE, add_one, of_size, stateful_loop
from isolation import LIBC, status
from samples import FORMATS, bits, inputs_for
from test_armnn_layers import CONV

import corten

# How far each figure may rise from the second quarter of the time to the last.
ALLOWED = {"resident MiB": 8, "heap MiB": 1, "mappings": 16, "files": 0, "threads": 0}
BUSY_SHARE = 0.15


class Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = (("_", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("_", ctypes.c_size_t * 2))
    _fields_ += (("used", ctypes.c_size_t), ("_", ctypes.c_size_t * 2))


def figures():
    gc.collect()
    LIBC.mallinfo2.restype = Heap
    heap = LIBC.mallinfo2()
    return {
        "resident MiB": status("VmRSS") / 2**20,
        "heap MiB": (heap.used + heap.mapped) / 2**20,
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


class Soak:
    def __init__(self, folder):
        self.paths = [path() for path in FORMATS.values()] + [folder / "m.armnn", folder / "m.corten"]
        self.paths[-2].write_bytes(serialize(CONV))
        corten.load(self.paths[0]).save(self.paths[-1])
        self.residents = [corten.load(path, threads=2) for path in self.paths]
        self.loop, self.stateful = corten.load(COUNTDOWN), corten.load(stateful_loop())
        self.large = corten.load(LARGE["a temporary"], memory_limit="8MiB")
        self.answers = {}

    def check(self, model, number, batch, **stops):
        answer = hash(tuple(bits(model.run(inputs_for(model, batch), **stops))))
        assert self.answers.setdefault((number, batch), answer) == answer, f"{self.paths[number]} changed its answer"

    def load_run_and_drop(self, number, rng):
        model = corten.load(self.paths[number], threads=rng.randint(1, 3))
        for batch in rng.choices([1, 2], k=rng.randint(1, 4)):
            self.check(model, number, batch)

    def change_sizes(self, number, rng):
        self.check(self.residents[number], number, rng.randint(1, 2))
        self.large.run(of_size(rng.randint(1, 500), rng.randint(1, 500)))
        assert self.loop.run({"x": float(rng.randint(2, 30))})["y"] == 1
        add_one(self.stateful, rng.randint(0, 20))

    def stop(self, number, rng):
        with suppress(corten.TimedOutError):
            model = corten.load(self.paths[number], timeout=rng.random() / 50)
            self.check(model, number, 1, timeout=rng.random() / 50)
        self.loop.run({"x": np.float32(np.inf)}, timeout=rng.random() / 100)

    def go_over_the_limit(self, number, rng):
        self.large.run(of_size(4096, rng.randint(1000, 100_000)))

    def give_wrong_inputs(self, number, rng):
        self.residents[number].run({port.name: np.zeros(3, np.uint16) for port in self.residents[number].inputs})

    def load_a_damaged_file(self, number, rng):
        content = self.residents[number].to_bytes() if self.paths[number].is_dir() else self.paths[number].read_bytes()
        corten.load(content[: rng.randrange(len(content) // 2)])

    def act(self, seed):
        """Returns what was done, and how it ended."""
        rng = random.Random(seed)
        failing = [self.stop, self.go_over_the_limit, self.give_wrong_inputs, self.load_a_damaged_file]
        action = rng.choice([self.load_run_and_drop, self.change_sizes] * 2 + failing)
        try:
            action(rng.randrange(len(self.paths)), rng)
        except corten.Error as error:
            if action not in failing:
                raise
            return f"{action.__name__}: {type(error).__name__}"
        return action.__name__


def main(seconds):
    done, samples, start = Counter(), [], time.monotonic()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(3) as pool:
        soak = Soak(Path(folder))
        while len(samples) < 4 or time.monotonic() - start < seconds:
            before = time.process_time()
            done.update(pool.map(soak.act, range(done.total(), done.total() + 24)))
            time.sleep(min((time.process_time() - before) / BUSY_SHARE, seconds))
            samples.append(figures())
    print(*(f"{count:7} {action}" for action, count in sorted(done.items())), sep="\n")
    growing = []
    for name, allowed in ALLOWED.items():
        quarters = [statistics.median(part) for part in np.array_split([sample[name] for sample in samples], 4)]
        print(f"{name:>13}, by quarter:", *(f"{value:8.1f}" for value in quarters))
        growing += [name] if quarters[3] - quarters[1] > allowed else []
    return growing


if __name__ == "__main__":
    if growing := main(float(sys.argv[1])):
        sys.exit(f"these keep growing: {', '.join(growing)}")
