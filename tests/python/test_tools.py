"""`corten.tools`. What the reports hold is tested through the command."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

import corten
from builders import EXAMPLE, linear, model_of, normal
from corten import tools

WEIGHTS = normal(8, 4)


@pytest.fixture
def model():
    return corten.load(linear(WEIGHTS).SerializeToString())


def test_profiling_is_switched_on_and_off_in_a_running_program(model):
    def run(rows):
        np.testing.assert_allclose(model.run({"x": normal(rows, 8)})["y"], normal(rows, 8) @ WEIGHTS, atol=1e-5)

    run(9)
    tools.start_profiling(model)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, [2, 3, 4, 5, 6]))
    profile = tools.stop_profiling(model)
    run(9)
    assert (profile["calls"], profile["steps"][0]["flops"]) == (5, 2 * 4 * 8 * 4)
    steps = [event["args"] for event in json.loads(profile.trace())["traceEvents"] if event.get("cat") == "step"]
    assert sorted(step["flops"] for step in steps) == [2 * rows * 8 * 4 for rows in range(2, 7)]
    assert "MatMul y" in str(profile) and "MatMul y" in profile.html()
    with pytest.raises(corten.InputError, match="was not run"):
        tools.stop_profiling(model)


def test_a_long_recording_keeps_its_latest_calls(model):
    tools.start_profiling(model)
    for _ in range(1200):
        model.run({"x": WEIGHTS.T})
    profile = tools.stop_profiling(model)
    assert (profile["calls"], profile["other_calls"]) == (1000, 200)


def test_options_are_the_commands_flags(model):
    assert tools.profile(model, runs=2, shape={"rows": 5})["inputs"][0]["shape"] == [5, 8]
    assert tools.inspect(model, shape=(3, 8), tensors=True)["tensors"][0]["shape"] == [3, 4]
    with pytest.raises(corten.InputError, match="--colour"):
        tools.inspect(model, colour="red")


def test_compare_takes_arrays(model):
    x = normal(3, 8)
    assert tools.compare(model, {"x": x})["passed"]
    assert tools.compare(model, {"x": x}, {"y": x @ WEIGHTS})["passed"]
    assert not tools.compare(model, {"x": x}, {"y": x @ WEIGHTS + 0.1})["passed"]
    assert tools.compare(model, {"x": x}, {"y": x @ WEIGHTS + 0.1}, atol=0.2)["passed"]


def test_a_loops_tensors_are_numbered():
    scalar, flag = ("float32", []), ("bool", [])
    steps = [helper.make_node("Add", ["v", "v"], ["twice"]), helper.make_node("Identity", ["on"], ["still"])]
    body = model_of(steps, {"i": ("int64", []), "on": flag, "v": scalar}, {"still": flag, "twice": scalar}).graph
    loop = helper.make_node("Loop", ["rounds", "", "x"], ["y"], body=body)
    model = corten.load(model_of([loop], {"x": scalar}, {"y": scalar}, {"rounds": np.array(3)}).SerializeToString())
    assert model.run_to(["twice#2", "twice", "y"], {"x": 1}) == {"twice#2": 4, "twice": 2, "y": 8}
    assert model.run({"x": 1}) == {"y": 8}


def test_pictures_labels_and_accuracy(tmp_path):
    model, labels = corten.load(EXAMPLE / "model.onnx"), tools.read_labels(EXAMPLE / "labels.txt", 5)
    assert labels[model.run(tools.make_inputs(model, EXAMPLE / "star.png"))["logits"].argmax()] == "star"
    for name in ("star", "triangle"):
        (tmp_path / name).mkdir()
        shutil.copy(EXAMPLE / "star.png", tmp_path / name)
    seen = []
    report = tools.accuracy(model, tmp_path, labels=EXAMPLE / "labels.txt", progress=lambda *step: seen.append(step))
    assert (report["top1"], seen) == (0.5, [(0, 2), (1, 2), (2, 2)])
    with pytest.raises(ZeroDivisionError):
        tools.accuracy(model, tmp_path, labels=EXAMPLE / "labels.txt", progress=lambda done, _: 1 / (1 - done))


def test_inspect_takes_the_path_of_a_model_that_cannot_run(tmp_path):
    port = {"x": ("float32", [2])}
    lacking = model_of([helper.make_node("Abacus", ["x"], ["y"])], port, {"y": port["x"]})
    (tmp_path / "model.onnx").write_bytes(lacking.SerializeToString())
    assert tools.inspect(tmp_path / "model.onnx")["unsupported"] == ["operator Abacus"]
    assert tools.inspect(EXAMPLE / "model.onnx").dot.startswith("digraph")
