#!/usr/bin/env python3
"""Race corten's CUDA backend against PyTorch on one GPU: same weights, fp16, inputs already on the card.

    gpu_race.py [NAME:BATCH ...] [--no-compile] [--json FILE]

Peers: eager PyTorch (cuDNN, cuBLAS), the same replayed as a CUDA graph, and torch.compile with
frozen weights replayed as a CUDA graph. Each figure is the median wall time of one synchronised
call, in ms. Cases are prepared side by side and timed one at a time. Needs no network.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier, Lock
from typing import Any

import wide
import zoo

# timm's ViT: under graph capture the transformers one falls off its fast attention path, a handicap to the peer.
CASES = wide.CASES | zoo.CASES | {"vit_b16": zoo.timm_model("vit_base_patch16_224")}
DEFAULT = [f"{name}:{batch}" for name in ("resnet50", "efficientnet_b0", "vit_b16", "bert_base") for batch in (1, 64)]


def median_ms(call: Callable[[], object]) -> float:
    import torch

    times = []
    for _ in range(220):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return round(statistics.median(times[20:]) * 1e3, 4)


def graphed(call: Callable[[], object]) -> Callable[[], object]:
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    replay: Callable[[], object] = graph.replay
    return replay


def race(case: str, compile_too: bool, gpu: Lock, ready: Barrier) -> dict[str, Any]:
    import torch

    torch.set_num_threads(2)
    torch.backends.cudnn.benchmark = True
    name, batch = case.split(":")
    row: dict[str, Any] = {"case": case}
    with tempfile.TemporaryDirectory() as folder:
        try:
            job = zoo.Job(Path(folder), random=True, batch=int(batch))
            feeds = {key: torch.from_numpy(value).cuda() for key, value in CASES[name](job).items()}
            torch.set_grad_enabled(False)
            with gpu:
                want = job.module.double().cuda()(*(t.double() if t.is_floating_point() else t for t in feeds.values()))
                model = job.module.half().to(memory_format=torch.channels_last)
                args = [t.half() if t.is_floating_point() else t for t in feeds.values()]
                args = [t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t for t in args]
                row["torch_error"] = float((model(*args) - want).norm() / want.norm())
            if compile_too:
                start = time.perf_counter()
                compiled = torch.compile(model)
                compiled(*args)
                compiled(*args)
                row["compile_s"] = round(time.perf_counter() - start, 1)
        finally:
            ready.wait()
        with gpu:
            row["eager"] = median_ms(lambda: model(*args))
            row["graph"] = median_ms(graphed(lambda: model(*args)))
            if compile_too:
                row["compiled"] = median_ms(graphed(lambda: compiled(*args)))
            try:
                import corten
            except ImportError:
                return row
            start = time.perf_counter()
            ours = corten.load(Path(folder) / "model.onnx", backend="cuda", precision="f16")
            got = torch.from_dlpack(next(iter(ours.run(feeds).values())))
            row["corten_load_s"] = round(time.perf_counter() - start, 2)
            row["corten_error"] = float((got - want).norm() / want.norm())
            row["corten"] = median_ms(lambda: ours.run(feeds))
            best = min(row[peer] for peer in ("eager", "graph", "compiled") if peer in row)
            row["speedup"] = (
                round(best / row["corten"], 2) if row["corten_error"] <= 2 * row["torch_error"] else "WRONG"
            )
    return row


def guarded(case: str, *rest: Any) -> dict[str, Any]:
    try:
        return race(case, *rest)
    except Exception:
        return {"case": case, "failed": traceback.format_exc()[-700:]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=DEFAULT)
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile, which takes minutes")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    os.environ |= {"TORCHINDUCTOR_FREEZING": "1", "TORCHINDUCTOR_COMPILE_THREADS": "3"}
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(args.cases), context) as pool:
        shared = (not args.no_compile, manager.Lock(), manager.Barrier(len(args.cases)))
        rows = [future.result() for future in [pool.submit(guarded, case, *shared) for case in args.cases]]
    for row in rows:
        print(json.dumps(row))
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
