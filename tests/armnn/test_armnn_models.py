"""Whole networks against the Arm NN that wrote them. See docs/armnn.md for the variables that these need."""

import os
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from armnn_files import answers, oracle
from flatbuffer_models import Graph, Node, Tensor, constant, given, options, serialize
from PIL import Image

import corten
from builders import EXAMPLE, normal
from shared_data import shared

KEPT = Path(__file__).with_name("shapes.armnn")
# Each with the steps that it may be off by: through dozens of layers, results that rounded the other way add up.
MODELS = {"mobilenet_v1_025_128_uint8": 8, "mobilenet_v2_224_int8": 8, "tiny_resnet8_f32": 0}
# Arm NN 20.08 cannot read these back.
SIGNED = {"tiny_ad_int8": 0, "tiny_kws_int8": 0, "tiny_resnet8_int8": 0, "tiny_vww_int8": 0}


def example(port):
    if port.shape[-1] != 3:
        return np.random.default_rng(0).integers(-60, 60, port.shape).astype(port.dtype)
    pixels = np.asarray(Image.open(shared("photos/chelsea.png")).convert("RGB").resize(port.shape[2:0:-1]))[None]
    return {"f": pixels / 127.5 - 1, "i": pixels.astype(int) - 128, "u": pixels}[port.dtype.kind].astype(port.dtype)


def run(path):
    model = corten.load(path)
    feeds = {port.name: example(port) for port in model.inputs}
    return feeds, model.run(feeds)


def check(release, path, folder, steps=0):
    feeds, results = run(path)
    for got, want in zip(results.values(), answers(release, path, feeds, results, folder), strict=True):
        allowed = 2e-4 * np.abs(want).max() if got.dtype.kind == "f" else steps
        np.testing.assert_allclose(got.astype(float), want, 0, allowed)


@pytest.mark.parametrize(("name", "release"), [*product(MODELS, [2008, 2308]), *product(SIGNED, [2308])])
def test_converted_models(name, release, tmp_path):
    oracle(release, "convert", shared(f"tflite/{name}.tflite"), tmp_path / "model.armnn")
    check(release, tmp_path / "model.armnn", tmp_path, (MODELS | SIGNED)[name])


@pytest.mark.parametrize("release", [2008, 2308])
def test_a_converted_detector_finds_the_same_best_box(release, tmp_path):
    path = tmp_path / "model.armnn"
    oracle(release, "convert", shared("tflite/ssd_mobilenet_v1_coco_uint8.tflite"), path)
    feeds, results = run(path)
    for got, want in zip(results.values(), answers(release, path, feeds, results, tmp_path), strict=True):
        np.testing.assert_allclose(got.reshape(-1, *got.shape[2:])[0], want.reshape(-1, *want.shape[2:])[0], atol=0.02)


def example_as_tflite():
    """The example model's layers, on an image with its channels last."""
    graph = onnx.load(EXAMPLE / "model.onnx").graph
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    x, nodes = given(np.zeros((1, 48, 48, 3), np.float32)), []

    def add(name, shape, settings, *constants):
        nonlocal x
        nodes.append(Node(name, [x, *map(constant, constants)], [x := Tensor(shape=shape)], settings))

    for conv in [node for node in graph.node if node.op_type == "Conv"]:
        stride, (kernel, bias) = onnx.helper.get_node_attr_value(conv, "strides")[0], map(weights.get, conv.input[1:])
        side, settings = (
            x.shape[1],
            options("Conv2D", padding=1, strideH=stride, strideW=stride, fusedActivationFunction=1),
        )
        add("PAD", (1, side + 2, side + 2, x.shape[3]), None, np.int32([[0, 0], [1, 1], [1, 1], [0, 0]]))
        add("CONV_2D", (1, side // stride, side // stride, len(bias)), settings, kernel.transpose(0, 2, 3, 1), bias)
    add("MEAN", (1, x.shape[3]), options("Reducer"), np.int32([1, 2]))
    add("FULLY_CONNECTED", (1, 5), options("FullyConnected"), *map(weights.get, graph.node[-1].input[1:]))
    return serialize(Graph(nodes))


def test_the_kept_file_is_what_armnn_makes_of_the_example(tmp_path):
    (tmp_path / "shapes.tflite").write_bytes(example_as_tflite())
    oracle(2308, "convert", tmp_path / "shapes.tflite", tmp_path / KEPT.name)
    assert (tmp_path / KEPT.name).read_bytes() == KEPT.read_bytes()


def test_the_kept_file_gives_the_answer_of_onnx_runtime():
    image, model = normal(1, 3, 48, 48), corten.load(KEPT)
    [got] = model.run({model.inputs[0].name: image.transpose(0, 2, 3, 1)}).values()
    [want] = onnxruntime.InferenceSession(EXAMPLE / "model.onnx").run(None, {"image": image})
    np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max())


def sample(name):
    if "CORTEN_ARMNN_SAMPLES" not in os.environ:
        pytest.skip("CORTEN_ARMNN_SAMPLES is not set")
    return Path(os.environ["CORTEN_ARMNN_SAMPLES"], f"{name}.armnn")


def test_the_older_sample(tmp_path):
    check(2008, sample("ssd_mobilenet_v3_small_coco_2019_08_14"), tmp_path)


def test_the_newer_sample_finds_the_cat():
    """Neither release runs it: it has the new layout, in layers that hold their weights."""
    _, classes, scores, _ = run(sample("ssd_mobilenet_v1"))[1].values()
    assert shared("tflite/coco_labels.txt").read_text().splitlines()[int(classes[0, 0])].endswith("cat")
    assert scores[0, 0] > 0.9
