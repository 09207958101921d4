"""Arm's reference model runs each export, and must give the reference backend's answers."""

import os
from pathlib import Path

import numpy as np
import pytest
from flatbuffer_models import Graph, serialize
from onnx import helper
from operator_cases import CASES
from random_graphs import Builder

import corten
from builders import EXAMPLE, difference, model_of, normal, refused, reported, save
from corten._core import command
from shared_data import shared

arm = pytest.importorskip("tosa_tools.tosa_reference_model")


def convert(path, feeds, folder):
    """The export's bytes, or None if it was refused."""
    shapes = [f"--shape={name}={'x'.join(map(str, x.shape))}" for name, x in feeds.items() if x.ndim]
    status = command(["convert", str(path), str(folder / "out.tosa"), *shapes])
    assert (folder / "out.tosa").exists() == (status == 0)
    return (folder / "out.tosa").read_bytes() if status == 0 else None


def held(dtype):
    return np.int32 if dtype == np.int64 else dtype


def check(path, feeds, exported, share=2e-4, backend="reference"):
    model = corten.load(path, backend)
    inputs = [np.array(feeds[port.name], held(port.dtype), order="C") for port in model.inputs]
    results, status = arm.run(exported, inputs, tosa_level="EIGHTK")
    assert status == arm.GraphStatus.TOSA_VALID
    for raw, want in zip(results, model.run(feeds).values(), strict=True):
        got = np.frombuffer(raw.tobytes(), held(want.dtype)).reshape(want.shape)
        allowed = share * np.abs(want[np.isfinite(want)]).max(initial=1e-3) if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got.astype(float), want.astype(float), 0, allowed)


@pytest.mark.parametrize(
    "name",
    [
        "mobilenet_v2_224_int8",
        "mobilenet_v1_025_128_uint8",
        "tiny_ad_int8",
        "tiny_kws_int8",
        "tiny_resnet8_int8",
        "tiny_vww_int8",
        "tiny_resnet8_f32",
    ],
)
def test_published_tflite_models(name, tmp_path):
    path = shared(f"tflite/{name}.tflite")
    [port] = corten.load(path).inputs
    noise = np.random.default_rng(0).integers(256, size=[size or 1 for size in port.shape])
    feeds = {port.name: noise.astype(port.dtype)}
    check(path, feeds, convert(path, feeds, tmp_path))


def test_float_cnn(tmp_path):
    feeds = {"image": normal(2, 3, 48, 48)}
    check(EXAMPLE / "model.onnx", feeds, convert(EXAMPLE / "model.onnx", feeds, tmp_path))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("lc0/synthetic/bt4_like.pb.gz", (2, 112, 8, 8)), ("paddle/pplcnet_x0_25_textline_ori", (1, 3, 80, 160))],
)
def test_other_formats(name, shape, tmp_path):
    feeds = {corten.load(shared(name)).inputs[0].name: normal(*shape)}
    check(shared(name), feeds, convert(shared(name), feeds, tmp_path))


def test_minilm(tmp_path):
    path = Path(os.environ.get("CORTEN_ZOO", Path.home() / ".cache/corten-zoo"), "minilm/model.onnx")
    if not path.exists():
        pytest.skip("bench/zoo.py has not built minilm")
    feeds = dict(np.load(path.with_name("inputs.npz")))
    check(path, feeds, convert(path, feeds, tmp_path), backend="cpu")


def is_real(case):
    return not any(tensor and np.iscomplexobj(tensor.data) for tensor in case.node.inputs)


def check_unless_refused(content, feeds, folder, capfd):
    (folder / "model").write_bytes(content)
    if exported := convert(folder / "model", feeds, folder):
        check(folder / "model", feeds, exported)
    else:
        assert "cannot express in TOSA" in capfd.readouterr().err


@pytest.mark.parametrize("case", [case for case in CASES if is_real(case)], ids=lambda case: case.node.name)
def test_tflite_operators_are_right_or_refused(case, tmp_path, capfd):
    graph = Graph([case.node])
    content = serialize(graph)
    feeds = {port.name: tensor.data for port, tensor in zip(corten.load(content).inputs, graph.inputs, strict=True)}
    check_unless_refused(content, feeds, tmp_path, capfd)


@pytest.mark.parametrize("seed", range(100))
def test_random_graphs_are_right_or_refused(seed, tmp_path, capfd):
    model, calls = Builder(seed).build()
    check_unless_refused(model.SerializeToString(), calls[0], tmp_path, capfd)


def test_one_error_lists_all_that_is_missing(tmp_path):
    nodes = [helper.make_node("Asin", ["x"], ["a"]), helper.make_node("CumSum", ["a", "axis"], ["y"], "total")]
    port = ("float32", [4])
    path = save(model_of(nodes, {"x": port}, {"y": port}, {"axis": np.array(0)}), tmp_path / "model.onnx")
    (tmp_path / "out.tosa").write_text("old")
    message = refused("convert", path, tmp_path / "out.tosa")
    assert "\n  Asin, first in" in message
    assert "\n  running totals, first in CumSum total" in message
    assert (tmp_path / "out.tosa").read_text() == "old"


def test_a_size_past_32_bits_is_refused(tmp_path):
    nodes = [helper.make_node("Expand", ["x", "shape"], ["all"]), helper.make_node("ReduceMax", ["all"], ["y"])]
    model = model_of(nodes, {"x": ("float32", [3])}, {"y": None}, {"shape": np.array([2**32, 3])})
    assert "more than 2147483647" in refused("convert", save(model, tmp_path / "model.onnx"), tmp_path / "out.tosa")


def test_command(tmp_path):
    path = save(difference(), tmp_path / "model.onnx")
    report = reported("convert", path, tmp_path / "out.tosa", "--dim", "rows=5")
    assert [entry["shape"] for entry in report["inputs"]] == [[5, 3], [5, 3]]
    assert report["bytes"] == (tmp_path / "out.tosa").stat().st_size
    assert "must end in .corten or .rs or .tosa" in refused("convert", path, tmp_path / "out.bin")
    path = path.rename(tmp_path / "model.tosa")
    assert "will not be written over" in refused("convert", path, path)
