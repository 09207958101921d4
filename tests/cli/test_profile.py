"""`corten profile`, `inspect`, `doctor` and `completions`."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import corten
from builders import EXAMPLE, call, linear, model_of, normal, printed, refused, reported, save

AWKWARD = '</script><img src=x onerror="document.title=1"> \\N &amp; é'
BACKENDS = os.environ.get("CORTEN_TEST_BACKENDS", "cpu").split()


def block(name="conv"):
    """A convolution, a batch norm and a ReLU, which make one step, and then a softmax."""
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"], name),
        helper.make_node("BatchNormalization", ["c", "one", "one", "one", "one"], ["n"], "norm"),
        helper.make_node("Relu", ["n"], ["r"], "relu"),
        helper.make_node("Softmax", ["r"], ["y"], "softmax", axis=1),
    ]
    constants = {"w": normal(32, 16, 1, 1), "one": np.full(32, 0.5, np.float32)}
    return model_of(nodes, {"x": ("float32", ["batch", 16, 8, 8])}, {"y": ("float32", None)}, constants)


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.mark.parametrize("backend", BACKENDS)
def test_steps_have_their_sources_and_costs(backend):
    report = reported("profile", save(block()), "--shape", "batch=4", "--runs", 5, "--backend", backend)
    step = max(report["steps"], key=lambda step: step["flops"])
    assert step["sources"] == ["Conv conv", "BatchNormalization norm", "Relu relu"]
    pixels = 4 * 8 * 8
    assert step["flops"] == pixels * 32 * (2 * 16 + 2)
    assert step["bytes"] == pytest.approx(4 * (pixels * (16 + 32) + 16 * 32), rel=0.01)
    assert step["gflops"] == pytest.approx(step["flops"] / step["ms"] / 1e6)
    assert step["backend"] == backend and step["share_of_limit"] > 0
    assert report["calls"] == 5
    assert {"parse", "import", "optimise", "compile and pack"} <= {phase["name"] for phase in report["phases"]}


def test_the_reference_is_profiled_node_by_node():
    steps = reported("profile", save(linear(normal(4, 2))), "--shape", "3x4", "-b", "reference")["steps"]
    assert [(it["sources"], it["flops"]) for it in steps if it["kernel"] == "matmul"] == [(["MatMul y"], 2 * 3 * 4 * 2)]


def test_a_trace_nests_steps_in_calls():
    report = reported("profile", save(block(AWKWARD)), "--runs", 3, "--trace", "trace.json")
    events = [event for event in json.loads(Path("trace.json").read_bytes())["traceEvents"] if event["ph"] == "X"]
    calls, steps = ([event for event in events if event["cat"] == kind] for kind in ("call", "step"))
    assert len(calls) == 3
    for whole in calls:
        own = [step for step in steps if whole["ts"] <= step["ts"] < whole["ts"] + whole["dur"]]
        assert [step["name"] for step in own] == [step["kernel"] for step in report["steps"]]
        assert sum(step["dur"] for step in own) <= whole["dur"]
    assert any(AWKWARD in step["args"]["sources"] for step in steps)
    assert "parse" in {event["name"] for event in events if event["cat"] == "load"}


def test_the_page_draws_itself_in_a_browser(tmp_path):
    report = reported("profile", save(block(AWKWARD)), "--html", "page.html")
    assert not re.search(r'(src|href)="(?!data:)|url\(|@import', Path("page.html").read_text("utf-8"))
    flags = "headless disable-gpu no-first-run disable-background-networking disable-component-update disable-sync"
    flags += f" dump-dom user-data-dir={tmp_path}/browser" + " no-sandbox" * (os.geteuid() == 0)
    command = [program("chromium"), *(f"--{flag}" for flag in flags.split()), (tmp_path / "page.html").as_uri()]
    page = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode().split("<script")[0]
    assert "<title>Profile of model.onnx</title>" in page
    assert re.findall(r'<svg[^>]*aria-label="(\w+)"', page) == ["Timeline", "Roofline", "Arena"]
    assert page.count("<tr data-step") == len(report["steps"])
    assert "<img" not in page and AWKWARD in html.unescape(page)
    assert "NaN" not in page and "undefined" not in page


def test_reports_are_not_written_over_the_model():
    assert "is being read" in refused("profile", save(block()), "--html", "model.onnx")
    assert "is being read" in refused("inspect", "model.onnx", "--dot", "model.onnx")
    assert "the same file" in refused("profile", "model.onnx", "--html", "out", "--trace", "./out")


def test_inspect_counts_work_and_memory():
    report = reported("inspect", save(linear(normal(40, 20))), "--shape", "rows=7")
    assert report["flops"] == 2 * 7 * 40 * 20
    (arena,) = reported("inspect", EXAMPLE / "model.onnx")["arenas"]
    assert arena["lower_bound"] <= arena["bytes"] <= 1.1 * arena["lower_bound"]


def test_inspect_says_why_a_step_runs_elsewhere():
    (step,) = reported("inspect", save(doubles()))["steps"][-1:]
    assert (step["backend"], step["why"]) == ("reference", "cpu declined this matmul of float64")


def doubles():
    port = ("float64", [2, 2])
    return model_of([helper.make_node("MatMul", ["x", "x"], ["y"])], {"x": port}, {"y": port})


def test_inspect_describes_a_model_that_cannot_run():
    nodes = [helper.make_node("Abacus", ["x"], ["a"]), helper.make_node("Relu", ["a"], ["r"])]
    nodes.append(helper.make_node("Loom", ["r"], ["y"]))
    report = reported("inspect", save(model_of(nodes, {"x": ("float32", [2])}, {"y": ("float32", [2])})))
    assert report["unsupported"] == ["operator Abacus", "operator Loom"]
    assert (report["inputs"][0]["shape"], report["operators"]["Relu"], report["steps"]) == ([2], 1, [])
    assert "operator Loom" in refused("inspect", "model.onnx", "--dot", "model.dot")


def test_graphviz_draws_the_model_before_and_after():
    def labels(*options):
        call("inspect", save(block('<a "b"> \\N &amp;')), "--dot", "model.dot", *options)
        drawing = subprocess.run([program("dot"), "-Tsvg", "model.dot"], capture_output=True, check=True).stdout
        return [html.unescape(text) for text in re.findall(r"<text[^>]*>([^<]*)", drawing.decode())]

    before, after = labels("--graph", "before"), labels("--graph", "after")
    assert {"x", "y", "Conv", '<a "b"> \\N &amp;', "BatchNormalization", "Relu"} <= set(before)
    fused = next(number for number, text in enumerate(after) if text.endswith("on cpu: conv [1, 1] + (add max)"))
    assert after[fused + 2 : fused + 4] == ["BatchNormalization norm", "Relu relu"]
    assert sorted(labels()) == sorted(before + after)


def test_doctor_tries_every_backend():
    checks = {check["backend"]: check for check in reported("doctor")["checks"]}
    present = {"cpu:portable", *corten.backends()} - {"cpu", "reference"}
    assert all(checks[name]["status"] == "works" and checks[name]["gflops"] > 0 for name in present)
    for name in {"cuda", "opencl", "wgpu"} - present:
        assert checks[name]["status"] == "missing" and "nstall" in checks[name]["advice"]


def test_doctor_fails_on_a_setting_that_would_fail_a_load():
    done = call("doctor", status=1, env=os.environ | {"CORTEN_THREADS": "many"})
    assert b'CORTEN_THREADS is "many"' in done.stdout


@pytest.mark.parametrize(("line", "wanted"), [("pro", ["profile"]), ("run m --normalize i", ["imagenet"])])
def test_bash_completes_arguments(line, wanted):
    ask = f"COMP_WORDS=(corten {line}); COMP_CWORD={len(line.split())}"
    ask += '; _corten corten "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"'
    script = printed("completions", "bash") + ask
    assert subprocess.run([program("bash")], input=script, capture_output=True, text=True).stdout.split() == wanted
