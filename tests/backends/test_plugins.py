"""Plug-ins compiled against the header: the sample on OpenBLAS, and one that logs its calls and can misbehave."""

import json
import pickle
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy_openblas32 as openblas
from cases import LAYERS, OTHERS, detector, encoder
from nets import assert_alike, build, check

import corten
from builders import EXAMPLE, ROOT, linear, normal, refused, reported, save


def compile_plugin(source, target, *flags):
    include = ROOT / "crates/corten-plugin/include"
    subprocess.run(
        ["cc", "-std=c99", "-O2", "-shared", "-fPIC", "-I", include, source, "-o", target, *flags], check=True
    )
    return target


@pytest.fixture(scope="module")
def blas(tmp_path_factory):
    # This build of OpenBLAS puts a prefix before its names.
    renamed = [f"-D{name}=scipy_{name}" for name in ["cblas_sgemm", "cblas_sgemv", "openblas_set_num_threads"]]
    folder = openblas.get_lib_dir()
    flags = ["-isystem", openblas.get_include_dir(), "-L", folder, f"-Wl,-rpath,{folder}", "-lscipy_openblas"]
    target = tmp_path_factory.mktemp("plug-in") / "blas.so"
    return compile_plugin(ROOT / "examples/blas-plugin/blas.c", target, "-Wall", "-Wextra", "-Werror", *renamed, *flags)


@pytest.fixture
def probe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(compile_plugin, Path(__file__).with_name("plugin.c"), tmp_path / "probe.so", "-lm")


def logged(key):
    entries = map(json.loads, Path("calls.jsonl").read_text().splitlines())
    return [entry for entry in entries if key in entry]


def calls():
    return [entry["call"] for entry in logged("call")]


def placed(model, backend):
    return [step.description for step in model.steps() if step.backend == backend]


def softmax(net):
    return net.Relu(net.Softmax(net.Transpose(net.given(net.normal(5, 3), [5, "rows"]))))


@pytest.mark.parametrize("name", LAYERS | OTHERS)
def test_every_case_with_blas(name, blas):
    model = check(*build((LAYERS | OTHERS)[name]), [blas, "cpu"])
    if name.startswith(("linear", "batched", "conv-")) and name not in ["conv-depthwise", "conv-large_window"]:
        assert {"matmul", "conv"} & set(placed(model, "blas"))


@pytest.mark.parametrize(
    ("case", "sizes"), [(encoder, [(3, 64), (1, 1), (5, 31)]), (detector, [(3, 33, 18), (1, 50, 47)])]
)
def test_open_sizes(case, sizes, blas):
    model, feeds = build(case)
    loaded, reference = check(model, feeds, [blas, "cpu"]), corten.load(model, "reference")
    for size in sizes:
        _, feeds = build(partial(lambda size, net: case(net, *size), size))
        assert_alike(loaded.run(feeds), reference.run(feeds))
        assert placed(loaded, "blas")


def test_operands_of_any_strides(blas):
    def products(net):
        a, b = net.input(6, 14), net.input(7, 10)
        backwards, sparse = net.Slice(a, [-1], [-99], [1], [-2]), net.Slice(b, [0], [10], [1], [2])
        repeated = net.Expand(net.input(1, 7), [6, 7])
        tangled = net.Reshape(net.Transpose(net.input(2, 3, 7), perm=[2, 0, 1]), [6, 7])
        column = net.Transpose(net.Slice(b, [0], [1], [1]))
        results = [net.MatMul(left, sparse) for left in [backwards, repeated, tangled, column]]
        return [*results, net.Transpose(results[0]), net.MatMul(net.normal(3, 6), a), net.Identity(net.normal(2))]

    # With no other backend in the list, the plug-in's part holds the views and constants too.
    for backends in [[blas], [blas, "cpu"]]:
        assert placed(check(*build(products), backends), "blas").count("matmul") == 5


def test_unaligned_and_empty_inputs(blas):
    weights, x = normal(8, 4), normal(3, 8)
    model = corten.load(linear(weights).SerializeToString(), blas)
    shifted = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(3, 8)
    np.testing.assert_allclose(model.run({"x": shifted})["y"], x @ weights, 1e-5, 1e-5)
    assert model.run({"x": x[:0]})["y"].shape == (0, 4)


def test_threads_share_a_model_and_it_pickles(blas):
    weights, inputs = normal(64, 48), [normal(rows, 64, seed=rows) for rows in range(1, 60)]
    model = pickle.loads(pickle.dumps(corten.load(linear(weights).SerializeToString(), blas)))
    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(inputs, pool.map(lambda x: model.run({"x": x}), inputs), strict=True):
            np.testing.assert_allclose(results["y"], x @ weights, 1e-4, 1e-4)
    assert placed(model, "blas") == ["matmul"]


def test_weights_outlive_their_file(blas, tmp_path):
    weights, x = normal(300, 200), normal(2, 300)
    model = corten.load(save(linear(weights, 2), tmp_path / "model.onnx"), blas)
    save(linear(-weights, 2), tmp_path / "model.onnx")
    np.testing.assert_allclose(model.run({"x": x})["y"], x @ weights, 1e-4, 1e-4)


def test_the_command_takes_a_path(blas):
    steps = reported("inspect", EXAMPLE / "model.onnx", "--backend", f"{blas},cpu")["steps"]
    assert {step["backend"] for step in steps} == {"blas", "cpu"}
    assert "add cpu to the list" in refused("run", EXAMPLE / "model.onnx", EXAMPLE / "star.png", "--backend", blas)


def test_calls_come_in_order(probe):
    model, feeds = build(softmax)
    loaded = corten.load(model, [probe(), "cpu"], threads=3)
    for rows in [3, 9]:
        feeds = {"input0": normal(5, rows)}
        assert_alike(loaded.run(feeds), corten.load(model, "reference").run(feeds))
    assert placed(loaded, "probe") == ["softmax"]
    assert logged("threads") == [{"threads": 3}]
    assert logged("kind") == [{"kind": "softmax", "is_fixed": False, "operands": ["float32 3 5"] * 2}]
    del loaded
    assert calls() == ["open", "prepare", "run", "run", "release", "close"]


def test_offers_are_as_documented(probe):
    def layers(net):
        x = net.conv(net.input(1, 4, 9, 8), 4, 6, (3, 2), 2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 3])
        pools = [pool(x, kernel_shape=[2, 3]) for pool in [net.MaxPool, net.AveragePool]]
        q, k, v = net.input(1, 2, 3, 8), net.input(1, 2, 8, 5), net.input(1, 2, 5, 4)
        attended = net.MatMul(net.Softmax(net.Mul(net.MatMul(q, k), 0.25)), v)
        return [*pools, attended, net.LayerNormalization(net.input(2, 7), net.normal(7), epsilon=0.5)]

    check(*build(layers), [probe(), "cpu"])
    offers = {offer.pop("kind"): offer for offer in logged("kind") if offer.pop("is_fixed")}
    pool = {"kernel": [2, 3], "strides": [1, 1], "dilations": [1, 1], "before": [0, 0], "after": [0, 0]}
    pool["operands"] = ["float32 1 5 9 6", "float32 1 4 7 6"]
    assert offers == {
        "conv": {"kernel": [3, 2], "strides": [2, 1], "dilations": [1, 2], "before": [1, 0], "after": [2, 3]}
        | {"groups": [2], "operands": ["float32 1 9 8 4", "constant float32 3 2 2 6", "float32 1 5 9 6"]},
        "max_pool": pool,
        "sum_pool": pool,
        "attention": {"scale": [0.25], "nan_is_zero": [0]}
        | {"operands": ["float32 1 3 2 8", "float32 1 5 2 8", "float32 1 5 2 4", "float32 1 3 2 4"]},
        "layer_norm": {"epsilon": [0.5], "operands": ["float32 2 7"] * 2},
    }


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("-DVERSION=7", "it is for version 7 of the plug-in interface, and this Corten has version 1"),
        ("-DTABLE=NULL", "it has no table for version 1"),
        ("-Dcorten_plugin_table=something_else", "it has no function corten_plugin_table"),
        ("-DUNDEFINED=not_linked", "not_linked"),
        ("-DRUN=NULL", "its table has no function `run`"),
        ("-DNAME=NULL", "its table has no name"),
        ('-DNAME="reference"', "is that of one of Corten's own backends"),
        ('-DFAILS="open"', "it failed to open: the device is unplugged"),
    ],
)
def test_a_wrong_plugin_is_refused(flag, cause, probe):
    with pytest.raises(corten.BackendError, match=f"cannot use the plug-in .*probe.so: .*{cause}"):
        corten.load(build(softmax)[0], [probe(flag), "cpu"])
    assert not Path("calls.jsonl").exists() or calls() == ["open"]


@pytest.mark.parametrize(
    ("function", "flags", "cause", "after"),
    [
        ("prepare", [], "the device is unplugged", ["prepare", "prepare"]),
        ("run", [], "the device is unplugged", ["prepare", "run", "run", "release"]),
        ("run", ["-DCAUSE="], "it gave no cause", ["prepare", "run", "run", "release"]),
        ("run", ["-DCAUSE=memset(message,120,512)"], "x{512}", ["prepare", "run", "run", "release"]),
    ],
)
def test_a_failure_names_its_cause(function, flags, cause, after, probe):
    model, feeds = build(softmax)
    loaded = corten.load(model, [probe(f'-DFAILS="{function}"', *flags), "cpu"])
    for _ in range(2):
        with pytest.raises(corten.BackendError, match=f"Softmax.*plug-in probe failed to {function} softmax: {cause}$"):
            loaded.run(feeds)
    del loaded
    assert calls() == ["open", *after, "close"]


def test_only_the_given_path_is_tried(probe):
    model, feeds = build(softmax)
    Path("text.so").write_text("not a library")
    wrong = {"libm.so": "No such file", "./libm.so.6": "No such file", "./": "not a file", "text.so": "text.so: .+"}
    for path, cause in wrong.items():
        with pytest.raises(corten.BackendError, match=f"cannot use the plug-in {path}: .*{cause}"):
            corten.load(model, [path, "cpu"])
    shutil.copy(probe(), "a: plug-in")
    with pytest.raises(corten.BackendError, match='there is no backend "probe"'):
        corten.load(model, ["probe", "cpu"])
    for path in ["probe.so", Path("a: plug-in")]:
        assert placed(check(model, feeds, [path, "cpu"]), "probe") == ["softmax"]


def test_models_that_load_at_once_open_their_plug_in_by_turns(probe):
    backends, (model, _) = [probe("-DSLOW_TO_OPEN"), "cpu"], build(softmax)
    with ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(lambda _: corten.load(model, backends), range(3)))) == 3
