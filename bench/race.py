#!/usr/bin/env python3
"""Race corten's CPU backend against its peers on the models that zoo.py builds.

    race.py [NAME ...] [--dir DIR] [--threads N] [--precision bf16] [--avx2] [--engines a,b] [--json FILE]

Each engine runs in its own process, through its Python API, in turns, so that a noisy machine
slows all alike. Per engine: median latency, start (load plus first result, empty caches), peak
memory above its imports, and relative L2 error against an unoptimised run of the format's own
runtime. A peer counts as "best" only when its answer is right; a wrong corten answer fails.
Needs onnxruntime, openvino and ai-edge-litert, or paddlepaddle for the models of paddle_zoo.py.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from zoo import ZOO, Array, Feeds

Runner = Callable[[Feeds], list[Array]]
Row = dict[str, Any]
ROUNDS, TURN_S = 5, 0.25
ISA_LIMIT = "ONEDNN_MAX_CPU_ISA"  # which OpenVINO obeys


def corten(path: Path, threads: int, precision: str) -> Runner:
    backend = "cpu:avx2" if os.environ.get(ISA_LIMIT) == "AVX2" else "cpu"
    session = import_module("corten").load(path, backend=backend, threads=threads, precision=precision)
    return lambda feeds: list(session.run(feeds).values())


def onnxruntime(path: Path, threads: int, precision: str, plain: bool = False) -> Runner:
    ort = import_module("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if plain:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def openvino(path: Path, threads: int, precision: str) -> Runner:
    config = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    config["INFERENCE_PRECISION_HINT"] = "f32" if precision == "exact" else precision
    request = import_module("openvino").Core().compile_model(str(path), "CPU", config).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple())


def litert(path: Path, threads: int, precision: str, plain: bool = False) -> Runner:
    lite = import_module("ai_edge_litert.interpreter")
    kernels = lite.OpResolverType.BUILTIN_REF if plain else lite.OpResolverType.AUTO
    model = lite.Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=kernels)
    model.allocate_tensors()
    inputs = {spec["name"]: spec["index"] for spec in model.get_input_details()}
    outputs = [spec["index"] for spec in model.get_output_details()]

    def run(feeds: Feeds) -> list[Array]:
        for name, value in feeds.items():
            model.set_tensor(inputs[name], value)
        model.invoke()
        return [model.get_tensor(index) for index in outputs]

    return run


def paddle(path: Path, threads: int, precision: str, plain: bool = False) -> Runner:
    inference = import_module("paddle.inference")
    config = inference.Config(str(path), str(path.with_suffix(".pdiparams")))
    config.set_cpu_math_library_num_threads(threads)
    config.disable_glog_info()
    config.switch_ir_optim(not plain)
    (config.disable_onednn if plain else config.enable_onednn)()
    model = inference.create_predictor(config)
    inputs = {name: model.get_input_handle(name) for name in model.get_input_names()}

    def run(feeds: Feeds) -> list[Array]:
        for name, value in feeds.items():
            inputs[name].copy_from_cpu(value)
        model.run()
        return [model.get_output_handle(name).copy_to_cpu() for name in model.get_output_names()]

    return run


ENGINES: dict[str, tuple[Callable[..., Runner], str, set[str]]] = {
    "corten": (corten, "corten", {".onnx", ".tflite", ".gz", ".json", ".pdmodel"}),
    "onnxruntime": (onnxruntime, "onnxruntime", {".onnx"}),
    "openvino": (openvino, "openvino", {".onnx", ".tflite"}),
    "litert": (litert, "ai_edge_litert.interpreter", {".tflite"}),
    "paddle": (paddle, "paddle.inference", {".json", ".pdmodel"}),
}


def for_peers(path: Path) -> Path:
    """A model in a format that no peer reads has an ONNX twin."""
    twin = path.with_name("twin.onnx")
    return twin if twin.exists() else path


def memory_mb(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def worker(engine: str, path: Path, threads: int, precision: str, pipe: Connection) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    # Keeps OpenVINO from reporting home.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    if engine != "corten":
        path = for_peers(path)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CORTEN_CACHE"] = cache
        try:
            plain = {"plain": True} if engine == "oracle" else {}
            if plain:
                engine = {".tflite": "litert", ".onnx": "onnxruntime"}.get(path.suffix, "paddle")
            load, module, _ = ENGINES[engine]
            import_module(module)
            feeds = dict(np.load(path.with_name("inputs.npz")))
            before, start = memory_mb("VmRSS"), time.perf_counter()
            run = load(path, threads, precision, **plain)
            outputs = run(feeds)
            pipe.send((time.perf_counter() - start, [np.array(value) for value in outputs]))
        except Exception as error:
            return pipe.send(f"{type(error).__name__}: {str(error)[:200]}")
        while pipe.recv():
            times: list[float] = []
            end = time.perf_counter() + TURN_S
            while len(times) < 3 or time.perf_counter() < end:
                start = time.perf_counter()
                run(feeds)
                times.append(time.perf_counter() - start)
            pipe.send(statistics.median(times))
        pipe.send(memory_mb("VmHWM") - before)


def error(got: list[Array], want: list[Array]) -> float:
    if [g.shape for g in got] != [w.shape for w in want]:
        return float("inf")
    pairs = [(g.astype(np.float64), w.astype(np.float64)) for g, w in zip(got, want, strict=True)]
    return float(np.max([np.linalg.norm(g - w) / max(float(np.linalg.norm(w)), 1e-30) for g, w in pairs]))


def race(path: Path, engines: list[str], threads: int, precision: str) -> dict[str, Row]:
    context = multiprocessing.get_context("spawn")
    rows: dict[str, Row] = {}
    pipes, want = {}, []
    for engine in ["oracle", *(e for e in engines if for_peers(path).suffix in ENGINES[e][2])]:
        pipe, far = context.Pipe()
        context.Process(target=worker, args=(engine, path, threads, precision, far), daemon=True).start()
        far.close()
        try:
            reply = pipe.recv()
        except EOFError:
            reply = "crashed"
        if isinstance(reply, str):
            if engine == "oracle":
                sys.exit(f"{path}: no reference result: {reply}")
            rows[engine] = {"failed": reply}
        elif engine == "oracle":
            want = reply[1]
            pipe.send(False)
            pipe.recv()
        else:
            rows[engine] = {"start_ms": reply[0] * 1e3, "error": error(reply[1], want)}
            pipes[engine] = pipe
        time.sleep(0.1)
    turns: dict[str, list[float]] = {engine: [] for engine in pipes}
    for _ in range(ROUNDS):
        for engine, pipe in pipes.items():
            time.sleep(0.1)  # lets the last engine's threads stop spinning
            pipe.send(True)
            turns[engine].append(pipe.recv())
    for engine, pipe in pipes.items():
        pipe.send(False)
        rows[engine] |= {"ms": statistics.median(turns[engine]) * 1e3, "peak_mb": pipe.recv()}
    return rows


def judge(name: str, rows: dict[str, Row], precision: str) -> dict[str, float] | None:
    """corten's advantage over the best right peer on each measure; None when it has no right answer.

    It is empty when no peer has one.
    """
    peers = [row for engine, row in rows.items() if engine != "corten" and "ms" in row]
    rounded = "int8" in name or precision != "exact"
    # Rounded arithmetic has no single right answer: allow half again the peers' own spread, within bounds.
    limit = min(max(2e-2, 1.5 * max((row["error"] for row in peers), default=0)), 0.15) if rounded else 2e-4
    peers = [row for row in peers if row["error"] <= limit]
    ours = rows.get("corten", {})
    if not ours.get("error", float("inf")) <= limit:
        return None
    measures = ("ms", "start_ms", "peak_mb") if peers else ()
    return {key: min(row[key] for row in peers) / max(ours[key], 1e-3) for key in measures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dir", type=Path, default=ZOO)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--precision", default="exact", choices=["exact", "bf16"])
    parser.add_argument("--avx2", action="store_true", help="limit corten and OpenVINO to it; the others cannot be")
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--json", type=Path)
    parser.add_argument("--least", type=float, default=0, help="fail below this geometric-mean speed-up")
    args = parser.parse_args()
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}
    if args.avx2:
        os.environ[ISA_LIMIT] = "AVX2"
    names = args.names or sorted(file.parent.name for file in args.dir.glob("*/inputs.npz"))
    if not names:
        sys.exit(f"no models in {args.dir}: build them with zoo.py")
    results, verdicts = {}, {}
    for name in names:
        path = next(file for file in (args.dir / name).glob("model.*") if file.suffix in ENGINES["corten"][2])
        results[name] = rows = race(path, args.engines.split(","), args.threads, args.precision)
        for engine, row in rows.items():
            text = "{ms:10.3f} ms  start {start_ms:7.0f} ms  peak {peak_mb:5.0f} MB  error {error:.1e}"
            print(f"{name:24}{engine:12}", row.get("failed") or text.format(**row), flush=True)
        verdicts[name] = judge(name, rows, args.precision)
    if args.json:
        args.json.write_text(json.dumps({"engines": results, "gains": verdicts}, indent=1))
    if "corten" not in args.engines:
        return
    if wrong := [name for name, gain in verdicts.items() if gain is None]:
        sys.exit(f"corten wrong or failed on {len(wrong)} of {len(verdicts)}: {', '.join(wrong)}")
    gains = {name: gain for name, gain in verdicts.items() if gain}
    if alone := [name for name in verdicts if name not in gains]:
        print(f"no peer was right on {', '.join(alone)}")
    if not gains:
        return
    mean = {key: statistics.geometric_mean(g[key] for g in gains.values()) for key in ("ms", "start_ms", "peak_mb")}
    worst = min(gains, key=lambda name: gains[name]["ms"])
    print(
        f"over the best peer: speed {mean['ms']:.2f}x (worst {worst} {gains[worst]['ms']:.2f}x), "
        f"start {mean['start_ms']:.1f}x, memory {mean['peak_mb']:.1f}x"
    )
    sys.exit(mean["ms"] < args.least)


if __name__ == "__main__":
    main()
