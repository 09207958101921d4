"""Times TFLite models in LiteRT alone, in LiteRT with Corten's delegate, and in Corten alone.

python bench/delegate.py MODEL.tflite ...
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, load_delegate

import corten


def milliseconds(call: Callable[[], object]) -> float:
    """The median over 50 ms, after a pause in which the last contender's threads stop spinning."""
    time.sleep(0.03)
    times: list[float] = []
    end = time.perf_counter() + 0.05
    while (start := time.perf_counter()) < end:
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def race(path: Path, threads: int) -> list[float]:
    model, rng = corten.load(path, threads=threads), np.random.default_rng(0)
    arrays = {
        port.name: rng.uniform(0, 100, [int(size or 1) for size in port.shape or ()]).astype(port.dtype)
        for port in model.inputs
    }
    calls = []
    for delegates in [[], [load_delegate(corten.delegate_path(), {"number-of-threads": threads})]]:
        interpreter = Interpreter(str(path), experimental_delegates=delegates, num_threads=threads)
        interpreter.allocate_tensors()
        for port, array in zip(interpreter.get_input_details(), arrays.values(), strict=True):
            interpreter.set_tensor(port["index"], array)
        calls.append(interpreter.invoke)
    calls.append(lambda: model.run(arrays))
    return list(np.median([[milliseconds(call) for call in calls] for _ in range(7)], axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    print(f"{'ms a call':36}{'LiteRT':>10}{'delegate':>10}{'Corten':>10}{'ratio':>8}")
    for path in arguments.models:
        alone, delegated, own = race(path, arguments.threads)
        print(f"{path.stem:36}{alone:10.4f}{delegated:10.4f}{own:10.4f}{delegated / own:8.2f}")


if __name__ == "__main__":
    main()
