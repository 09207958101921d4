"""What the subcommands print, and how they exit."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import corten
from builders import COMMAND, difference, echo, linear, model_of, normal, printed, refused, reported, save


def run_on(array):
    np.save("x.npy", array)
    return "run", save(echo(array.dtype)), "x.npy"


def test_summary():
    array = normal(4, 5)
    (output,) = reported(*run_on(array))["outputs"]
    assert (output["name"], output["dtype"], output["shape"]) == ("y", "float32", [4, 5])
    wanted = [array.min(), array.max(), array.mean(), *array.flat[:10]]
    np.testing.assert_allclose([output["min"], output["max"], output["mean"], *output["first"]], wanted, rtol=1e-6)
    assert f"max {array.max():.3f}" in printed(*run_on(array))


def test_awkward_numbers_survive_json():
    (output,) = reported(*run_on(np.array([np.nan, -np.inf, 2], np.float32)))["outputs"]
    assert (output["first"], output["non_finite"], output["mean"]) == (["NaN", "-inf", 2], 2, 2)
    assert reported(*run_on(np.full(4, 1e308)))["outputs"][0]["mean"] == 1e308
    (output,) = reported(*run_on(np.array([2**64 - 2, 2**64 - 1], np.uint64)))["outputs"]
    assert (output["min"], output["max"]) == (2**64 - 2, 2**64 - 1)


def test_top_classes_of_each_row():
    logits, shares = np.array([1, 3, -2], np.float32), np.array([0.2, 0.1, 0.7], np.float32)
    Path("labels.txt").write_bytes('\ufeffcat\r\n"big" dog\r\nélan\r\n\r\n'.encode())
    (output,) = reported(*run_on(np.stack([logits, shares])), "--top", 2, "--labels", "labels.txt")["outputs"]
    assert [[best["label"] for best in row] for row in output["top"]] == [['"big" dog', "cat"], ["élan", "cat"]]
    softmax = np.exp(logits) / np.exp(logits).sum()
    np.testing.assert_allclose([row[0]["probability"] for row in output["top"]], [softmax[1], 0.7], rtol=1e-6)


def test_labels_that_are_one_off_are_refused():
    Path("labels.txt").write_text("ant\ncat\ndog\n")
    assert 'there are 3 labels, but no output has as many classes: "y" [1, 2]' in refused(
        *run_on(normal(1, 2)), "--labels", "labels.txt"
    )


def test_bench_reports_what_it_ran():
    report = reported("bench", save(difference()), "--runs", 20, "--shape", "rows=7", "--threads", 1)
    assert (report["runs"], report["threads"], report["backends"]) == (20, 1, ["cpu"])
    assert [given["shape"] for given in report["inputs"]] == [[7, 3], [7, 3]]
    latency = [report["latency_ms"][key] for key in ("min", "p50", "p90", "p99", "max")]
    assert latency == sorted(latency)
    assert min(report["load_ms"], report["first_run_ms"], report["peak_memory_bytes"] or 1) > 0


@pytest.mark.parametrize(
    "arguments",
    [["a.npy"], ["--shape", "a=5,3, rows=5"], ["--shape", "b=5x3"], ["--shape", "b=[5, 3]"], ["--shape", "5,3"]],
)
def test_generated_inputs_follow_the_given_ones(arguments):
    np.save("a.npy", normal(5, 3))
    report = reported("bench", save(difference()), *arguments, "--seconds", 0.01)
    assert [given["shape"] for given in report["inputs"]] == [[5, 3], [5, 3]]


def test_bench_says_which_sizes_it_assumed():
    assert "taking rows as 1" in printed("bench", save(difference()), "-n", 1)
    assert 'the open sizes ["rows"]' in refused("bench", "model.onnx", "--shape", "batch=2")
    assert "--shape" in refused("bench", save(echo()))


def test_inspect():
    report = reported("inspect", save(linear(normal(4, 2))), "--backend", "reference")
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["rows", 4]}]
    assert report["operators"] == {"MatMul": 1}
    assert {step["backend"] for step in report["steps"]} == {"reference"}
    assert "float32 [rows, 2]" in printed("inspect", "model.onnx")
    assert reported("inspect", "model.onnx", "--no-steps")["steps"] == []


def test_inspect_still_reports_when_its_guess_cannot_run():
    nodes = [helper.make_node("Reshape", ["x", "pairs"], ["y"])]
    save(model_of(nodes, {"x": ("float32", ["n"])}, {"y": ("float32", None)}, {"pairs": np.array([-1, 2])}))
    assert "--shape" in reported("inspect", "model.onnx")["not_planned"]
    assert reported("inspect", "model.onnx", "--shape", "n=4")["planned_for"][0]["shape"] == [4]
    assert "cannot run" in refused("inspect", "model.onnx", "--shape", "n=3")


def test_names_cannot_steer_the_terminal():
    name = '\x1b[2J"x"'
    assert "\x1b" not in printed("inspect", save(echo(shape=[name], name=name)))
    assert "\x1b" not in refused("run", "model.onnx")
    assert reported("inspect", "model.onnx")["inputs"][0]["name"] == name


@pytest.mark.parametrize("command", ["run", "bench", "inspect", "profile", "compare"])
def test_help_and_exit_codes(command):
    assert "--json" in printed(command, "--help")
    assert "<MODEL>" in refused(command, status=2)
    assert "fp8" in refused(command, "model.onnx", "--precision", "fp8", status=2)
    assert "cannot read absent.onnx" in refused(command, "absent.onnx")
    assert "abacus" in refused(command, save(echo()), "--backend", "cpu,abacus")


def test_version():
    assert printed("--version") == f"corten {corten.__version__}\n"


def test_a_closed_pipe_is_no_failure():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "inspect", save(difference())], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
