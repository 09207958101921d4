"""Loads and runs models in a process with little memory, little time and a small stack."""

import contextlib
import json
import math
import os
import resource
import signal
import subprocess
import sys
import threading

import numpy as np

import corten

MEMORY = 2 << 30
# Processor time, so that a busy machine fails nothing. The clock's is for a deadlock.
SECONDS, CLOCK_SECONDS = 30, 600
STACK = 1 << 20
LARGEST_INPUT = 1 << 22


def example(port):
    """Small numbers. A port that has grown huge gets an array that does not fit it."""
    shape = [size if isinstance(size, int) else 32 if axis else 1 for axis, size in enumerate(port.shape or ())]
    if math.prod(size or 1 for size in shape) > LARGEST_INPUT:
        shape = []
    return (np.arange(math.prod(shape)) % 3).reshape(shape).astype(port.dtype)


def attempt(path):
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    signal.setitimer(signal.ITIMER_REAL, CLOCK_SECONDS)
    try:
        model = corten.load(path, "cpu", threads=2)
        for _ in range(1 + model.is_stateful):
            model.run({port.name: example(port) for port in model.inputs})
    except corten.Error as error:
        return "panicked" if "a bug in Corten" in str(error) else "refused", str(error)[-500:]
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return "ran", ""


def serve():
    for line in sys.stdin:
        print(json.dumps(attempt(line.rstrip("\n"))), flush=True)


@contextlib.contextmanager
def process():
    """Gives a function from a path to a verdict, which is `ran`, `refused`, `panicked` or `died`, and a message."""
    child = None

    def outcome(path):
        nonlocal child
        if child is None or child.poll() is not None:
            settings = os.environ | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
            pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
            child = stack.enter_context(subprocess.Popen([sys.executable, __file__], text=True, env=settings, **pipes))
        print(path, file=child.stdin, flush=True)
        line = child.stdout.readline()
        return tuple(json.loads(line)) if line else ("died", f"with status {child.wait()}")

    with contextlib.ExitStack() as stack:
        yield outcome


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK)
    threading.Thread(target=serve).start()
