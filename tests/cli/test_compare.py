"""`corten compare`, and intermediate tensors by name. The Rust tests plant wrong kernels."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from builders import call, echo, model_of, normal, printed, refused, reported, save
from shared_data import shared

X, W = normal(3, 8), normal(8, 4, seed=1)
TRUTH = {"product": X @ W, "rectified": np.maximum(X @ W, 0), "y": np.tanh(np.maximum(X @ W, 0))}


@pytest.fixture
def model():
    np.save("x.npy", X)
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"], "dense"),
        helper.make_node("Relu", ["product"], ["rectified"], "relu"),
        helper.make_node("Tanh", ["rectified"], ["y"], "tanh"),
    ]
    return save(model_of(nodes, {"x": ("float32", ["n", 8])}, {"y": ("float32", ["n", 4])}, {"w": W}))


def failed(*arguments):
    return json.loads(call("compare", *arguments, "--json", status=1).stdout)


def test_the_cpu_agrees_with_the_reference(model):
    report = reported("compare", model, "--tensor", "rectified", "--layers")
    assert (report["subject"], report["against"], report["passed"]) == ("cpu", "reference", True)
    assert [tensor["name"] for tensor in report["tensors"]] == ["y", "rectified"]
    assert [layer["source"] for layer in report["layers"]] == ["MatMul dense", "Relu relu", "Tanh tanh"]


def test_rounding_fails_a_tolerance_of_zero(model):
    assert failed(model, "x.npy", "--tolerance", 0)["first_divergence"]["source"] == "MatMul dense"
    assert "PASSED" in printed("compare", model, "x.npy", "--tolerance", 0, "--atol", 1e-5)


def test_run_gives_a_tensor_by_its_name_or_its_operators(model):
    call("run", model, "x.npy", "--tensor", "rectified", "--tensor", "dense", "--tensor", "y", "-o", "out.npz")
    with np.load("out.npz") as results:
        for name, meant in [("rectified", "rectified"), ("dense", "product"), ("y", "y")]:
            np.testing.assert_allclose(results[name], TRUTH[meant], atol=1e-5)
    assert '["rectified"]' in refused("run", model, "x.npy", "--tensor", "Rect")


def test_saved_tensors_show_the_first_that_diverges(model):
    np.savez("right.npz", x=X.astype(np.float64), **TRUTH)
    assert reported("compare", model, "--against", "right.npz")["passed"]
    np.savez("wrong.npz", y=TRUTH["y"] + 1, rectified=TRUTH["rectified"] * 1.01, product=TRUTH["product"])
    report = failed(model, "x.npy", "--against", "wrong.npz")
    assert [tensor["passed"] for tensor in report["tensors"]] == [False, False, True]
    assert report["first_divergence"]["source"] == "Relu relu"
    assert report["first_divergence"]["relative"] == pytest.approx(0.01 / 1.01, rel=1e-3)
    assert "give those too" in refused("compare", model, "--against", "wrong.npz")


def test_the_text_that_execute_network_writes(model):
    Path("y.txt").write_text("y, Float32 : " + " ".join(f"{value:f}" for value in TRUTH["y"].flat))
    assert reported("compare", model, "x.npy", "--against", "y.txt")["passed"]


@pytest.mark.parametrize(
    ("given", "expected", "words"),
    [
        (np.float32([1, np.nan]), [1, 2], "at [1] it has NaN, not 2"),
        (np.float32([1, 2]), [1, np.inf], "not inf"),
        (np.zeros((2, 3), np.float32), np.zeros((3, 2)), "its shape is [2, 3], not [3, 2]"),
        (np.int64([2**60]), [2**60 + 1], "it has 1152921504606846976"),
        (np.float32([1e-9]), [2e-9], "it has 1e-9"),
    ],
)
def test_differences_that_must_not_pass(given, expected, words):
    np.save("x.npy", given)
    np.save("y.npy", expected)
    assert words in failed(save(echo(given.dtype)), "x.npy", "--against", "y.npy")["first_divergence"]["worst"]
    assert reported("compare", "model.onnx", "x.npy", "--against", "x.npy")["passed"]


def test_both_sides_draw_the_same_random_numbers():
    port = ("float32", [50])
    assert reported(
        "compare", save(model_of([helper.make_node("RandomNormalLike", ["x"], ["y"])], {"x": port}, {"y": port}))
    )["passed"]


def test_a_saved_model_keeps_its_names(model):
    call("convert", model, "model.corten", "x.npy")
    assert [layer["name"] for layer in reported("compare", "model.corten", "--layers")["layers"]] == list(TRUTH)
    for command in ("inspect", "profile"):
        steps = reported(command, "model.corten", "x.npy")["steps"]
        assert [source for step in steps for source in step["sources"]] == ["MatMul dense", "Relu relu", "Tanh tanh"]


def test_a_backend_is_not_compared_with_itself(model):
    assert "both sides are reference" in refused("compare", model, "--backend", "reference")


@pytest.mark.parametrize(
    ("name", "options", "source"),
    [
        ("tflite/tiny_resnet8_f32.tflite", [], "CONV_2D"),
        ("tflite/tiny_resnet8_int8.tflite", [], "CONV_2D"),
        ("tflite/tflm_mnist_lstm_f32.tflite", [], "UNIDIRECTIONAL_SEQUENCE_LSTM"),
        ("paddle/pplcnet_x0_25_textline_ori", ["--shape", "1x3x80x160"], "conv2d"),
        ("lc0/synthetic/classical.pb.gz", [], "input convolution"),
    ],
)
def test_every_format_names_its_layers(name, options, source):
    layers = reported("compare", shared(name), *options, "--layers")["layers"]
    layer = next(layer for layer in layers if layer["source"].startswith(source))
    assert len({layer["name"] for layer in layers}) == len(layers) > 2
    tensors = reported("compare", shared(name), *options, "--tensor", layer["name"].split(";")[0])["tensors"]
    assert tensors[-1]["shape"] == layer["shape"]


@pytest.mark.parametrize("name", ["ssd_mobilenet_v1_coco_uint8", "movenet_lightning_int8"])
def test_a_sound_model_that_magnifies_rounding_passes(name):
    report = reported("compare", shared(f"tflite/{name}.tflite"))
    assert report["passed"] and not all(tensor["passed"] for tensor in report["tensors"])
    assert max(layer["absolute"] for layer in report["on_equal_inputs"]) == 1
