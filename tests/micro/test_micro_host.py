"""Models are written as Rust, compiled together for this machine, and held to the reference backend."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from flatbuffer_models import Graph, serialize
from onnx import helper
from operator_cases import ORDINARY
from random_graphs import Builder

import corten
from builders import EXAMPLE, ROOT, call, echo, model_of, normal, refused, save
from corten._core import command
from shared_data import shared

MANIFEST = f"""
[package]
name = "harness"
edition = "2024"

[[bin]]
name = "harness"
path = "harness.rs"

[dependencies]
bytemuck = "1"
corten-micro = {{ path = '{ROOT}/crates/corten-micro' }}

[profile.dev]
debug = false
incremental = false
"""
PUBLISHED = ["tflm_keyword_svdf_int8", "tflm_dtln_lstm_int8", "tiny_resnet8_int8", "derived_resnet8_int16x8"]
ODD_NAME = '"]; } /* \\ \u202e\n#![no_main]'


def operator(case):
    graph = Graph([case.node])
    model = corten.load(content := serialize(graph), "reference")
    feeds = {port.name: tensor.data for port, tensor in zip(model.inputs, graph.inputs, strict=True)}
    return content, [feeds, {name: np.flip(x) for name, x in feeds.items()}, feeds] if model.is_stateful else [feeds]


def published(name):
    content, rng = shared(f"tflite/{name}.tflite").read_bytes(), np.random.default_rng(0)
    [port] = corten.load(content, "reference").inputs
    shape = [size or 1 for size in port.shape]
    return content, [{port.name: rng.integers(-128, 128, shape).astype(port.dtype)} for _ in range(3)]


def lookup():
    node = helper.make_node("Gather", ["table", "x"], ["y"])
    return model_of([node], {"x": ("int64", [2])}, {"y": ("float32", [2])}, {"table": normal(5)})


def chain(length):
    nodes = [helper.make_node(["Mul", "Add"][at % 2], [f"t{at}", "c"], [f"t{at + 1}"]) for at in range(length)]
    return model_of(nodes, {"t0": ("int8", [3])}, {f"t{length}": ("int8", [3])}, {"c": np.int8([3, 5, 7])})


def all_cases():
    for number, case in enumerate(ORDINARY):
        if not any(tensor and np.iscomplexobj(tensor.data) for tensor in case.node.inputs):
            yield f"{case.node.name}-{number}", operator(case)
    for seed in range(40):
        model, calls = Builder(seed).build()
        yield f"random-{seed}", (model.SerializeToString(), calls[:1])
    yield "example", ((EXAMPLE / "model.onnx").read_bytes(), [{"image": normal(1, 3, 48, 48)}])
    yield "odd name", (echo(shape=[3], name=ODD_NAME).SerializeToString(), [{ODD_NAME: normal(3)}])
    yield "chain", (chain(300).SerializeToString(), [{"t0": np.int8([1, 2, 3])}])
    yield "wild index", (lookup().SerializeToString(), [{"x": np.array([1, 5])}])
    if "CORTEN_TEST_DATA" in os.environ:
        yield from ((name, published(name)) for name in PUBLISHED)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """Each case that converts: its model, its calls and the path of its results. A reset precedes any third call."""
    folder, converted = tmp_path_factory.mktemp("micro"), {}
    for name, (content, calls) in all_cases():
        number = len(converted)
        (folder / "model").write_bytes(content)
        shapes = [f"--shape={port}={'x'.join(map(str, x.shape))}" for port, x in calls[0].items() if x.ndim]
        if command(["convert", str(folder / "model"), str(folder / f"m{number}.rs"), *shapes]) == 0:
            model = corten.load(content, "reference")
            given = [[np.uint8(at == 2), *(feed[port.name] for port in model.inputs)] for at, feed in enumerate(calls)]
            (folder / f"{number}.in").write_bytes(b"".join(x.tobytes() for feed in given for x in feed))
            converted[name] = model, calls, folder / f"{number}.out"
    numbers = range(len(converted))
    listed = ", ".join(f"({number}, &m{number}::MODEL)" for number in numbers)
    modules = "".join(f"mod m{number};\n" for number in numbers)
    (folder / "models.rs").write_text(f"{modules}const MODELS: &[(usize, &Model)] = &[{listed}];")
    (folder / "Cargo.toml").write_text(MANIFEST)
    shutil.copy(Path(__file__).with_name("harness.rs"), folder)
    environment = os.environ | {"RUSTFLAGS": "-Dwarnings", "CARGO_TARGET_DIR": str(folder / "target")}
    for action in ("clippy", "run"):
        subprocess.run(["cargo", action, "--quiet"], cwd=folder, env=environment, check=True)
    shutil.rmtree(folder / "target")
    return converted


def check(model, calls, path):
    results = path.read_bytes()
    for number, feed in enumerate(calls):
        if number == 2:
            model.reset()
        for want in model.run(feed).values():
            got, results = np.frombuffer(results, want.dtype, want.size).reshape(want.shape), results[want.nbytes :]
            allowed = 2e-5 * np.abs(want[np.isfinite(want)]).max(initial=1e-3) if want.dtype.kind == "f" else 0
            np.testing.assert_allclose(got.astype(float), want.astype(float), 0, allowed, err_msg=str(path))
    assert results == b""


def test_tflite_operators(ran, subtests):
    names = [name for name in ran if name[0].isupper()]
    assert len(names) > 0.8 * len(ORDINARY)
    for name in names:
        with subtests.test(name):
            check(*ran[name])


def test_random_graphs(ran, subtests):
    names = [name for name in ran if name.startswith("random")]
    assert len(names) > 25
    for name in names:
        with subtests.test(name):
            check(*ran[name])


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models_with_and_without_state(ran, name):
    shared("tflite")
    check(*ran[name])


def test_a_float_model_with_its_channels_first(ran):
    check(*ran["example"])


def test_a_long_chain_is_cut_into_steps(ran, tmp_path):
    check(*ran["chain"])
    call("convert", save(chain(20000), tmp_path / "model.onnx"), tmp_path / "model.rs")


def test_a_name_stays_text(ran):
    check(*ran["odd name"])


def test_an_index_outside_its_axis_is_an_error(ran):
    assert ran["wild index"][2].with_suffix(".error").read_text() == "index 5 is outside an axis of size 5"


def test_one_error_lists_all_that_is_missing(tmp_path):
    nodes = [helper.make_node("ScatterND", ["x", "at", "new"], ["y"], "update"), helper.make_node("Abs", ["h"], ["z"])]
    constants, single, half = {"at": np.array([[1]]), "new": normal(1)}, ("float32", [4]), ("float16", [4])
    path = save(model_of(nodes, {"x": single, "h": half}, {"y": single, "z": half}, constants), tmp_path / "m.onnx")
    message = refused("convert", path, tmp_path / "model.rs")
    assert "\n  scatter on float32, near ScatterND update" in message
    assert "\n  tensors of float16" in message
    assert not (tmp_path / "model.rs").exists()
