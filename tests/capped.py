"""Loads and runs models in a process with little memory, little time and a small stack."""

import contextlib
import math
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading

import numpy as np

import corten

# For a deadlock. Other limits are in processor time, so that a busy machine fails nothing.
CLOCK_SECONDS = 600
STACK = 1 << 20
LARGEST_INPUT, LARGEST_RESULT = 1 << 22, 1 << 16


def example(port):
    """Small numbers. A port that has grown huge gets an array that does not fit it."""
    shape = [size if isinstance(size, int) else 32 if axis else 1 for axis, size in enumerate(port.shape or ())]
    if math.prod(size or 1 for size in shape) > LARGEST_INPUT:
        shape = []
    return (np.arange(math.prod(shape)) % 3).reshape(shape).astype(port.dtype)


def attempt(path, backend, calls, seconds):
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, CLOCK_SECONDS)
    try:
        model = corten.load(path, backend, threads=2)
        for given in calls * (1 + model.is_stateful):
            results = model.run({port.name: given.get(port.name, example(port)) for port in model.inputs})
    except corten.Error as error:
        return "panicked" if "a bug in Corten" in str(error) else "refused", str(error)[-500:]
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return "ran", {name: x for name, x in results.items() if isinstance(x, np.ndarray) and x.size <= LARGEST_RESULT}


def send(message, pipe):
    pickle.dump(message, pipe)
    pipe.flush()


def serve():
    while sys.stdin.buffer.peek():
        send(attempt(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)


@contextlib.contextmanager
def process(gibibytes=2, seconds=30):
    """Gives a function that loads a model's file and makes calls, with an example for each input that they leave out.

    It returns `ran` and the last call's small results, or else `refused`, `panicked` or `died` and a message.
    """
    child = None

    def outcome(path, backend="cpu", calls=({},)):
        nonlocal child
        if child is None or child.poll() is not None:
            command = [sys.executable, __file__, str(gibibytes)]
            settings = os.environ | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
            pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
            child = stack.enter_context(subprocess.Popen(command, env=settings, **pipes))
        send((path, backend, calls, seconds), child.stdin)
        return pickle.load(child.stdout) if child.stdout.peek() else ("died", f"with status {child.wait()}")

    with contextlib.ExitStack() as stack:
        yield outcome


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[1]) << 30,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK)
    threading.Thread(target=serve).start()
